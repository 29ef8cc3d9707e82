"""The workers as the server sees them. The three classes are the three ways to read the iterate."""

import time
from typing import NamedTuple

from psgd.assembly.spec import Plan
from psgd.core.coordinator import Coordinator
from psgd.core.job import Job
from psgd.core.layout import Vector
from psgd.core.rule import Rule, Update
from psgd.runtimes.mpi.deadlines import Deadlines
from psgd.runtimes.mpi.patience import wait_for
from psgd.runtimes.mpi.process import PROCESS
from psgd.runtimes.mpi.protocol import COMPUTE, EVALUATE, FAILURE, FIGURES, NO_GRANT, RESULT, WRITE, ServerEnd
from psgd.runtimes.mpi.shared_memory import SharedMemoryServer
from psgd.runtimes.mpi.world import World
from psgd.runtimes.outcome import Outcome


class Evaluation(NamedTuple):
    version: int
    started: float


class RemoteWorkers:
    """Consistent reads: a worker gets a copy of one version."""

    def __init__(self, world: World, link: ServerEnd, plan: Plan, coordinator: Coordinator) -> None:
        self._world, self._link, self._coordinator = world, link, coordinator
        self.deadlines = Deadlines(plan.options.worker_timeout)
        self._server, self._x = coordinator.server, coordinator.server.x
        self._vectors = {worker: (link.results[worker], read) for worker, read in link.reads.items()}
        self._snapshots: dict[int, Vector] | None = {} if plan.shows_weights else None
        self.busy: dict[int, Job | Evaluation] = {}
        self.overdue: dict[int, float] = {}  # since when, by worker
        self.failure: Outcome | None = None
        self.start_clock()

    def start_clock(self) -> None:
        self.origin = time.perf_counter() - self._coordinator.train_seconds
        self.last_heard = self._coordinator.train_seconds

    def now(self) -> float:
        return time.perf_counter() - self.origin

    def send(self, job: Job) -> None:
        worker = job.worker
        self.busy[worker] = job
        self._link.reads[worker].raw[:] = self._x.raw
        self._link.send(worker, COMPUTE, job.number, job.turn)

    def fetch(self, job: Job) -> tuple[Vector, Vector]:
        return self._vectors[job.worker]

    def evaluate(self, version: int) -> None:
        """The snapshot is the read of the worker that the last update freed, so it needs no memory of its own."""
        worker = self._coordinator.scheduler.borrow_worker()
        self.busy[worker] = Evaluation(version, self.now())
        self._link.reads[worker].raw[:] = self._server.evaluated_iterate().raw
        self._link.send(worker, EVALUATE, version)

    def snapshot(self, version: int) -> Vector:
        assert self._snapshots is not None
        return self._snapshots.pop(version)

    def collect(self, timeout: float) -> None:
        """Pass on to the coordinator whatever has arrived."""
        longest = self.deadlines.longest
        for worker, kind, samples, loss in self._link.receive(timeout):
            now = self.last_heard = time.perf_counter() - self.origin
            if kind == RESULT:
                job: Job = self.busy.pop(worker)  # type: ignore[assignment]
                job.samples, job.loss = samples, loss
                if now - job.started > longest[worker]:
                    longest[worker] = now - job.started
                self._coordinator.arrive(job, now)
            elif kind in (FIGURES, FAILURE):
                self._take_object(worker, kind, now)
            if self.overdue and self.overdue.pop(worker, None) is not None:
                self.deadlines.answered_late(worker)

    def give_up_on_overdue(self, now: float) -> list[int]:
        """Returns the workers that have newly become overdue."""
        late, killed = [], PROCESS.killed()
        for worker, task in list(self.busy.items()):
            allowed = self.deadlines.for_job if isinstance(task, Job) else self.deadlines.for_evaluation
            if worker not in self.overdue and (now - task.started > allowed(worker) or worker + 1 in killed):
                self.overdue[worker] = now
                late.append(worker)
                if isinstance(task, Job):
                    self._coordinator.lose(task, now)
                else:
                    self._coordinator.evaluated(task.version, None)
        return late

    def silent(self) -> list[int]:
        return sorted(self.overdue)

    def finish_writes(self) -> None:
        pass

    def _take_object(self, worker: int, kind: int, now: float) -> None:
        value, task = self._world.receive(worker + 1), self.busy.pop(worker, None)
        if kind == FAILURE:
            self.failure = self.failure or value
            return
        assert isinstance(task, Evaluation)
        self.deadlines.longest_evaluation = max(self.deadlines.longest_evaluation, now - task.started)
        self._coordinator.give_back(worker, now)
        if worker not in self.overdue:
            if self._snapshots is not None:  # copied, since an earlier evaluation may still be out
                self._snapshots[task.version] = Vector(self._x.layout, self._link.reads[worker].raw.copy())
            self._coordinator.evaluated(task.version, value)


