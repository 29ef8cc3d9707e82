"""The server's loop, and its workers as it sees them. Each subclass is another way to read the iterate."""

import functools
import time
from collections.abc import Callable, Iterator

from psgd.assembly.spec import Spec
from psgd.core.coordinator import FAILED, Coordinator
from psgd.core.job import Job
from psgd.core.layout import Vector
from psgd.core.server import Server
from psgd.core.writes import GrantedWrites
from psgd.runtimes.mpi.deadlines import Deadlines
from psgd.runtimes.mpi.patience import wait_for
from psgd.runtimes.mpi.process import PROCESS
from psgd.runtimes.mpi.protocol import (
    COMPUTE,
    FAILURE,
    FETCH,
    METRICS,
    NEWS,
    NO_GRANT,
    RESULT,
    SEEK,
    STOP,
    WRITE,
    WRITTEN,
    Reply,
    ServerEnd,
)  # fmt: skip
from psgd.runtimes.mpi.shared_memory import SharedMemoryServer
from psgd.runtimes.mpi.slots import Evaluation, Slots
from psgd.runtimes.mpi.world import GRACE, World
from psgd.runtimes.outcome import Outcome
from psgd.runtimes.runtime import TICK, Execute, Runtime, Tick

_LAST_CHANCE = 4  # further deadlines that a run waits, when only silent workers could move it on


