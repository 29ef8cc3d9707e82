"""The user's side of a run: the progress bar, the callback, and Ctrl-C."""

import math
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from psgd.assembly.spec import Plan
from psgd.console import is_watched, say
from psgd.core.coordinator import INTERRUPTED, STOPPED
from psgd.training.guarded_callback import guarded

_SECONDS_BETWEEN_LOG_LINES = 30


class Progress(NamedTuple):
    updates: int
    total: int | None
    loss: float
    mean_delay: float
    max_delay: int


def in_parent(row: dict[str, Any]) -> None:
    """Stands for the user's callback on ranks that psgd started. The callback itself runs in their parent."""


class Watcher:
    """Hears of a run, and says nothing. `request` is how the user wants the run to end, once they do."""

    request: str | None = None

    def planned(self, plan: Plan) -> None:
        pass

    def opened(self, path: str) -> None:
        pass

    def notice(self, text: str) -> None:
        pass

    def progress(self, progress: Progress) -> None:
        pass

    def snapshot(self, weights: Any) -> None:
        """The weights of the evaluation that comes next, if there is a callback and a torch model."""

    def evaluated(self, row: dict[str, float]) -> None:
        pass

    def ended(self, outcome: Any) -> None:
        """The run folder is complete."""

    def last_words(self, outcome: Any) -> None:
        """From a rank that is about to abort the job."""
        say(f"psgd: {outcome.reason or outcome.status}", sys.stderr)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """A signal becomes a request, which the run heeds between updates. A second Ctrl-C does not wait."""

        def on_signal(number: int, frame: object) -> None:
            if self.request == INTERRUPTED and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.request = INTERRUPTED

        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        before = {number: signal.signal(number, on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


class Console(Watcher):
    def __init__(self, quiet: bool, callback: Callable[[dict[str, Any]], Any] | None, under_launcher: bool) -> None:
        self._quiet, self._callback, self._under_launcher = quiet, callback, under_launcher
        self._bar: Any = None

    def planned(self, plan: Plan) -> None:
        self._callback = self._callback and guarded(self._callback, plan)

    def notice(self, text: str) -> None:
        if self._bar is not None:
            self._bar.clear()
        say(f"psgd: {text}", sys.stderr)

    def progress(self, progress: Progress) -> None:
        if self._quiet or sys.stderr is None or math.isnan(progress.loss):
            return
        figures = f"loss {progress.loss:.4g}, delay {progress.mean_delay:.1f} (max {progress.max_delay})"
        try:
            if self._bar is None:
                self._bar = self._new_bar(progress, figures)
            self._bar.set_postfix_str(figures, refresh=False)
            self._bar.update(progress.updates - self._bar.n)
        except OSError:  # nobody is reading any more
            self._quiet = True

    def evaluated(self, row: dict[str, float]) -> None:
        answer = self._callback and self._callback(row)
        # Only a boolean counts, and not what a logger or a file's write happens to return.
        if "bool" in str(getattr(answer, "dtype", type(answer).__name__)) and answer and self.request is None:
            self.request = STOPPED

    def ended(self, outcome: Any) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()
            self._bar = None

    def _new_bar(self, progress: Progress, figures: str) -> Any:
        from tqdm import tqdm

        class Bar(tqdm):
            monitor_interval = 0  # or its thread would outlive the run

        Bar.set_lock(threading.RLock())  # its default lock is a semaphore in /dev/shm
        interval = 0.1 if self._is_watched() else _SECONDS_BETWEEN_LOG_LINES
        return Bar(
            total=progress.total, initial=progress.updates, unit=" updates", mininterval=interval, miniters=1,
            ncols=None if sys.stderr.isatty() and not self._under_launcher else 120, postfix=figures,
        )  # fmt: skip

    def _is_watched(self) -> bool:
        if not self._under_launcher:
            return is_watched()
        import psutil

        # A rank's own streams say nothing: they are pipes under MPICH and terminals under Open MPI.
        return any(process.terminal() for process in psutil.Process().parents()[:2])
