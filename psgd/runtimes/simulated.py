"""The simulator: the real scheduler, server and worker, with arrivals from a heap of virtual times."""

import itertools
import math
import time
from collections import deque
from collections.abc import Iterator
from heapq import heappop, heappush
from typing import Any

import numpy as np

from psgd.assembly.spec import Spec
from psgd.core.actions import Action
from psgd.core.coordinator import Coordinator
from psgd.core.job import Job
from psgd.core.layout import Vector
from psgd.core.randomness import Purpose, Streams, draws
from psgd.core.time_sheet import Links, Traffic
from psgd.options.parsing import Link, parse_link
from psgd.options.resolution import imposed_delay
from psgd.runtimes.in_process import LocalWorker
from psgd.runtimes.runtime import TICK, Execute, Runtime, Tick
from psgd.runtimes.simulated_link import PAYLOAD, Direction, Event, uneven_shares


class Simulator(Runtime):
    """Each job takes its worker's next time. Evaluations and the server take none."""

    def __init__(self, spec: Spec, coordinator: Coordinator, local: LocalWorker) -> None:
        self._coordinator, self._local, self._server = coordinator, local, local.server
        self._now, self._blocks = coordinator.train_seconds, len(spec.blocks)
        times = spec.worker_times(coordinator.version)
        self._times = [times(worker) for worker in range(spec.options.workers)] if times else []
        self._events: list[tuple[Any, ...]] = []
        self._order = itertools.count()  # events at one time happen in the order that they were made
        # What the last actions asked for.
        self._evaluation: tuple[int, dict[str, float]] | None = None
        self._wanted: Job | None = None
        self._streams = spec.streams
        if self._streams and coordinator.streams:
            for shard, bookmark in enumerate(coordinator.streams.resumed):
                self._streams.seek(shard, bookmark)

    def run(self, execute: Execute, tick: Tick) -> None:
        coordinator, clock, next_tick = self._coordinator, time.monotonic, 0.0

        def settle(actions: list[Action]) -> None:
            while actions:
                execute(actions)
                while self._evaluation:
                    evaluation, self._evaluation = self._evaluation, None
                    execute(coordinator.evaluated(*evaluation))
                if not (job := self._wanted):
                    return
                self._wanted = None
                self._local.compute(job)
                if self._streams and (news := self._streams.news(job.worker)):
                    coordinator.heard(job.worker, news)
                actions = coordinator.computed(job, self._now)

        settle(coordinator.begin())
        while not coordinator.done:
            if clock() >= next_tick:
                settle(list(tick(self._now)))
                next_tick = clock() + TICK
            settle(self._hand_out())
            if job := self._next_arrival():
                settle(coordinator.arrived(job, self._now))

    def read(self, job: Job) -> None:
        job.snapshots, job.seconds = [], next(self._times[job.worker])
        self._local.read(job)
        heappush(self._events, (self._now + job.seconds, next(self._order), job))

    def compute(self, job: Job) -> None:
        self._wanted = job  # it shares its vectors with the evaluation, whose report comes first

    def vectors(self, job: Job) -> tuple[Vector, Vector]:
        return self._local.vectors

    def evaluate(self, version: int, slot: int | None) -> None:
        self._evaluation = version, self._local.metrics(version)

    def snapshot(self, version: int) -> Vector:
        return self._server.evaluated_iterate()

    def now(self) -> float:
        return self._now

    def _hand_out(self) -> list[Action]:
        return self._coordinator.hand_out(self._now)

    def _next_arrival(self) -> Job | None:
        """The clock moves on to it."""
        if not self._events:
            return None
        self._now, _, job = heappop(self._events)
        return job


class BlockwiseReads(Simulator):
    """Inconsistent reads: a job reads its blocks in order, evenly spread over its time."""

    def read(self, job: Job) -> None:
        job.block_versions, job.snapshots, job.seconds = [], [], next(self._times[job.worker])
        self._read_block(job)

    def _next_arrival(self) -> Job | None:
        while self._events:
            self._now, _, job = heappop(self._events)
            if len(job.snapshots) == self._blocks:
                return job
            self._read_block(job)
        return None

    def _read_block(self, job: Job) -> None:
        assert job.block_versions is not None
        job.block_versions.append(self._server.version)
        job.snapshots.append(self._local.snapshot())
        then = job.started + job.seconds * (len(job.snapshots) / self._blocks)
        heappush(self._events, (then, next(self._order), job))


