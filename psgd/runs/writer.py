"""Writing a run folder, from its claim to its summary."""

import dataclasses
import itertools
import json
import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from psgd.core.coordinator import DIVERGED, FINISHED, INTERRUPTED, STOPPED
from psgd.core.job import APPLIED, DROPPED, LOST
from psgd.errors import InputError
from psgd.runs import files
from psgd.runs.folder import RunFolder
from psgd.runs.ledger import Ledger, Tally, checksum_of_start
from psgd.runs.logs import Log, MetricsLog, json_lines, read_metrics
from psgd.runs.run import RUNNING

_CLEAR_RISE = 0.1  # of the first loss


class RunWriter:
    """Claims the folder. On a resume, `saved` is the state that `checkpoint` was last given, if any."""

    def __init__(self, folder: RunFolder, resume: bool) -> None:
        self.folder = folder
        self._open = ExitStack()
        folder.claim(resume)
        self._open.callback(folder.release)
        try:
            self.earlier_config = folder.read_config() if folder.holds_run else None
            self._checkpoint = self._read_checkpoint()
        except BaseException:
            self.close()
            raise
        self.saved = self._checkpoint.pop("state", None)
        self._optimizer_log: Log | None = None

    def begin(
        self, config: dict[str, Any], version: int, initial: Mapping[str, np.ndarray], columns: list[str]
    ) -> None:
        """Start the logs, or cut them back to the checkpoint, which is at `version`."""
        folder, kept = self.folder, self._checkpoint
        if not self.earlier_config:
            files.write_weights(folder.initial, initial)
        self.ledger = Ledger(folder.ledger, columns, Tally(**kept.get("tally", {})))
        self._open.callback(self.ledger.close)
        files.write_json(folder.summary, {"status": RUNNING})
        self.metrics = MetricsLog(folder.metrics, kept.get("metrics_rows", 0))
        self._open.callback(self.metrics.close)
        if kept.get("optimizer_length"):
            self._open_optimizer_log(kept["optimizer_length"])
        self.config = {
            "format_version": config["options"]["format_version"],
            **config,
            "earlier_stages": self._stages_until(version),
        }
        files.write_json(folder.config, self.config, durable=bool(self.earlier_config))

    def set_aside_later_weights(self, version: int) -> Path | None:
        """Before a resume from `version`: weights that it would overwrite, and not make again, get another name."""
        folder = self.folder
        if not folder.model.exists():
            return None
        summary = files.read_json(folder.summary, "status")
        if summary["status"] == DIVERGED or summary.get("updates", 0 if self._checkpoint else math.inf) <= version:
            return None
        names = (folder.model.with_stem(f"model-before-resume-{number}") for number in itertools.count(1))
        with files.writing(folder.model):
            return folder.model.rename(next(name for name in names if not name.exists()))

    def log_optimizer(self, entries: list[dict[str, Any]]) -> None:
        """Write the entries, and empty the list."""
        if entries:
            (self._optimizer_log or self._open_optimizer_log(0)).write(json_lines(entries))
            entries.clear()

    def checkpoint(self, state: dict[str, Any]) -> None:
        """The logs reach the disk first, so a checkpoint never refers to rows that are not there."""
        for log in (self.ledger, self.metrics, self._optimizer_log):
            if log:
                log.sync()
        tally = {field.name: getattr(self.ledger.tally, field.name) for field in dataclasses.fields(Tally)}
        lengths = {
            "metrics_rows": self.metrics.rows,
            "optimizer_length": getattr(self._optimizer_log, "length", 0),
        }
        files.write_tree(self.folder.checkpoint, {"state": state, "tally": tally} | lengths, durable=True)

    def summarise(
        self, status: str, reason: str, progress: dict[str, Any], waited: list[float], totals: dict[str, Any]
    ) -> dict[str, Any]:
        tally, seconds = self.ledger.tally, progress["train_seconds"]
        applied = tally.outcomes.get(APPLIED, 0)
        metrics = {name: self.metrics.last[name] for name in self.metrics.columns[4:] if name in self.metrics.last}
        counts = [tally.applied_by_worker.get(worker, 0) for worker in range(len(waited))]
        summary = {
            "status": status,
            **({"reason": reason} if reason else {}),
            **(self._worsening() if status in (FINISHED, STOPPED) else {}),
            **progress,
            "gradients_applied": applied,
            "gradients_dropped": tally.outcomes.get(DROPPED, 0),
            "gradients_lost": tally.outcomes.get(LOST, 0),
            "gradients_per_second": applied / seconds if seconds else None,
            "max_delay_seen": tally.max_delay,
            "mean_delay": tally.total_delay / max(1, applied),
            **(self._shares(applied, seconds, waited) if self.ledger.has_shares and applied else {}),
            **totals,
            "ledger_checksum": tally.checksum,
            "workers": [
                {
                    "worker": worker,
                    "gradients": count,
                    "share": count / max(1, applied),
                    "waiting_seconds": waiting,
                }
                for worker, (count, waiting) in enumerate(zip(counts, waited, strict=True))
            ],
        }
        files.write_json(self.folder.summary, summary | {k: v for k, v in metrics.items() if k not in summary})
        return files.read_json(self.folder.summary)

    def close(self) -> None:
        self._open.close()

    def _shares(self, applied: int, seconds: float, waited: list[float]) -> dict[str, float]:
        """A worker's worth of progress is one busy worker whose every gradient makes its whole step."""
        share, workers = self.ledger.tally.total_share / applied, self.config["options"]["workers"]
        busy = max(1.0, workers - sum(waited[:workers]) / seconds) if seconds else workers
        return {"mean_share": share, "effective_workers": share * busy}

    def _worsening(self) -> dict[str, Any]:
        """Both losses are of the same rows and random numbers, so a rise is no noise."""
        first, last = self.metrics.first.get("loss", math.nan), self.metrics.last.get("loss", math.nan)
        is_worse = last > first + _CLEAR_RISE * abs(first)
        return {"worsened": True, "reason": f"the loss rose from {first:.3g} to {last:.3g}"} if is_worse else {}

    def _read_checkpoint(self) -> dict[str, Any]:
        """Whatever could stop a resume is found here, before anything is cut back."""
        folder = self.folder
        if not folder.checkpoint.exists():
            return {}
        kept = files.read_tree(folder.checkpoint)
        whole = {
            folder.ledger: checksum_of_start(folder.ledger, kept["tally"]["length"]) == kept["tally"]["checksum"],
            folder.metrics: not kept["metrics_rows"]
            or len(read_metrics(folder.metrics, kept["metrics_rows"])) == kept["metrics_rows"],
            folder.optimizer_log: _size(folder.optimizer_log) >= kept["optimizer_length"],
        }
        for path, is_whole in whole.items():
            if not is_whole:
                raise InputError(f"cannot resume: {path} is not as it was when {folder.checkpoint.name} was written")
        return kept

    def _open_optimizer_log(self, length: int) -> Log:
        self._optimizer_log = Log(self.folder.optimizer_log, length)
        self._open.callback(self._optimizer_log.close)
        return self._optimizer_log

    def _stages_until(self, version: int) -> list[dict[str, Any]]:
        """What a replay needs of the options and ranks that the run had before each resume."""
        earlier = self.earlier_config
        if not earlier:
            return []
        stages = [stage for stage in earlier["earlier_stages"] if stage["until_version"] <= version]
        kept = [key for key in ("options", "libraries", "settings", "ranks") if key in earlier]
        if version > (stages[-1]["until_version"] if stages else 0):
            stages.append({"until_version": version} | {key: earlier[key] for key in kept})
        return stages


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def mark_ended(path: str, status: str, reason: str) -> None:
    """For a run whose server could not say itself how it ended."""
    file = RunFolder(path).summary
    with suppress(OSError, InputError):
        # Open MPI interrupts the ranks that outlive a killed one, so the server may have taken it for that.
        if (summary := files.read_json(file))["status"] in (RUNNING, INTERRUPTED):
            ended = summary | {"status": status, "reason": reason}
            try:
                files.write_json(file, ended)
            except OSError:  # a full disk has no room for a new file, but this one has some within its block
                with file.open("r+") as old:
                    old.write(json.dumps(ended, indent=2))
                    old.truncate()
