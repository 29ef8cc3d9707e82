"""A sweep's cells in groups. A trial is the cells that differ only in seed; a setting, the trials that differ in lr."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from psgd.analysis.sweeps.cell_results import SETTLED, WORSENED, CellResult, metrics_of
from psgd.analysis.sweeps.cells import differing_values, label
from psgd.core.coordinator import DIVERGED

SETBACKS = (DIVERGED, WORSENED)


@dataclasses.dataclass
class Trial:
    cells: list[CellResult]

    @property
    def options(self) -> dict[str, Any]:
        return self.cells[0].options

    @property
    def lr(self) -> float:
        """NaN where the user's own optimizer holds it."""
        return self.options["lr"] or math.nan

    @property
    def seeds(self) -> list[int]:
        return [cell.options["seed"] for cell in self.cells]

    @property
    def diverged(self) -> int:
        return sum(cell.status == DIVERGED for cell in self.cells)

    @property
    def setbacks(self) -> dict[str, int]:
        """How many seeds diverged and how many worsened, where any did."""
        outcomes = [cell.outcome for cell in self.cells]
        return {outcome: outcomes.count(outcome) for outcome in SETBACKS if outcome in outcomes}

    @functools.cached_property
    def final_loss(self) -> float:
        return float(np.median([math.inf if c.status == DIVERGED else metrics_of(c).loss.iloc[-1] for c in self.cells]))

    @property
    def first_loss(self) -> float:
        return float(np.median([metrics_of(cell).loss.iloc[0] for cell in self.cells]))


@dataclasses.dataclass
class Setting:
    variant: str
    values: dict[str, Any]  # of the options that tell it from its variant's other settings
    trials: list[Trial]  # by rising step size

    @property
    def options(self) -> dict[str, Any]:
        return self.trials[0].options

    def label(self, without: Iterable[str] = ()) -> str:
        return label(self.variant, {key: value for key, value in self.values.items() if key not in without})

    def at_edge(self, trial: Trial) -> bool:
        """Whether a step size beyond the grid might have done better."""
        return len(self.trials) > 1 and (trial is self.trials[0] or trial is self.trials[-1])


def grouped[Item](items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    groups: dict[Any, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def settings_of(cells: Sequence[CellResult]) -> list[Setting]:
    """Of the cells that have a result. One that failed or has not ended says nothing of its method."""
    settings = []
    for variant, own in grouped(cells, lambda cell: cell.variant).items():
        values = differing_values([{k: v for k, v in cell.given.items() if k not in ("seed", "lr")} for cell in own])
        ended = [(cell, its_own) for cell, its_own in zip(own, values, strict=True) if cell.status in SETTLED]
        for members in grouped(ended, lambda pair: repr(pair[1])).values():
            by_lr = grouped((cell for cell, _ in members), lambda cell: cell.given.get("lr"))
            settings.append(Setting(variant, members[0][1], sorted(map(Trial, by_lr.values()), key=lambda t: t.lr)))
    return settings
