"""How a run is getting on, from the ends of its logs. Nothing is locked or written, so the run does not notice."""

import csv
import datetime
import math
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

from psgd.core.job import APPLIED
from psgd.runs.files import reading
from psgd.runs.run import RUNNING, load_run

_TAIL = 1 << 20  # bytes
_RECENT = 60.0  # seconds, over which rates are taken
_LEAST_ROWS = 4  # for each worker, however long they took


def status(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What `psgd status --json` prints. Whatever cannot be known is None."""
    run = load_run(path)
    options, total, rows = run.config["options"], run.config.get("total_updates"), _last_rows(run.folder.ledger)
    with reading(run.folder.ledger):
        applied = [(float(r["seconds"]), int(r["worker"]), int(r["version"])) for r in rows if r["outcome"] == APPLIED]
        heard = {int(row["worker"]): float(row["arrived"]) for row in rows if row["arrived"]}
        is_live = run.status == RUNNING and not options["simulate"]
        idle = max(0.0, time.time() - run.folder.ledger.stat().st_mtime)
        now = (float(rows[-1]["seconds"]) if rows else 0.0) + idle * is_live
    updates = applied[-1][2] + 1 if applied else 0
    earlier = [row for row in applied[: -_LEAST_ROWS * options["workers"]] if row[0] < now - _RECENT]
    start = len(earlier) or int(bool(applied) and applied[0][2] > 0)
    since, recent = applied[start - 1][0] if start else 0.0, applied[start:]
    span, counts = (now - since) or math.inf, Counter(worker for _, worker, _ in recent)
    rate = len({version for _, _, version in recent}) / span
    limits = [(total - updates) / rate] if total and rate else []
    limits += [options["seconds"] - now] if options["seconds"] else []
    with reading(run.folder.metrics):
        figures = [{name: float(text) for name, text in row.items() if text} for row in _last_rows(run.folder.metrics)]
    return {
        "status": run.status,
        "updates": updates,
        "total_updates": total,
        "train_seconds": now,
        "updates_per_second": rate,
        "seconds_left": max(0.0, min(limits)) if limits and is_live else None,
        "seconds_since_last_row": idle if run.status == RUNNING else None,
        "evaluation": {name: x if math.isfinite(x) else None for name, x in figures[-1].items()} if figures else None,
        "workers": [
            {
                "worker": worker,
                "jobs_per_second": counts[worker] / span,
                # One that has no recent row has been silent for at least as long as these go back.
                "silent_seconds": max(0.0, now - heard.get(worker, since)),
            }
            for worker in range(options["workers"])
        ],
    }


def status_text(found: dict[str, Any]) -> str:
    total, left, idle = found["total_updates"], found["seconds_left"], found["seconds_since_last_row"]
    progress = f"{found['updates']:,}" + (
        f" of {total:,} updates ({found['updates'] / total:.0%})" if total else " updates"
    )
    pace = f"{found['updates_per_second']:,.1f} a second" + ("" if left is None else f", {_clock(left)} left")
    lines = [f"{found['status']}: {progress} in {_clock(found['train_seconds'])}, {pace}"]
    if idle is not None and idle > _RECENT:
        lines.append(f"nothing has been written for {_clock(idle)}; the run may have been killed")
    if figures := found["evaluation"]:
        shown = (f"{name} {math.nan if x is None else x:.4g}" for name, x in list(figures.items())[3:])
        lines.append(f"at update {figures['version']:,.0f}: {', '.join(shown)}")
    lines.append("worker  jobs a second  silent for")
    lines += (
        f"{w['worker']:6}  {w['jobs_per_second']:13,.2f}  {w['silent_seconds']:8,.1f} s" for w in found["workers"]
    )
    return "\n  ".join(lines)


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(seconds, 1e13))))


def _last_rows(path: Path) -> list[dict[str, str]]:
    """A line that is still being written is left out."""
    with reading(path), path.open("rb") as file:
        header, start = file.readline(), file.tell()
        if file.seek(max(start, file.seek(0, os.SEEK_END) - _TAIL)) > start:
            file.readline()
        return list(csv.DictReader((header + file.read().rpartition(b"\n")[0]).decode("utf-8-sig").splitlines(True)))
