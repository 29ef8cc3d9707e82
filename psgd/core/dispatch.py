"""When a free slot gets its job, where that is not at once. A read that waits, anywhere, only grows stale.

A busy worker's next read should arrive just as it finishes. And reads should cross the server's link one after
another: sent all at once, each arrives as late as the last, and the link then stands idle while they are computed.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Collection
from heapq import heappop, heappush

from psgd.core.job import Job
from psgd.core.scheduler import Scheduler

_REMEMBERED = 6  # jobs
_MARGIN = 0.05  # of the time that computing takes, by which a read aims to be early
_WORTH_HIDING = 0.25  # the time in transit that repays a read's being early by 1
_LEAST_GAP = 2e-3  # seconds; a server cannot keep a finer time
_PROBING = 0.05, 0.01  # of the gap, in the time that a job is under way: while far from a short queue, and near one
_TOLERATED = 0.25  # gaps spent in a queue, which keep the link from running dry
_DRAINING = 0.5  # of any longer wait, in the time that a job is under way


class LinkPace:
    """The gap between two reads for `workers`. It starts as the time that one takes alone.

    As in TCP Vegas, a job that is slower than its worker's quickest has met a queue, and the gap widens to drain
    that. It narrows while jobs wait for their turn and meet none, as when the server's link is faster than a worker's.
    """

    def __init__(self, workers: Collection[int], lone_seconds: float) -> None:
        self.workers = frozenset(workers if lone_seconds >= _LEAST_GAP else ())
        self.gap = self._usual = self._lone = lone_seconds
        self._quickest: dict[int, float] = {}  # in transit, by worker
        self._queued: deque[float] = deque(maxlen=_REMEMBERED // 2)
        self._has_met_queue, self._first_version = False, math.inf

    def arrived(self, job: Job, is_holding_back: bool) -> None:
        quickest = self._quickest.get(job.worker)
        self._quickest[job.worker] = min(job.in_transit, quickest or math.inf)
        self._first_version = min(job.read_version, self._first_version)
        if job.read_version > self._first_version:  # a coded read of the first has no bytes
            self._lone = max(min(self._lone, job.in_transit / 2), _LEAST_GAP / 2)
            self._usual = min(self._usual, 1.5 * self._lone)
        if quickest is None:
            return
        self._queued.append(job.in_transit - quickest)
        excess, under_way = min(self._queued) - _TOLERATED * self._usual, max(job.arrived - job.started, self._usual)
        self._has_met_queue |= excess > 0
        if excess > 0 or is_holding_back:
            step = math.copysign(
                _PROBING[self._has_met_queue and excess < 2 * self._usual] * self._usual / under_way, excess
            )
            self._usual = min(1.5 * self._lone, self._usual * (1 + step))
        self.gap = self._usual * (1 + _DRAINING * max(0.0, excess) / under_way)


class Dispatch:
    """It takes free slots from the scheduler, and gives each back when its time has come."""

    def __init__(self, scheduler: Scheduler, is_timed: bool, pace: LinkPace) -> None:
        """Unless it `is_timed`, a busy worker gets its second job as soon as it has a slot for it."""
        workers = scheduler.workers
        self._scheduler, self._is_timed, self._pace = scheduler, is_timed, pace
        self.out = [0] * workers  # jobs and evaluations that each worker has yet to answer
        self._due = [0.0] * workers  # when a worker with one out is to get the next
        self._last_started, self._least_computing = [0.0] * workers, [0.0] * workers
        self._recent: list[deque[tuple[float, float]]] = [deque(maxlen=_REMEMBERED) for _ in range(workers)]
        self._detained: set[int] = set()  # workers that evaluate, or have gone silent
        self._kept: defaultdict[int, list[int]] = defaultdict(list)  # the slots of busy workers, by worker
        self._wakes: list[tuple[float, int]] = []
        self._line: deque[int] = deque()  # slots that wait for the link
        self._called: int | None = None  # from the line, and not yet filled
        self._next_turn = 0.0

    @property
    def next_due(self) -> float:
        turn = self._next_turn if self._line and self._called is None else math.inf
        return min(turn, self._wakes[0][0]) if self._wakes else turn

    def has_taker(self, now: float) -> bool:
        """Whether the scheduler's first free slot is to be filled now. Any before it that are not get kept back."""
        scheduler = self._scheduler
        while self._wakes and self._wakes[0][0] <= now:
            self._release(heappop(self._wakes)[1])
        while True:
            if self._line and self._called is None and now >= self._next_turn:
                self._called = self._line.popleft()
                scheduler.give_back(self._called)
            if not scheduler.free:
                return False
            worker = (slot := scheduler.free[0][1]) % scheduler.workers
            if scheduler.retire_first():
                self._called = None if slot == self._called else self._called
            elif self.out[worker] and (due := math.inf if worker in self._detained else self._due[worker]) > now:
                self._keep(scheduler.borrow_slot())
                if due < math.inf:
                    heappush(self._wakes, (due, worker))
            elif worker in self._pace.workers and slot != self._called:
                self._line.append(scheduler.borrow_slot())
            else:
                return True

    def has_idle_taker(self) -> bool:
        """Once no job will start: whether the first free slot is that of a worker that has nothing to do."""
        scheduler = self._scheduler
        while self._line:
            scheduler.give_back(self._line.popleft())
        while scheduler.free and self.out[scheduler.free[0][1] % scheduler.workers]:
            self._keep(scheduler.borrow_slot())
        return bool(scheduler.free)

    def started(self, job: Job) -> bool:
        """Returns whether the job had waited for the link."""
        worker, pace = job.worker, self._pace
        self._last_started[worker], self._due[worker] = job.started, job.started + self._least_computing[worker]
        self._taken(job.slot)
        if worker not in pace.workers:
            return False
        had_waited = job.started < self._next_turn + pace.gap
        self._next_turn = (self._next_turn if had_waited else job.started) + pace.gap
        return had_waited

    def arrived(self, job: Job) -> None:
        worker, recent = job.worker, self._recent[job.worker]
        self._answered(worker)
        if worker in self._pace.workers:
            self._pace.arrived(job, is_holding_back=bool(self._line))
        if self._is_timed:
            recent.append((job.seconds, job.in_transit))
            computing, in_transit = zip(*recent, strict=True)
            least, transit = (1 - _MARGIN) * min(computing), statistics.median(in_transit)
            is_worthwhile = transit > _WORTH_HIDING * (sum(computing) / len(recent) - least)
            self._least_computing[worker] = least = least if is_worthwhile else math.inf
            self._due[worker] = max(self._last_started[worker], job.arrived - transit) + least

    def lent(self, slot: int) -> None:
        """For an evaluation. A job that waited behind that would hold up all others, by the bound."""
        self._taken(slot)
        self._detained.add(slot % self._scheduler.workers)

    def returned(self, worker: int) -> None:
        self._detained.discard(worker)
        self._answered(worker)

    def fell_silent(self, worker: int) -> None:
        self._detained.add(worker)
        for slot in self._scheduler.borrow_slots_of(worker):
            self._keep(slot)

    def _taken(self, slot: int) -> None:
        self.out[slot % self._scheduler.workers] += 1
        self._called = None if slot == self._called else self._called

    def _keep(self, slot: int) -> None:
        self._kept[slot % self._scheduler.workers].append(slot)
        self._called = None if slot == self._called else self._called

    def _answered(self, worker: int) -> None:
        self.out[worker] -= 1
        if not self.out[worker]:
            self._detained.discard(worker)
        self._release(worker)

    def _release(self, worker: int) -> None:
        for slot in self._kept.pop(worker, ()):
            self._scheduler.give_back(slot)
