"""When a run ends, and when its periodic chores fall due."""

import math
from dataclasses import dataclass
from fractions import Fraction

from psgd.options.parsing import Span

UNLIMITED = 2**62


@dataclass(frozen=True, kw_only=True)
class Budget:
    updates: int | None
    epochs: float | None
    seconds: float | None
    aggregate: int
    jobs_per_epoch: int | Fraction  # a job of local steps runs on into the next epoch
    fence_each_epoch: bool = False

    def fence(self, version: int, applied: int) -> int:
        """How many jobs may start in all, seen from between two updates."""
        fence = self._jobs_in_epochs()
        if self.updates is not None:
            fence = min(fence, applied + max(0, self.updates - version) * self.aggregate)
        if self.fence_each_epoch:
            fence = min(fence, int((applied // self.jobs_per_epoch + 1) * self.jobs_per_epoch))
        return fence

    def total_updates(self) -> int | None:
        """None if only the clock ends the run."""
        if self.epochs is None:
            return self.updates
        stretch = self.jobs_per_epoch if self.fence_each_epoch else self.aggregate
        stretches, rest = divmod(self._jobs_in_epochs(), stretch)
        updates = stretches * math.ceil(stretch / self.aggregate) + math.ceil(rest / self.aggregate)
        return min(updates, self.updates or UNLIMITED)

    def _jobs_in_epochs(self) -> int:
        if self.epochs is None:
            return UNLIMITED
        # Rounded first, so that 1.1 epochs of 10 jobs are 11 jobs and not 12.
        return max(1, math.ceil(round(min(UNLIMITED, self.epochs * self.jobs_per_epoch), 6)))


class Interval:
    """Falls due once each time that a run passes a multiple of the span."""

    def __init__(self, span: Span, jobs_per_epoch: int | Fraction) -> None:
        self._length = span.length * (jobs_per_epoch if span.unit == "epochs" else 1)
        self._unit = ("updates", "epochs", "seconds").index(span.unit)
        self._next = self._length

    def due(self, *position: float) -> bool:
        """`position` is the version, the results applied, and the seconds."""
        reached = position[self._unit] + 1e-9
        if reached < self._next:
            return False
        self._next = (reached // self._length + 1) * self._length
        return True
