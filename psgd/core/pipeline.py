"""When a worker that is busy gets its next job, so that the read arrives while it computes.

A read that waits on the worker only grows stale. So under `auto` it leaves just in time, going by the worker's
last few jobs, and not before the worker is free if its transfers take next to no time.
"""

import math
from collections import deque
from heapq import heappop, heappush

from psgd.core.job import Job
from psgd.core.scheduler import Scheduler

_REMEMBERED = 6  # jobs of each worker
_WORTH_HIDING = 0.1  # of the time that computing takes
_MARGIN = 0.1  # of the same, by which a read aims to be early


class Pipeline:
    """It keeps a worker's free slot from the scheduler until the worker should have another job."""

    def __init__(self, scheduler: Scheduler, is_timed: bool) -> None:
        """Unless it `is_timed`, a free slot is filled at once."""
        workers = scheduler.workers
        self._scheduler, self._is_timed = scheduler, is_timed
        self.out = [0] * workers  # jobs and evaluations that each worker has yet to answer
        self._due = [0.0] * workers  # when a worker with one out is to get the next
        self._last_started, self._least_computing = [0.0] * workers, [0.0] * workers
        self._recent: list[deque[tuple[float, float]]] = [deque(maxlen=_REMEMBERED) for _ in range(workers)]
        self._detained: set[int] = set()  # workers that evaluate, or have gone silent
        self._kept: dict[int, int] = {}  # slots, by worker
        self._wakes: list[tuple[float, int]] = []

    @property
    def next_due(self) -> float:
        return self._wakes[0][0] if self._wakes else math.inf

    def has_taker(self, now: float) -> bool:
        """Whether the scheduler's first free slot is to be filled now. Any before it that are not get kept back."""
        scheduler = self._scheduler
        while self._wakes and self._wakes[0][0] <= now:
            self._release(heappop(self._wakes)[1])
        while scheduler.free:
            worker = scheduler.free[0][1] % scheduler.workers
            due = math.inf if worker in self._detained else self._due[worker]
            if not self.out[worker] or due <= now:
                return True
            self._kept[worker] = scheduler.borrow_slot()
            if due < math.inf:
                heappush(self._wakes, (due, worker))
        return False

    def started(self, job: Job) -> None:
        worker = job.worker
        self.out[worker] += 1
        self._last_started[worker], self._due[worker] = job.started, job.started + self._least_computing[worker]

    def arrived(self, job: Job) -> None:
        worker, recent = job.worker, self._recent[job.worker]
        self._answered(worker)
        if self._is_timed:
            recent.append((job.seconds, job.arrived - job.started - job.seconds - job.early))
            computing, in_transit = zip(*recent, strict=True)
            is_worthwhile = sum(in_transit) > _WORTH_HIDING * sum(computing)
            self._least_computing[worker] = least = (1 - _MARGIN) * min(computing) if is_worthwhile else math.inf
            self._due[worker] = max(self._last_started[worker], job.arrived - max(in_transit)) + least

    def lent(self, worker: int) -> None:
        """For an evaluation. A job that waited behind that would hold up all others, by the bound."""
        self.out[worker] += 1
        self._detained.add(worker)

    def returned(self, worker: int) -> None:
        self._detained.discard(worker)
        self._answered(worker)

    def fell_silent(self, worker: int) -> None:
        self._detained.add(worker)
        for slot in self._scheduler.borrow_slots_of(worker):
            self._kept[worker] = slot

    def _answered(self, worker: int) -> None:
        self.out[worker] -= 1
        if not self.out[worker]:
            self._detained.discard(worker)
        self._release(worker)

    def _release(self, worker: int) -> None:
        if worker in self._kept:
            self._scheduler.give_back(self._kept.pop(worker))
