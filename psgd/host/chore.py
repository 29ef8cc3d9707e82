"""Work that is repeated as often as keeps it within a share of the time."""

import time


class Chore:
    def __init__(self, share: float, negligible: float = 0.0) -> None:
        """One that took less than `negligible` seconds is due again at once."""
        self._share, self._negligible, self._due = share, negligible, 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def took(self, seconds: float) -> None:
        self._due = time.monotonic() + (seconds / self._share - seconds) * (seconds > self._negligible)
