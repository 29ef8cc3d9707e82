"""The server's link in a simulation: TCP on Ethernet, with MPI's handshake before a large message.

Every worker's bytes cross it, so a worker's own link, which is as fast, never holds them up further.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from heapq import heappop, heappush

from psgd.core.job import Job
from psgd.options.parsing import Link

Event = Callable[[float], None]  # called with the time

_PAYLOAD = 1448 / 1514  # of a full frame
_SENT_UNASKED = 1 << 16  # bytes; for more, MPI first asks the receiver, which takes a round trip


class Direction:
    """Workers that have a message under way share the rate equally. One worker's messages go one after another."""

    def __init__(self, link: Link, at: Callable[[float, Event], None], deliver: Callable[[Job, float], None]) -> None:
        self._rate, self._latency, self._at, self._deliver = link.rate * _PAYLOAD, link.latency, at, deliver
        self._queues: defaultdict[int, deque[tuple[Job, int]]] = defaultdict(deque)  # by worker
        # A message that was under way all the time would have had `_served` bytes by `_since`.
        self._served = self._since = 0.0
        self._ends: list[tuple[float, int, int]] = []  # a heap of the `_served` at which a worker's message is through
        self._order, self._plan = itertools.count(), 0

    def send(self, now: float, job: Job, nbytes: int) -> None:
        self._queues[job.worker].append((job, nbytes))
        if len(self._queues[job.worker]) == 1:
            self._shake_hands(now, job.worker)

    def _shake_hands(self, now: float, worker: int) -> None:
        asks_first = self._queues[worker][0][1] > _SENT_UNASKED
        self._at(now + 2 * self._latency * asks_first, lambda now: self._begin(now, worker))

    def _begin(self, now: float, worker: int) -> None:
        if self._ends and now > self._since:
            self._served += (now - self._since) * self._rate / len(self._ends)
        heappush(self._ends, (self._served + self._queues[worker][0][1], next(self._order), worker))
        self._plan_next_end(now)

    def _plan_next_end(self, now: float) -> None:
        """Any earlier plan is void."""
        self._since, self._plan = now, (plan := self._plan + 1)
        if self._ends:
            left = max(0.0, self._ends[0][0] - self._served) * len(self._ends) / self._rate
            self._at(now + left, lambda now: self._end(now) if plan == self._plan else None)

    def _end(self, now: float) -> None:
        self._served, _, worker = heappop(self._ends)
        job, _ = self._queues[worker].popleft()
        self._at(now + self._latency, lambda now: self._deliver(job, now))
        self._plan_next_end(now)
        if self._queues[worker]:
            self._shake_hands(now, worker)
