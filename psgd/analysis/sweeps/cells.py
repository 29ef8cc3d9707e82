"""A sweep's cells: one run each, in a folder whose name ends with a digest of all that decides the result."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from psgd.analysis.sweeps.design import Design
from psgd.analysis.sweeps.identity import Identifier
from psgd.analysis.sweeps.labels import differing_values, label
from psgd.errors import InputError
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

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"cell {self.label}: {error}" if self.label else str(error)) from None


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
