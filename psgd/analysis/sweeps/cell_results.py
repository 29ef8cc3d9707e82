"""One cell's result: its outcome, its row of results.csv, and its times on the sweep's clock.

The simulator divides each job's time by `--workers`, whatever the delay. But the two go together: while one of N busy
workers computes, the others deliver N − 1 gradients. So a sweep times such a cell as the N that would cause its delay.
"""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from psgd.analysis.sweeps.cells import varied_keys
from psgd.analysis.sweeps.folder import SweepFolder
from psgd.core.coordinator import DIVERGED, FAILED, FINISHED, STOPPED
from psgd.core.job import APPLIED
from psgd.errors import InputError
from psgd.options.declared import FIELDS, LENGTHS
from psgd.options.resolution import imposed_delay
from psgd.runs.run import Run, load_run

if TYPE_CHECKING:
    import pandas as pd

PENDING, WORSENED = "pending", "worsened"
SETTLED = (FINISHED, STOPPED, DIVERGED)  # running such a cell again would add nothing
_LONGEST_REASON = 500
_NOT_IN_ROWS = ("out", "resume", "quiet")


def outcome_of(summary: Mapping[str, Any]) -> str:
    """The status, or `worsened` for a run that ended in order with its loss above where it began."""
    return WORSENED if summary.get(WORSENED) is True else summary["status"]


class CellResult:
    """`given` has the problem and the options that the sweep set. `run` is None until the cell has started."""

    def __init__(self, folder: SweepFolder, entry: Mapping[str, Any]) -> None:
        self.folder, self.variant, self.label = entry["folder"], entry["variant"], entry["label"]
        self.given: dict[str, Any] = entry["given"]
        self.run: Run | None = None
        with suppress(InputError):
            self.run = load_run(folder.cells / self.folder)
        summary = _retimed(self.run.summary, self.options) if self.run else {"status": PENDING}
        if entry.get("failure") and summary["status"] not in SETTLED:
            summary = summary | {"status": FAILED, "reason": entry["failure"]}
        self.summary: dict[str, Any] = summary
        self.status: str = summary["status"]

    @property
    def outcome(self) -> str:
        return outcome_of(self.summary)

    @property
    def options(self) -> dict[str, Any]:
        """As the run resolved them, where it got that far."""
        return self.given | (self.run.config["options"] if self.run else {})

    @property
    def short_reason(self) -> str:
        """On one line, and of a traceback only the error, whose own text may have several."""
        after_frames = re.split(r'^  File ".*(?:\n .*)*', self.summary.get("reason", ""), flags=re.MULTILINE)[-1]
        return " ".join(after_frames.split())[:_LONGEST_REASON]

    @functools.cached_property
    def row(self) -> dict[str, Any]:
        options = {
            column_of(key): json.dumps(value) if isinstance(value, dict) else "none" if value is None else value
            for key, value in self.options.items()
            if key not in _NOT_IN_ROWS and (value is not None or key == "max_delay")
        }
        metrics = {_column_of_metric(name): value for name, value in self.summary.items() if name != "workers"}
        names = {"variant": self.variant, "folder": f"cells/{self.folder}"}
        return metrics | {WORSENED: self.outcome == WORSENED, "reason": self.short_reason} | options | names


def column_of(option: str) -> str:
    """The summary has `updates` and `epochs` too, so the limits are `max_updates` and `max_epochs`."""
    return f"max_{option}" if option in LENGTHS else option


def _column_of_metric(name: str) -> str:
    """A user's metric may have an option's name, as a VAE's `beta` does."""
    is_taken = name in ("problem", "variant", "folder") or (name in FIELDS and name not in LENGTHS)
    return f"last_{name}" if is_taken else name


def columns_of(cells: Sequence[CellResult]) -> list[str]:
    """What tells the cells apart comes first, then what came of them, then the other options."""
    varied = map(column_of, varied_keys([cell.given for cell in cells]))
    return list(dict.fromkeys(["variant", *varied, "status", WORSENED, *(name for cell in cells for name in cell.row)]))


def mean_imposed_delay(spec: str) -> float:
    return sum(imposed_delay(spec)) / 2


def timed_workers(options: Mapping[str, Any]) -> float:
    """N = 1 + mean delay × gradients per update, which may lie between two whole numbers."""
    if not options["delay"]:
        return options["workers"]
    workers = 1 + mean_imposed_delay(options["delay"]) * options["aggregate"]
    return workers if workers % 1 else int(workers)


def _stretch(options: Mapping[str, Any]) -> float:
    """The sweep's seconds for each second in the run's folder."""
    return options["workers"] / timed_workers(options)


def _retimed(summary: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    if not (options["delay"] and summary.get("train_seconds")):
        return summary
    seconds = summary["train_seconds"] * _stretch(options)
    rate = summary["gradients_applied"] / seconds
    return summary | {"train_seconds": seconds, "gradients_per_second": rate, "timed_workers": timed_workers(options)}


def metrics_of(cell: CellResult) -> "pd.DataFrame":
    """On the sweep's clock."""
    assert cell.run is not None
    metrics, factor = cell.run.metrics, _stretch(cell.options)
    return metrics if factor == 1 else metrics.assign(seconds=metrics.seconds * factor)


def unit_of_work(cell: CellResult) -> str:
    """A stream's epoch is known only once it has ended, and so cannot measure less than a whole pass."""
    return "rows" if cell.options["partition"] == "streams" else "epochs"


def work_until(cell: CellResult) -> tuple[np.ndarray, float]:
    """What was done before each evaluation, and in all, in the cell's `unit_of_work`."""
    assert cell.run is not None
    if unit_of_work(cell) == "epochs":
        return cell.run.metrics.epoch.to_numpy(float), cell.summary["epochs"]
    applied = cell.run.ledger[cell.run.ledger.outcome == APPLIED]
    rows = np.append(0.0, applied.samples.cumsum())
    return rows[applied.version.searchsorted(cell.run.metrics.version)], rows[-1]
