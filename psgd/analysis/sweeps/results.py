"""A sweep, as users read it."""

import functools
import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from psgd.analysis.sweeps.clock import retimed
from psgd.analysis.sweeps.folder import SweepFolder
from psgd.analysis.sweeps.labels import varied_keys
from psgd.analysis.targets import Target, read_target
from psgd.core.coordinator import DIVERGED, FAILED, FINISHED, STOPPED
from psgd.errors import InputError
from psgd.options.declared import FIELDS, LENGTHS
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
        summary = retimed(self.run.summary, self.options) if self.run else {"status": PENDING}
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


class Sweep:
    """`results` has the rows of results.csv, and `runs` has each row's `Run`, or None if it never started.

    `problems` has, by run folder, the names that the caller has just run. A sweep that was loaded has none.
    """

    def __init__(
        self, folder: SweepFolder, cells: list[CellResult], target: Target | None, problems: Mapping[Path, str]
    ) -> None:
        self.folder, self.cells, self.target, self.problems = folder, cells, target, problems

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def runs(self) -> list[Run | None]:
        return [cell.run for cell in self.cells]

    @property
    def outcomes(self) -> dict[str, int]:
        """How many cells came to each, the commonest first."""
        return dict(Counter(cell.outcome for cell in self.cells).most_common())

    @property
    def tally(self) -> str:
        return ", ".join(f"{count} {outcome}" for outcome, count in self.outcomes.items())

    @functools.cached_property
    def results(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame([cell.row for cell in self.cells], columns=columns_of(self.cells))

    def speedups(self, **target: float) -> "pd.DataFrame":
        """The cost of a target, such as `loss=0.1` or else the sweep's own, for each setting and tuning."""
        from psgd.analysis.speedups import speedup_table

        chosen = read_target(target) if target else self.target
        if chosen is None:
            raise InputError("the sweep has no [speedup] table; give a target, as in speedups(loss=0.1)")
        return speedup_table(self.cells, chosen)

    def __len__(self) -> int:
        return len(self.cells)

    def __repr__(self) -> str:
        return f"<psgd.Sweep {self.tally}, in {self.path}>"


def load_sweep(path: str | os.PathLike[str]) -> Sweep:
    """Open a sweep folder, whether all its cells have ended or not."""
    folder = SweepFolder(path)
    index = folder.read_index()
    target = read_target(index["speedup"]) if index["speedup"] else None
    return Sweep(folder, [CellResult(folder, entry) for entry in index["cells"]], target, {})
