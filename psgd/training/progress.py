"""The user's side of a run: the progress bar and the callback."""

import math
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from psgd.console import is_watched, say
from psgd.core.coordinator import STOPPED
from psgd.runtimes.watcher import Progress, Watcher

_SECONDS_BETWEEN_LOG_LINES = 30


class Console(Watcher):
    def __init__(self, quiet: bool, callback: Callable[[dict[str, Any]], Any] | None, under_launcher: bool) -> None:
        self._quiet, self.callback, self._under_launcher = quiet, callback, under_launcher
        self._bar: Any = None

    def notice(self, text: str) -> None:
        if self._bar is not None:
            self._bar.clear()
        say(f"psgd: {text}", sys.stderr)

    def progress(self, progress: Progress) -> None:
        if self._quiet or sys.stderr is None or math.isnan(progress.loss):
            return
        postfix = f"loss {progress.loss:.4g}, delay {progress.mean_delay:.1f} (max {progress.max_delay})"
        try:
            if self._bar is None:
                self._bar = self._new_bar(progress, postfix)
            self._bar.set_postfix_str(postfix, refresh=False)
            self._bar.update(progress.updates - self._bar.n)
        except OSError:  # nobody is reading any more
            self._quiet = True

    def evaluated(self, row: dict[str, float]) -> None:
        answer = self.callback and self.callback(row)
        # Only a boolean counts, and not what a logger or a file's write happens to return.
        if "bool" in str(getattr(answer, "dtype", type(answer).__name__)) and answer and self.request is None:
            self.request = STOPPED

    def ended(self, outcome: Any) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()
            self._bar = None

    def _new_bar(self, progress: Progress, postfix: str) -> Any:
        from tqdm import tqdm

        class Bar(tqdm):
            monitor_interval = 0  # or its thread would outlive the run

        Bar.set_lock(threading.RLock())  # its default lock is a semaphore in /dev/shm
        interval = 0.1 if self._is_watched() else _SECONDS_BETWEEN_LOG_LINES
        return Bar(
            total=progress.total, initial=progress.updates, unit=" updates", mininterval=interval, miniters=1,
            ncols=None if sys.stderr.isatty() and not self._under_launcher else 120, postfix=postfix,
        )  # fmt: skip

    def _is_watched(self) -> bool:
        if not self._under_launcher:
            return is_watched()
        import psutil

        # A rank's own streams say nothing: they are pipes under MPICH and terminals under Open MPI.
        return any(process.terminal() for process in psutil.Process().parents()[:2])