class InconsistentReads(RemoteWorkers):
    """A read is filled block by block, and results that arrive meanwhile are applied between the blocks."""

    def __init__(self, world: World, link: ServerEnd, plan: Plan, coordinator: Coordinator) -> None:
        super().__init__(world, link, plan, coordinator)
        self._copies = {
            worker: [(read.values[block].data, self._x.values[block].data) for block in plan.blocks]
            for worker, read in link.reads.items()
        }

    def send(self, job: Job) -> None:
        worker, server = job.worker, self._server
        self.busy[worker], job.started = job, self.now()
        self._link.reads[worker].state[:] = self._x.state
        versions = job.block_versions = []
        for target, source in self._copies[worker]:
            if versions and self._link.may_have_replies():
                self.collect(0)
            target[:] = source
            versions.append(server.version)
        self._link.send(worker, COMPUTE, job.number, job.turn)


class Hogwild(RemoteWorkers, Rule):
    """Workers read and write the shared iterate themselves; the server's step only grants the write.

    A read counts as the oldest version whose write, by another worker, may still be under way.
    """

    def __init__(self, world: World, link: ServerEnd, plan: Plan, coordinator: Coordinator) -> None:
        super().__init__(world, link, plan, coordinator)
        assert isinstance(link, SharedMemoryServer)
        self._written, self._granted = link.region.writes, dict.fromkeys(link.reads, 0)  # counts, by worker
        self._grants: dict[int, float] = {}  # not yet sent; each rides with its worker's next order
        self._writing: dict[int, int] = {}  # the version of each write that may be incomplete
        coordinator.server.stepper = self
        coordinator.scheduler.visible = self._visible

    def step(self, x: object, gradient: object, update: Update) -> None:
        worker = update.worker
        self._granted[worker] += 1
        self._writing[worker], self._grants[worker] = update.version, update.lr

    def send(self, job: Job) -> None:
        self.busy[job.worker] = job
        self._link.send(job.worker, COMPUTE, job.number, job.turn, self._grants.pop(job.worker, NO_GRANT))

    def evaluate(self, version: int) -> None:
        self.finish_writes()
        super().evaluate(version)

    def collect(self, timeout: float) -> None:
        if self._grants:
            self._send_grants()
        super().collect(timeout)

    def finish_writes(self) -> None:
        """A worker that is paused in mid-write is not waited for long."""
        self._send_grants()
        wait_for(lambda: self._visible(-1) == self._server.version, timeout=1.0)

    def silent(self) -> list[int]:
        """A granted write cannot be taken back, so a worker that is paused within one holds up the run."""
        self._visible(-1)
        return sorted({*self.overdue, *self._writing})

    def _send_grants(self) -> None:
        while self._grants:
            worker, grant = self._grants.popitem()
            self._link.send(worker, WRITE, grant=grant)

    def _visible(self, reader: int) -> int:
        oldest = self._server.version
        for worker, version in tuple(self._writing.items()):
            if self._written[worker][0] == self._granted[worker]:
                del self._writing[worker]
            elif worker != reader and version < oldest:
                oldest = version
        return oldest
