"""The simulator: the real scheduler, server and worker, with arrivals from a heap of virtual times."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from heapq import heappop, heappush
from typing import Any

import numpy as np

from psgd.assembly.spec import Plan
from psgd.core.coordinator import Coordinator
from psgd.core.job import Job
from psgd.core.layout import Vector
from psgd.core.randomness import Purpose, Streams, draws
from psgd.errors import WriteFailed
from psgd.host import provenance
from psgd.host.threads import Threads, allowed_cores, explicit_threads
from psgd.options.declared import Options
from psgd.options.resolution import imposed_delay
from psgd.runtimes.in_process import LocalWorker
from psgd.runtimes.outcome import Outcome
from psgd.runtimes.watcher import Watcher
from psgd.training.recorder import TICK, Recorder


class VirtualWorkers:
    """Each job takes its worker's next time. Evaluations and the server take none."""

    def __init__(self, plan: Plan, coordinator: Coordinator, local: LocalWorker) -> None:
        self._coordinator, self._local, self._server = coordinator, local, coordinator.server
        self._now = coordinator.train_seconds
        times = plan.worker_times(coordinator.server.version) or (lambda worker: itertools.repeat(1.0))
        self._times = [times(worker) for worker in range(plan.options.workers)]
        self._events: list[tuple[Any, ...]] = []
        self._order = itertools.count()  # events at one time happen in the order that they were made
        self.fetch = local.fetch

    def send(self, job: Job) -> None:
        job.snapshots = self._local.snapshot()
        heappush(self._events, (self._now + next(self._times[job.worker]), next(self._order), job))

    def evaluate(self, version: int) -> None:
        self._coordinator.evaluated(version, self._local.figures(version))

    def snapshot(self, version: int) -> Vector:
        return self._server.evaluated_iterate()

    def now(self) -> float:
        return self._now

    def finish_writes(self) -> None:
        pass

    def step(self) -> None:
        """Start what can start, and move on to the next arrival."""
        self._coordinator.hand_out(self._now)
        if self._events:
            self._now, _, job = heappop(self._events)
            self._coordinator.arrive(job, self._now)


class BlockwiseReads(VirtualWorkers):
    """Inconsistent reads: a job reads its blocks in order, evenly spread over its time."""

    def __init__(self, plan: Plan, coordinator: Coordinator, local: LocalWorker) -> None:
        super().__init__(plan, coordinator, local)
        self._blocks = len(plan.blocks)

    def send(self, job: Job) -> None:
        job.block_versions, job.snapshots = [], []
        self._read_block(job, next(self._times[job.worker]))

    def step(self) -> None:
        self._coordinator.hand_out(self._now)
        while self._events:
            self._now, _, job, seconds = heappop(self._events)
            if len(job.snapshots) == self._blocks:
                return self._coordinator.arrive(job, self._now)
            self._read_block(job, seconds)

    def _read_block(self, job: Job, seconds: float) -> None:
        assert job.block_versions is not None
        job.block_versions.append(self._server.version)
        job.snapshots.append(self._local.snapshot())
        then = job.started + seconds * (len(job.snapshots) / self._blocks)
        heappush(self._events, (then, next(self._order), job, seconds))


class ImposedDelays(VirtualWorkers):
    """One job at a time, which reads a version from the past. The workers take turns."""

    def __init__(self, plan: Plan, coordinator: Coordinator, local: LocalWorker) -> None:
        super().__init__(plan, coordinator, local)
        assert plan.options.delay is not None
        least, greatest = imposed_delay(plan.options.delay)
        self._blocks = len(plan.blocks) if plan.options.algorithm == "incon" else 0
        self._rng = Streams(plan.options.seed, Purpose.DELAY).at(coordinator.server.version)
        self.delays: Iterator[float] = draws(lambda count: self._rng.integers(least, greatest + 1, count))
        self._history: deque[np.ndarray] = deque(maxlen=greatest + 1)
        coordinator.scheduler.visible = self._past_version

    def step(self) -> None:
        self._coordinator.hand_out(self._now, most=1)
        if self._events:
            (job,) = self._events.pop()
            self._now += next(self._times[job.worker]) / len(self._times)
            self._coordinator.arrive(job, self._now)

    def send(self, job: Job) -> None:
        newest = self._server.version
        if self._blocks:
            later = np.sort(self._rng.integers(job.read_version, newest + 1, self._blocks - 1))
            job.block_versions = [job.read_version, *later.tolist()]
            job.snapshots = [self._history[version - newest - 1] for version in job.block_versions]
        else:
            job.snapshots = self._history[job.read_version - newest - 1]
        self._events.append((job,))

    def _past_version(self, worker: int) -> int:
        snapshot = self._local.snapshot()
        if not self._history or self._history[-1] is not snapshot:
            self._history.append(snapshot)
        return self._server.version - min(int(next(self.delays)), len(self._history) - 1)


class WallClock(VirtualWorkers):
    """No simulation at all: the one worker of `smg`, timed as it runs."""

    _origin: float | None = None

    def send(self, job: Job) -> None:
        if self._origin is None:
            self._origin = time.perf_counter() - self._now
        job.snapshots = self._server.x.raw
        vectors = self._local.fetch(job)
        self.fetch = lambda job: vectors
        self._events.append((time.perf_counter() - self._origin, 0, job))

    def step(self) -> None:
        if self._origin is not None:
            self._now = time.perf_counter() - self._origin
        super().step()


def _kind_of_workers(options: Options) -> type[VirtualWorkers]:
    if not options.simulate:
        return WallClock
    return ImposedDelays if options.delay else BlockwiseReads if options.algorithm == "incon" else VirtualWorkers


def simulate(plan: Plan, config: dict[str, Any], watcher: Watcher) -> Outcome:
    """An exception of the user's own code is raised as it is, once the run folder is complete."""
    options = plan.options
    coordinator = plan.coordinator(plan.initial_vector())
    local = LocalWorker(plan, coordinator.server)
    count = explicit_threads(options.threads) or len(allowed_cores())
    with Threads().restored() as threads, watcher.catching_signals():
        threads.use(count)
        ranks = [provenance.describe_rank(0, count, threads, device=local.device)]
        recorder = Recorder(plan, coordinator, config | {"ranks": ranks}, watcher)
        workers = _kind_of_workers(options)(plan, coordinator, local)

        def loop() -> None:
            clock, step, next_tick = time.monotonic, workers.step, 0.0
            while coordinator.status is None:
                step()
                if clock() >= next_tick:
                    recorder.tick(workers.now())
                    next_tick = clock() + TICK
            coordinator.hand_out(workers.now())

        with local.working():
            outcome = recorder.record(workers, loop)
    if isinstance(recorder.error, Exception) and not isinstance(recorder.error, WriteFailed):
        raise recorder.error
    return outcome
