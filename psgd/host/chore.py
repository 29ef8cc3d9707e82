"""Work that is repeated as often as keeps it within a share of the time."""

import time


class Chore:
    def __init__(self, share: float, negligible: float = 0.0, period: float = 0.0) -> None:
        """Less than `negligible` seconds count as no time. Two starts are at least `period` seconds apart."""
        self._share, self._negligible, self._period, self._due = share, negligible, period, 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def took(self, seconds: float) -> None:
        began = time.monotonic() - seconds
        self._due = began + max(self._period, seconds / self._share * (seconds > self._negligible))