class RemoteWorkers(Slots, Runtime):
    def __init__(
        self,
        spec: Spec,
        coordinator: Coordinator,
        server: Server,
        world: World,
        link: ServerEnd,
        notice: Callable[[str], None],
    ) -> None:
        super().__init__(spec, server, link)
        self._coordinator, self._world, self._notice, self._rank_of = coordinator, world, notice, spec.topology.rank_of
        self._deadlines = Deadlines(spec.options.worker_timeout)
        self._snapshots: dict[int, Vector] = {}
        self._overdue: dict[int, float] = {}  # since when, by slot
        coordinator.sheet.traffic = link.traffic
        self._failure: Outcome | None = None
        self._replies: Iterator[Reply] = iter(())  # an exception may leave some unread
        self._start_clock()

    def run(self, execute: Execute, tick: Tick) -> Outcome | None:
        coordinator, next_tick = self._coordinator, 0.0
        self.begin()
        for worker, bookmark in enumerate(coordinator.streams.resumed if coordinator.streams else ()):
            self._link.send(worker, SEEK)
            self._world.broadcast(bookmark, to=[self._rank_of(worker)])
        self._start_clock()
        execute(coordinator.begin())
        # The first evaluation comes before the clock starts, so that all workers start level.
        while coordinator.evaluating and not coordinator.done and not self._failure:
            self._collect(execute, TICK)
            execute(tick(coordinator.train_seconds))
            self._look_for_silence(execute)
        self._start_clock()
        coordinator.sheet.start(coordinator.train_seconds)
        while not self._failure:
            now = time.perf_counter() - self._origin
            if now >= next_tick:
                next_tick = now + TICK
                execute(tick(now))
                self._look_for_silence(execute)
            patience = self._hand_out(execute, now)
            if coordinator.status and coordinator.done:
                return None
            self._collect(execute, patience)
        execute(coordinator.halt(FAILED, self._failure.reason, self.now()))
        return self._failure

    def dismiss(self, in_haste: bool) -> set[int]:
        """Stop the workers, and discard what they still send. Returns the ranks that do not answer in time."""
        for worker in range(self._workers):
            self._link.send(worker, STOP)
        # After a good run a slow worker may finish its dropped job, so that the script can go on with all ranks.
        patience = {
            slot: GRACE if in_haste or slot in self._overdue else self._deadlines.for_job(task.worker)
            for slot, task in self._busy.items()
        }
        began = time.monotonic()
        while patience and time.monotonic() - began < max(patience.values()):
            for slot, kind, *_ in [*self._replies] or self._link.receive(TICK):
                if kind in (METRICS, FAILURE, NEWS):
                    self._world.receive(self._rank_of(slot % self._workers))
                if kind == FETCH:
                    self._answer(slot)
                elif kind not in (WRITTEN, NEWS):
                    patience.pop(slot, None)
        return {self._rank_of(slot % self._workers) for slot in patience}

    def now(self) -> float:
        return time.perf_counter() - self._origin

    def compute(self, job: Job) -> None:
        raise AssertionError("a real job is computed before it arrives")

    def snapshot(self, version: int) -> Vector:
        return self._snapshots.pop(version)

    def _start_clock(self) -> None:
        self._origin = time.perf_counter() - self._coordinator.train_seconds
        self._last_heard = self._listened = self._coordinator.train_seconds

    def _hand_out(self, execute: Execute, now: float) -> float:
        """Returns how long the server may then wait for replies."""
        execute(self._coordinator.hand_out(now))
        return min(TICK, max(0.0, self._coordinator.next_due - now)) if self._coordinator.keeps_times else TICK

    def _collect(self, execute: Execute, timeout: float) -> None:
        longest, self._listened = self._deadlines.longest, time.perf_counter() - self._origin
        self._replies = iter(self._link.receive(timeout))
        for slot, kind, samples, loss, seconds, early in self._replies:
            now = self._last_heard = time.perf_counter() - self._origin
            if kind == RESULT:
                job: Job = self._busy.pop(slot)  # type: ignore[assignment]
                job.samples, job.loss, job.seconds, job.early = samples, loss, seconds, early
                if self._has_tables:
                    self._link.take_rows(slot)
                if now - job.started > longest[job.worker]:
                    longest[job.worker] = now - job.started
                execute(self._coordinator.arrived(job, now))
            elif kind in (METRICS, FAILURE):
                self._take_object(execute, slot, kind, now, seconds)
            elif kind == FETCH:
                self._answer(slot)
                continue
            elif kind == NEWS:
                worker = slot % self._workers
                self._coordinator.heard(worker, self._world.receive(self._rank_of(worker)))
                continue
            if self._overdue and self._overdue.pop(slot, None) is not None:
                self._deadlines.answered_late(slot % self._workers)

    def _take_object(self, execute: Execute, slot: int, kind: int, now: float, seconds: float) -> None:
        value, task = self._world.receive(self._rank_of(slot % self._workers)), self._busy.pop(slot, None)
        if kind == FAILURE:
            self._failure = self._failure or value
            return
        assert isinstance(task, Evaluation)
        self._deadlines.longest_evaluation = max(self._deadlines.longest_evaluation, now - task.started)
        self._coordinator.returned(slot, now, seconds)
        if slot not in self._overdue:
            if self._keeps_snapshots:  # copied, since an earlier evaluation may still be out
                self._snapshots[task.version] = Vector(self._x.layout, self._link.reads[slot].raw.copy())
            execute(self._coordinator.evaluated(task.version, value))

    def _look_for_silence(self, execute: Execute) -> None:
        """As of when the server last listened: since then a checkpoint or a callback may have kept it from answers."""
        now, listened, killed, coordinator = self.now(), self._listened, PROCESS.killed(), self._coordinator
        are_late: dict[int, bool] = {}  # by worker; a second task is as late as the one that it waits behind
        for slot, task in list(self._busy.items()):
            worker, rank = task.worker, self._rank_of(task.worker)
            if worker not in are_late:
                allowed = self._deadlines.for_job if isinstance(task, Job) else self._deadlines.for_evaluation
                since = max(task.started, min(now, coordinator.sheet.last_answers[worker]))
                are_late[worker] = slot in self._overdue or listened - since > allowed(worker) or rank in killed
                if are_late[worker] and slot not in self._overdue:
                    self._notice(f"rank {rank} does not answer; the run goes on without it until it does")
            if are_late[worker] and slot not in self._overdue:
                self._overdue[slot] = now
                execute(
                    coordinator.lost(task, now) if isinstance(task, Job) else coordinator.evaluated(task.version, None)
                )
        if self._busy.keys() <= self._overdue.keys() and (silent := self._silent()):
            since = max([self._last_heard, *self._overdue.values()])
            if listened - since > _LAST_CHANCE * max(map(self._deadlines.for_job, silent)):
                ranks = ", ".join(f"rank {self._rank_of(worker)}" for worker in silent)
                self._failure = Outcome(FAILED, f"no answer from {ranks}, and no other worker can take over")

    def _silent(self) -> list[int]:
        return sorted({slot % self._workers for slot in self._overdue})


