"""`psgd.sweep`: run the cells that have no result yet, and keep results.csv up to date."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from psgd.analysis.sweeps.cell_results import SETTLED, CellResult, columns_of
from psgd.analysis.sweeps.cell_runs import check_cells, data_key, forget_data, run_cell
from psgd.analysis.sweeps.cells import Cell, make_cells
from psgd.analysis.sweeps.design import read_design
from psgd.analysis.sweeps.folder import SweepFolder, write_table
from psgd.analysis.sweeps.pool import run_in_parallel
from psgd.analysis.sweeps.results import Sweep
from psgd.analysis.sweeps.sources import imported_afresh
from psgd.analysis.sweeps.targets import Target
from psgd.console import is_watched
from psgd.core.coordinator import FAILED, INTERRUPTED
from psgd.errors import InputError
from psgd.host.launch_environment import launched_size
from psgd.host.threads import allowed_cores
from psgd.options import parsing as read
from psgd.runs.folder import RunFolder
from psgd.runs.writer import mark_ended
from psgd.runtimes.watcher import Watcher

_SECONDS_BETWEEN_LOG_LINES = 10
_WORK_PER_SAVE = 30  # saving takes at most about a thirtieth of the time, however many rows there are


def sweep(
    source: Any, /, out: str | os.PathLike[str], *, processes: int | None = None, quiet: bool = False, **settings: Any
) -> Sweep:
    """Run a grid of runs into the folder `out`, skipping those that it already holds.

    `source` is a sweep file, a dict with the same keys, or a problem. The other keywords are such keys too
    (options of `train`, `grid`, `variant`, `speedup`), and replace the source's. Up to `processes` simulated
    cells run at once, by default one for each core.

    Raises `InputError` before any cell runs. A cell that diverges or fails is recorded, and the rest go on.
    """
    if launched_size() != 1:
        raise InputError("a sweep starts each cell's ranks itself; run it without mpiexec or srun")
    processes = read.checked("--processes", read.whole(1), len(allowed_cores()) if processes is None else processes)
    folder = SweepFolder(read.checked("--out", read.path, out))
    folder.check_usable()
    design = read_design(source, settings)
    cells = make_cells(design, folder.path)
    book = _Book(folder, cells, design.target)
    try:
        with imported_afresh({file for cell in cells for file in cell.sources}):
            check_cells(book.unsettled())
            with folder.claimed(), book.kept(quiet):
                _run(book, processes)
    finally:
        forget_data()
    problems = {book.path_of(cell): cell.problem for cell in cells if isinstance(cell.problem, str)}
    return Sweep(folder, book.results, design.target, problems)


def _run(book: "_Book", processes: int) -> None:
    """Real cells come last and alone, since their times would show any other work."""
    cells = sorted(book.unsettled(), key=lambda cell: (data_key(cell), cell.options.get("seed", 0)))
    simulated, real = [cell for cell in cells if cell.simulated], [cell for cell in cells if not cell.simulated]
    if not real:
        forget_data()
    signals = Watcher()

    def tick() -> None:
        if signals.request == INTERRUPTED:
            raise KeyboardInterrupt
        book.save_if_due()

    with signals.catching_signals():
        with closing(run_in_parallel(simulated, book.path_of, processes, tick)) as ended:
            for cell, failure in ended:
                book.enter(cell, failure)
        for cell in real:
            tick()
            book.enter(cell, run_cell(cell, book.path_of(cell)))
            book.save()


class _Book:
    """Each cell's result so far, on disk and on the progress bar. Cells that are the same run share a folder."""

    def __init__(self, folder: SweepFolder, cells: list[Cell], target: Target | None) -> None:
        self._folder, self._cells, self._target = folder, cells, target
        known = folder.folders_by_digest()
        self._places: dict[str, list[int]] = {}
        for place, cell in enumerate(cells):
            cell.folder = known.setdefault(cell.digest, cell.folder)
            self._places.setdefault(cell.folder, []).append(place)
        self._entries = [{key: getattr(cell, key) for key in ("folder", "variant", "label", "given")} for cell in cells]
        self.results = [CellResult(folder, entry) for entry in self._entries]
        self._index_changed, self._rows_changed, self._next_save = True, True, 0.0

    def path_of(self, cell: Cell) -> Path:
        return self._folder.cells / cell.folder

    def unsettled(self) -> list[Cell]:
        return [self._cells[first] for first, *_ in self._places.values() if self.results[first].status not in SETTLED]

    @contextmanager
    def kept(self, quiet: bool) -> Iterator[None]:
        from tqdm import tqdm

        self.save()
        settled = sum(result.status in SETTLED for result in self.results)
        self._bar = tqdm(
            total=len(self._cells), initial=settled, unit=" cells", disable=quiet, miniters=1,
            mininterval=0.1 if is_watched() else _SECONDS_BETWEEN_LOG_LINES,
        )  # fmt: skip
        try:
            yield
        except BaseException:
            for cell in self.unsettled():
                self._read_again(cell, INTERRUPTED, "the sweep was interrupted")
            raise
        finally:
            self._bar.close()
            self.save()

    def enter(self, cell: Cell, failure: str | None) -> None:
        places = self._places[cell.folder]
        if failure:
            self._index_changed = True
            for place in places:
                self._entries[place]["failure"] = failure
        self._read_again(cell, FAILED, failure or "")
        self._bar.update(len(places))

    def save_if_due(self) -> None:
        if self._rows_changed and time.monotonic() >= self._next_save:
            self.save()

    def save(self) -> None:
        began = time.monotonic()
        if self._index_changed:
            target = self._target and {self._target.metric: self._target.value}
            self._folder.write_index({"speedup": target, "cells": self._entries})
        write_table(self._folder.results, [result.row for result in self.results], columns_of(self.results))
        self._index_changed = self._rows_changed = False
        self._next_save = began + _WORK_PER_SAVE * (time.monotonic() - began)

    def _read_again(self, cell: Cell, status: str, reason: str) -> None:
        """`status` and `reason` are for a run that could not say itself how it ended."""
        if reason and RunFolder(self.path_of(cell)).summary.exists():
            mark_ended(str(self.path_of(cell)), status, reason)
        for place in self._places[cell.folder]:
            self.results[place] = CellResult(self._folder, self._entries[place])
        self._rows_changed = True
