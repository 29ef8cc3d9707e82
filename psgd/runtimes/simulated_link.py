"""The servers' links in a simulation: TCP on Ethernet, with MPI's handshake before a large message.

Each of S servers carries its share of every message. So S messages can be under way at the speed of their workers'
own links, which are as fast, and more of them share the servers'.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from heapq import heappop, heappush

import numpy as np

from psgd.core.job import Job
from psgd.core.randomness import draws
from psgd.options.parsing import Link

Event = Callable[[float], None]  # called with the time

PAYLOAD = 0.95 * 1448 / 1514  # of the rate: a full frame's, less what acknowledgements and TCP's probing take
_UNEVENNESS = 0.15  # fitted to the rates that benchmarks/links.py measures
_SENT_UNASKED = 1 << 16  # bytes; for more, MPI first asks the receiver, which takes a round trip


def uneven_shares(rng: np.random.Generator) -> Iterator[float]:
    """TCP does not share a link evenly, which is what breaks up a convoy of workers that started together."""
    return draws(lambda count: rng.lognormal(0, _UNEVENNESS, count))


class Direction:
    """Workers that have a message under way share the rate. One worker's messages go one after another."""

    def __init__(
        self,
        link: Link,
        servers: int,
        shares: Iterator[float],
        at: Callable[[float, Event], None],
        deliver: Callable[[Job, float], None],
    ) -> None:
        self._link_rate, self._latency, self._at, self._deliver = link.rate * PAYLOAD, link.latency, at, deliver
        self._queues: defaultdict[int, deque[tuple[Job, int]]] = defaultdict(deque)  # by worker
        # A message of share 1 that was under way all the time would have had `_served` bytes by `_since`.
        self._served = self._since = 0.0
        self._ends: list[
            tuple[float, int, float]
        ] = []  # a heap: the `_served` at a message's end, its worker, its share
        self._shares, self._total_share = shares, 0.0
        self._plan, self._servers = 0, servers

    @property
    def _rate(self) -> float:
        return self._link_rate * min(self._servers, len(self._ends))

    def send(self, now: float, job: Job, nbytes: int) -> None:
        self._queues[job.worker].append((job, nbytes))
        if len(self._queues[job.worker]) == 1:
            self._shake_hands(now, job.worker)

    def _shake_hands(self, now: float, worker: int) -> None:
        asks_first = self._queues[worker][0][1] > _SENT_UNASKED
        self._at(now + 2 * self._latency * asks_first, lambda now: self._begin(now, worker))

    def _begin(self, now: float, worker: int) -> None:
        if self._ends and now > self._since:
            self._served += (now - self._since) * self._rate / self._total_share
        self._total_share += (share := next(self._shares))
        heappush(self._ends, (self._served + self._queues[worker][0][1] / share, worker, share))
        self._plan_next_end(now)

    def _plan_next_end(self, now: float) -> None:
        """Any earlier plan is void."""
        self._since, self._plan = now, (plan := self._plan + 1)
        if self._ends:
            left = max(0.0, self._ends[0][0] - self._served) * self._total_share / self._rate
            self._at(now + left, lambda now: self._end(now) if plan == self._plan else None)

    def _end(self, now: float) -> None:
        self._served, worker, share = heappop(self._ends)
        self._total_share -= share
        job, _ = self._queues[worker].popleft()
        self._at(now + self._latency, lambda now: self._deliver(job, now))
        self._plan_next_end(now)
        if self._queues[worker]:
            self._shake_hands(now, worker)
