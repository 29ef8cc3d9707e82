"""Waiting for MPI without holding a core. Its blocking calls spin, which starves ranks that share one."""

import math
import os
import time
from collections.abc import Callable

_YIELDING = 1e-3  # seconds of silence in which a waiter only offers its core to others
_SHORT_NAP = 2e-4
_LONGEST_NAP = 5e-3
_NAP_PER_SILENCE = 0.005  # so that a long wait is drawn out by half a percent at most


class Patience:
    """Polls less often the longer it has heard nothing, across calls of `wait`.

    MPI moves a vector only while it is called, and says nothing until all of it is through. So naps stay short as
    long as one `is_in_flight`.
    """

    def __init__(
        self,
        nap: Callable[[float], object] = time.sleep,
        is_in_flight: Callable[[], object] = lambda: False,
        transfer_seconds: float = 0.0,
    ) -> None:
        """If a vector is known to take `transfer_seconds`, naps of a hundredth of that cost nothing."""
        self.nap, self._is_in_flight = nap, is_in_flight
        self._short_nap = min(max(_SHORT_NAP, transfer_seconds / 100), _YIELDING)
        self._yielding = _YIELDING if self._short_nap == _SHORT_NAP else 0.0
        self.reset()

    def reset(self) -> None:
        self._heard = time.monotonic()

    def wait[Answer](self, ready: Callable[[], Answer], timeout: float = math.inf) -> Answer:
        """The first true answer of `ready`, or the last false one."""
        deadline = time.monotonic() + timeout
        while not (answer := ready()):
            now = time.monotonic()
            if now >= deadline:
                return answer
            if now - self._heard < self._yielding:
                os.sched_yield()
            else:
                self.nap(min(self.next_nap(), deadline - now))
        self.reset()
        return answer

    def next_nap(self) -> float:
        nap = (time.monotonic() - self._heard) * _NAP_PER_SILENCE
        return self._short_nap if nap < self._short_nap or self._is_in_flight() else min(nap, _LONGEST_NAP)


def wait_for_transfer[Answer](ready: Callable[[], Answer], timeout: float = math.inf) -> Answer:
    return Patience(is_in_flight=lambda: True).wait(ready, timeout)


def wait_for[Answer](ready: Callable[[], Answer], timeout: float = math.inf) -> Answer:
    return Patience().wait(ready, timeout)