class ImposedDelays(Simulator):
    """One job at a time, which reads a version from the past. The workers take turns."""

    def __init__(self, spec: Spec, coordinator: Coordinator, local: LocalWorker) -> None:
        super().__init__(spec, coordinator, local)
        assert spec.options.delay is not None
        least, greatest = imposed_delay(spec.options.delay)
        self._rng = Streams(spec.options.seed, Purpose.DELAY).at(coordinator.version)
        self._delays: Iterator[float] = draws(lambda count: self._rng.integers(least, greatest + 1, count))
        self._history: deque[np.ndarray] = deque(maxlen=greatest + 1)

    def read(self, job: Job) -> None:
        newest, versions = self._server.version, [job.read_version]
        if self._blocks:
            later = np.sort(self._rng.integers(job.read_version, newest + 1, self._blocks - 1))
            job.block_versions = versions = versions + later.tolist()
        job.snapshots = [self._history[version - newest - 1] for version in versions]
        self._events.append((self._now + next(self._times[job.worker]) / len(self._times), 0, job))

    def _hand_out(self) -> list[Action]:
        return self._coordinator.hand_out(self._now, 1, self._past_version)

    def _past_version(self, worker: int) -> int:
        snapshot = self._local.snapshot()
        if not self._history or self._history[-1] is not snapshot:
            self._history.append(snapshot)
        return self._server.version - min(int(next(self._delays)), len(self._history) - 1)


class Networked(Simulator):
    """Reads and results take time to cross the server's link, and a worker may hold two jobs."""

    def __init__(self, spec: Spec, coordinator: Coordinator, local: LocalWorker) -> None:
        super().__init__(spec, coordinator, local)
        link = parse_link(spec.options.link) if spec.options.link else Link(math.inf, 0.0)
        shares = uneven_shares(Streams(spec.options.seed, Purpose.LINK).at(coordinator.version))
        self._down, self._up = (
            Direction(link, spec.options.servers, shares, self._at, then) for then in (self._deliver, self._arrive)
        )
        self._server_time, self._server_free = spec.options.server_time, 0.0
        self._traffic = coordinator.sheet.traffic if spec.options.link else Traffic()
        x = self._server.x
        self._rest_of_read = len(x.raw[x.layout.rest_of_read])
        self._result_bytes = spec.result_bytes
        self._busy_until = [0.0] * spec.options.workers
        self._arrived: Job | None = None

    def read(self, job: Job) -> None:
        job.snapshots, job.seconds = [], next(self._times[job.worker])
        self._traffic.sent += (nbytes := self._local.read(job) + self._rest_of_read + self._row_bytes())
        self._down.send(self._now, job, nbytes)

    def _at(self, when: float, event: Event) -> None:
        heappush(self._events, (when, next(self._order), event))

    def _deliver(self, job: Job, now: float) -> None:
        job.early = max(0.0, self._busy_until[job.worker] - now)
        self._busy_until[job.worker] = end = now + job.early + job.seconds
        self._at(end, lambda now: self._return(job, now))

    def _return(self, job: Job, now: float) -> None:
        self._traffic.received += (nbytes := self._result_bytes + self._row_bytes())
        self._up.send(now, job, nbytes)

    def _row_bytes(self) -> int:
        """A job is computed only once it has arrived, so the last one stands in for it."""
        return sum(rows.ids.nbytes + rows.values.nbytes for rows in self._local.vectors[0].rows)

    def _arrive(self, job: Job, now: float) -> None:
        self._traffic.seconds += now - job.started - job.early - job.seconds
        if self._server_time:
            self._server_free = max(now, self._server_free) + self._server_time
            self._at(self._server_free, lambda now: setattr(self, "_arrived", job))
        else:
            self._arrived = job

    def _next_arrival(self) -> Job | None:
        """Or none, if the coordinator has a job to start before then."""
        self._arrived, due = None, self._coordinator.next_due
        while not self._arrived and (self._events or due < math.inf):
            if not self._events or due < self._events[0][0]:
                self._now = max(self._now, due)
                break
            self._now, _, event = heappop(self._events)
            event(self._now)
        return self._arrived


class WallClock(Simulator):
    """No simulation at all: the one worker of a serial algorithm, timed as it runs."""

    _origin: float | None = None

    def read(self, job: Job) -> None:
        if self._origin is None:
            self._origin = time.perf_counter() - self._now
        job.snapshots = [self._server.x.raw]
        self._local.compute(job)
        self._events.append((time.perf_counter() - self._origin, 0, job))

    def _hand_out(self) -> list[Action]:
        if self._origin is not None:
            self._now = time.perf_counter() - self._origin
        return super()._hand_out()


def simulated_links(spec: Spec) -> Links:
    if not spec.options.link:
        return Links()
    rate, latency = parse_link(spec.options.link)
    return Links.of(range(spec.options.workers), spec.result_bytes / PAYLOAD / rate / spec.options.servers, 2 * latency)


def simulator_for(spec: Spec) -> type[Simulator]:
    if not spec.options.simulate:
        return WallClock
    if spec.options.link or spec.options.server_time or spec.options.pipeline == "on":
        return Networked
    return ImposedDelays if spec.options.delay else BlockwiseReads if spec.blocks else Simulator
