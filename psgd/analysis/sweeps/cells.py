"""A sweep's cells: one run each, named by what tells it from the others and by a digest of what decides its result."""

import dataclasses
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from psgd.analysis.sweeps.design import Design, within
from psgd.analysis.sweeps.identity import Identifier
from psgd.options import declared as config
from psgd.options.resolution import resolve

_LONGEST_STEM = 80


@dataclasses.dataclass
class Cell:
    variant: str
    problem: Any
    options: dict[str, Any]
    given: dict[str, Any]  # the problem and the options as JSON, for tables and labels
    digest: str = ""
    sources: dict[Path, str] = dataclasses.field(default_factory=dict)
    label: str = ""
    folder: str = ""

    @property
    def simulated(self) -> bool:
        return self.options.get("simulate", False)

    def named_in_errors(self) -> AbstractContextManager[None]:
        return within(f"cell {self.label}") if self.label else nullcontext()


def make_cells(design: Design, out: Path) -> list[Cell]:
    """Conflicting options are refused here, before any data is read."""
    identifier, cells = Identifier(out), []
    for variant in design.variants:
        axes = [[(key, value, place) for place, value in enumerate(values, 1)] for key, values in variant.grid.items()]
        for point in itertools.product(*axes):
            options = variant.fixed | {key: value for key, value, _ in point}
            problem = options.pop("problem")
            given = _recorded(problem, options, {key: place for key, _, place in point})
            cells.append(Cell(variant.name, problem, options, given))
    grids = {variant.name: variant.grid for variant in design.variants}
    for cell, values in zip(cells, differing_values([cell.given for cell in cells]), strict=True):
        cell.label = label(cell.variant, {key: value for key, value in values.items() if key in grids[cell.variant]})
        with cell.named_in_errors():
            resolve(cell.options)
            cell.digest = identifier.digest(cell.problem, cell.options)
            cell.sources = identifier.sources(cell.problem, cell.options)
        stem = re.sub(r"[^A-Za-z0-9_.=]+", "-", cell.label)[:_LONGEST_STEM].strip("-.=") or "cell"
        cell.folder = f"{stem}-{cell.digest}"
    return cells


def _recorded(problem: Any, options: Mapping[str, Any], places: Mapping[str, int]) -> dict[str, Any]:
    """Two objects in a grid may have one name, so each also gets its place in its list."""
    record = config.Options(**options).record()
    name = problem if isinstance(problem, str) else f"<{getattr(problem, '__name__', type(problem).__name__)}>"
    given = {"problem": name} | {key: record[key] for key in options if key != "quiet"}
    return given | {key: f"{given[key]} {places[key]}" for key in places if config.is_object(given.get(key))}


def varied_keys(givens: Sequence[Mapping[str, Any]]) -> list[str]:
    """The options that are not the same in all cells, from each one's `given`."""
    keys = dict.fromkeys(key for given in givens for key in given)
    return [key for key in keys if len({repr(given.get(key, ...)) for given in givens}) > 1]


def differing_values(givens: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each cell's values of the varied keys. A path loses the folders that all paths of its key are in."""
    rows: list[dict[str, Any]] = [{} for _ in givens]
    for key in varied_keys(givens):
        values = [given.get(key) for given in givens]
        paths = {value for value in values if isinstance(value, str) and os.path.isabs(value)}
        short = {}
        if paths:
            shared = os.path.commonpath([os.path.dirname(path) for path in paths])
            short = {path: os.path.relpath(path, shared) for path in paths}
        for row, value in zip(rows, values, strict=True):
            row[key] = short.get(value, value) if isinstance(value, str) else value
    return rows


def label(variant: str, values: Mapping[str, Any]) -> str:
    return ", ".join([variant] * bool(variant) + [f"{key}={_short(value)}" for key, value in values.items()])


def _short(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}:{item}" for key, item in value.items())
    if isinstance(value, float):
        return f"{value:g}"
    return "none" if value is None else str(value)
