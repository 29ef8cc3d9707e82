"""Waiting for MPI without holding a core. Its blocking calls spin, which starves ranks that share one."""

import math
import os
import time
from collections.abc import Callable
from typing import TypeVar

Answer = TypeVar("Answer")

_YIELDING = 1e-3  # seconds of silence in which a waiter only offers its core to others
_SHORT_NAP = 2e-4
_LONGEST_NAP = 5e-3
_NAP_PER_SILENCE = 0.005  # so that a long wait is drawn out by half a percent at most


class Patience:
    """Polls less often the longer it has heard nothing, across calls of `wait`."""

    def __init__(self, nap: Callable[[float], object] = time.sleep) -> None:
        self._nap = nap
        self.reset()

    def reset(self) -> None:
        self._heard = time.monotonic()

    def wait(self, ready: Callable[[], Answer], timeout: float = math.inf) -> Answer:
        """The first true answer of `ready`, or the last false one."""
        deadline = time.monotonic() + timeout
        while not (answer := ready()):
            now = time.monotonic()
            if now >= deadline:
                return answer
            silence = now - self._heard
            if silence < _YIELDING:
                os.sched_yield()
            else:
                self._nap(min(_LONGEST_NAP, max(_SHORT_NAP, silence * _NAP_PER_SILENCE)))
        self.reset()
        return answer


def wait_for(ready: Callable[[], Answer], timeout: float = math.inf) -> Answer:
    return Patience().wait(ready, timeout)
