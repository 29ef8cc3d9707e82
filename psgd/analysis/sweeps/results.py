"""A sweep, as users read it."""

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from psgd.analysis.sweeps.cell_results import CellResult, columns_of
from psgd.analysis.sweeps.folder import SweepFolder
from psgd.analysis.sweeps.targets import Target, read_target
from psgd.errors import InputError
from psgd.runs.run import Run

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(eq=False, repr=False)
class Sweep:
    """`results` has the rows of results.csv, and `runs` has each row's `Run`, or None if it never started.

    `problems` has, by run folder, the names that the caller has just run. A sweep that was loaded has none.
    """

    folder: SweepFolder
    cells: list[CellResult]
    target: Target | None
    problems: Mapping[Path, str]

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
        from psgd.analysis.sweeps.speedups import speedup_table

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
