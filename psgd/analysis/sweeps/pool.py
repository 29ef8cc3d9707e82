"""Processes that run simulated cells side by side. Each has its own executor, so a crash costs one cell."""

import os
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from pathlib import Path

from joblib.externals.loky import ProcessPoolExecutor

from psgd.analysis.sweeps.cell_runs import run_cell
from psgd.analysis.sweeps.cells import Cell
from psgd.launching import pickling
from psgd.launching.shipping import as_shipped

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_POLL = 0.2  # seconds


def run_in_parallel(
    cells: Iterable[Cell], folder_of: Callable[[Cell], Path], processes: int, tick: Callable[[], None]
) -> Generator[tuple[Cell, str | None], None, None]:
    """Each cell as it ends, with why it failed. However this ends, the processes have ended too."""
    waiting = deque(cells)
    executors = [_new_executor() for _ in range(min(processes, len(waiting)))]
    running: dict[Future[str | None], tuple[Cell, int]] = {}

    def start_next(slot: int) -> None:
        if waiting:
            cell = waiting.popleft()
            packed = as_shipped(pickling.dumps, cell)
            running[executors[slot].submit(_run_packed, packed, folder_of(cell))] = cell, slot

    try:
        for slot in range(len(executors)):
            start_next(slot)
        while running:
            for future in wait(running, _POLL, FIRST_COMPLETED).done:
                cell, slot = running.pop(future)
                try:
                    failure = future.result()
                except BrokenExecutor:
                    failure = "its process was killed, or crashed"
                    executors[slot].shutdown()
                    executors[slot] = _new_executor()
                start_next(slot)
                yield cell, failure
            tick()
    finally:
        for executor in executors:
            executor.shutdown(kill_workers=bool(running or waiting))


def _run_packed(cell: bytes, folder: Path) -> str | None:
    return run_cell(pickle.loads(cell), folder)


def _new_executor() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, initializer=_serve, initargs=(os.getpid(),), env=_ONE_THREAD)


def _serve(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it even if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