class InconsistentReads(RemoteWorkers):
    """A read is filled block by block, and results that arrive meanwhile are applied between the blocks."""

    _filling: Iterator[bool] = iter(())

    @functools.cached_property
    def _copies(self) -> dict[int, list[tuple[memoryview, memoryview]]]:
        return {
            worker: [(read.values[block].data, self._x.values[block].data) for block in self._spec.blocks]
            for worker, read in self._link.reads.items()
        }

    def read(self, job: Job) -> None:
        self._filling = self._fill(job)

    def _hand_out(self, execute: Execute, now: float) -> float:
        if next(self._filling, False):
            return 0
        execute(actions := self._coordinator.hand_out(self.now(), most=1))
        next(self._filling, False)
        return 0 if actions else TICK

    def _fill(self, job: Job) -> Iterator[bool]:
        """It pauses between two blocks if replies are waiting."""
        worker, rest = job.worker, self._x.layout.rest_of_read
        self._link.reads[worker].raw[rest] = self._x.raw[rest]
        versions: list[int] = []
        for target, source in self._copies[worker]:
            if versions and self._link.may_have_replies():
                yield True
            target[:] = source
            versions.append(self._server.version)
        self._busy[worker], job.block_versions = job, versions
        self._link.send(worker, COMPUTE, job.number, job.turn, coming=job.coming)


class SharedReads(RemoteWorkers):
    """Hogwild: workers read and write the iterate themselves. Each grant of a write rides with the next order.

    A read counts as the oldest version whose write, by another worker, may still be under way.
    """

    @functools.cached_property
    def _grants(self) -> GrantedWrites:
        assert isinstance(self._server.stepper, GrantedWrites)
        return self._server.stepper

    def read(self, job: Job) -> None:
        self._busy[job.worker] = job
        grant = self._grants.unsent.pop(job.worker, NO_GRANT)
        self._link.send(job.worker, COMPUTE, job.number, job.turn, grant, coming=job.coming)

    def evaluate(self, version: int, slot: int | None) -> None:
        self.finish_writes()
        super().evaluate(version, slot)

    def finish_writes(self) -> None:
        """A worker that is paused in mid-write is not waited for long."""
        self._send_grants()
        wait_for(lambda: self._visible(-1) == self._server.version, timeout=1.0)

    def _hand_out(self, execute: Execute, now: float) -> float:
        execute(self._coordinator.hand_out(now, visible=self._visible))
        self._send_grants()
        return TICK

    def _silent(self) -> list[int]:
        """A granted write cannot be taken back, so a worker that is paused within one holds up the run."""
        self._visible(-1)
        return sorted({*self._overdue, *self._grants.incomplete})

    def _send_grants(self) -> None:
        while self._grants.unsent:
            worker, grant = self._grants.unsent.popitem()
            self._link.send(worker, WRITE, grant=grant)

    def _visible(self, reader: int) -> int:
        assert isinstance(self._link, SharedMemoryServer)
        oldest, grants, written = self._server.version, self._grants, self._link.region.writes
        for worker, version in tuple(grants.incomplete.items()):
            if written[worker][0] == grants.counts[worker]:
                del grants.incomplete[worker]
            elif worker != reader and version < oldest:
                oldest = version
        return oldest


def remote_workers_for(spec: Spec) -> type[RemoteWorkers]:
    return {"copy": RemoteWorkers, "blocks": InconsistentReads, "shared": SharedReads}[spec.options.row.read]
