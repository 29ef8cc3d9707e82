"""Whoever follows a run, and may ask it to end: the user's console, or a relay to it."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from psgd.console import say
from psgd.core.coordinator import INTERRUPTED


class Progress(NamedTuple):
    updates: int
    total: int | None
    loss: float
    mean_delay: float
    max_delay: int


class Watcher:
    """Hears of a run, and says nothing. `request` is how the user wants the run to end, once they do."""

    has_the_model = True  # whether the callback runs in the server's process
    request: str | None = None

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
