"""Several servers. Rank 0 schedules, and tells the others each thing that it does, which they do in the same order.

A result has arrived only once every server has its part. So no server ever waits for a worker, and a read is of one
version on all of them.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

from psgd.assembly.builders import build_server
from psgd.assembly.spec import Spec
from psgd.core.coordinator import Coordinator
from psgd.core.cut_server import Call, CutServer
from psgd.core.fingerprint import digest
from psgd.core.job import Job
from psgd.core.layout import Vector
from psgd.core.server import Server
from psgd.errors import InputError, RunFailed
from psgd.runtimes.mpi.message_server import MessageServer
from psgd.runtimes.mpi.patience import wait_for, wait_for_transfer
from psgd.runtimes.mpi.process import MPI, PROCESS
from psgd.runtimes.mpi.protocol import FETCH, RESULT, Reply
from psgd.runtimes.mpi.remote_workers import RemoteWorkers
from psgd.runtimes.mpi.slots import Slots
from psgd.runtimes.mpi.world import World
from psgd.runtimes.outcome import REFUSED, Outcome, failure
from psgd.runtimes.runtime import TICK, Execute

_WORDS_TAG, _SQUARE_TAG, _END_TAG, _CALL_TAG = range(4, 8)
_SECONDS_TO_ANSWER = 3600.0  # with its whole state
_SILENCE, _SILENCES_TO_FAIL = 60.0, 5  # seconds, unless the run has a worker timeout


class _Ended(Exception):
    """Rank 0 has given the run up."""


class _LastWord(NamedTuple):
    rank: int


class _Talk:
    """Small objects between the servers."""

    def __init__(self, world: World, servers: int) -> None:
        self._comm, self._rank, self._servers = world.comm, world.rank, servers
        self.others = [rank for rank in range(servers) if rank != world.rank]
        self._sends: deque[MPI.Request] = deque()
        self._finished: set[int] = set()

    def send(self, ranks: Iterable[int], value: Any, tag: int = _WORDS_TAG) -> None:
        while self._sends and self._sends[0].Test():
            self._sends.popleft()
        pickled = MPI.pickle.dumps(value)  # once for all, as `isend` would for each
        self._sends += [self._comm.Isend(pickled, rank, tag) for rank in ranks]

    def heard(self, rank: int = MPI.ANY_SOURCE, tag: int = _WORDS_TAG) -> list[Any]:
        values = []
        while message := self._comm.improbe(rank, tag):
            value = message.recv()
            self._finished.add(value.rank) if isinstance(value, _LastWord) else values.append(value)
        return values

    def total(self, square: float, meanwhile: Callable[[], Any]) -> float:
        """Of all servers' squares, added in one order."""
        self.send(self.others, square, _SQUARE_TAG)

        def of(rank: int) -> float:
            return wait_for_transfer(lambda: self._comm.improbe(rank, _SQUARE_TAG) or meanwhile()).recv()

        return sum(square if rank == self._rank else of(rank) for rank in range(self._servers))

    def has_ended(self) -> bool:
        return self._comm.Iprobe(0, _END_TAG)

    def finish(self, ranks: set[int]) -> None:
        """Each side reads up to the other's last word, since MPI may hand an unread message to a later run."""
        self.send(ranks, _LastWord(self._rank))
        wait_for(lambda: not self.heard() and ranks <= self._finished | PROCESS.killed(), _SILENCE)
        wait_for(lambda: MPI.Request.Testall(list(self._sends)), timeout=1.0)


def share_first_state(world: World, spec: Spec, server: Server | None) -> None:
    """On every rank. Rank 0's weights, tables and optimizer hold for all servers, so one that has others gets them."""
    digests = world.together(lambda: digest(server.save_state()) if server and world.rank else None)
    for rank in range(1, spec.options.servers):
        if world.rank == 0:
            state = build_server(spec.of_part(rank)).save_state()
            world.broadcast(state if digest(state) != digests[rank] else None, to=[rank])
        elif world.rank == rank and server and (state := world.receive(0)):
            server.load_state(state)


class LeadServer(CutServer):
    """On rank 0. It is also the workers' `ServerEnd`, which holds each result back until its other parts are in."""

    def __init__(self, spec: Spec, own: Server, world: World, link: MessageServer) -> None:
        assert spec.cuts
        super().__init__(spec.cuts, [own])
        self._world, self._link, self._talk = world, link, _Talk(world, spec.options.servers)
        self.reads, self.results, self.traffic = link.reads, link.results, link.traffic
        self.send, self.answer, self.take_rows = link.send, link.answer, link.take_rows
        self.may_have_replies, self._clips = link.may_have_replies, spec.options.clips_on_the_server
        self._unsent: list[Call] = []
        self._parts_in: Counter[int] = Counter()  # by slot
        self._waiting: dict[int, Reply] = {}
        self._failure: BaseException | None = None
        self._has_raised = False
        self._silence, self._heard_at = spec.options.worker_timeout or _SILENCE, dict[int, float]()  # by rank

    def silent(self, allowances: int = 1) -> list[int]:
        """The ranks of the servers whose heartbeat has been missing for so long."""
        self._hear()
        return [rank for rank, when in self._heard_at.items() if time.monotonic() - when > allowances * self._silence]

    def give_up_on(self, ranks: list[int]) -> None:
        PROCESS.absent.update(ranks)
        reason = f"no answer from the server at rank {ranks[0]}; add --resume to go on from the last checkpoint"
        self._failure, self._has_raised = self._failure or RunFailed(reason), True
        raise self._failure

    def order(self, call: Call) -> None:
        """The other servers. They start on it while this one does the same."""
        self._talk.send(self._talk.others, [*self._unsent, call])
        self._unsent.clear()

    def tell(self, call: Call) -> None:
        self.order(methodcaller("on_server", call))
        call(self.first)

    def ask_each(self, call_for: Callable[[int], Call]) -> list[Any]:
        return self.gather(lambda part: methodcaller("on_server", call_for(part)), lambda: call_for(0)(self.first))

    def gather(self, call_for: Callable[[int], Call], own: Callable[[], Any]) -> list[Any]:
        """After a failure the servers may be out of step, and nothing more is asked of them."""
        if self._failure:
            raise self._failure
        if silent := self.silent():
            self.give_up_on(silent)
        try:
            self.order(methodcaller("answer_a_call"))
            for rank in self._talk.others:
                self._wait(self._world.post(rank, call_for(rank), _CALL_TAG))
            answers = [self._wait(partial(self._world.poll, rank, _CALL_TAG))[0] for rank in self._talk.others]
        except BaseException as error:
            self._failure, self._has_raised = error, True
            raise
        return [own(), *answers]

    def take(self, job: Job, result: Vector, read: Vector) -> None:
        self._unsent.append(methodcaller("take", job.slot, job.samples))
        self.first.take(job, result, read)

    def update(self) -> None:
        if self._failure:
            self._hear_or_raise()
        self.order(methodcaller("update"))
        square = self.first.finish_mean()
        self.first.apply_mean(self._talk.total(square, self._while_waiting) if self._clips else square)

    def receive(self, timeout: float) -> Iterable[Reply]:
        """A failure is raised once, and only while no reply would be lost by it."""
        replies = self._link.receive(0 if self._failure and not self._has_raised else timeout, self._poll)
        if not replies and not self._has_raised:
            self._hear_or_raise()
        return replies

    def end(self) -> None:
        PROCESS.absent |= set(self._talk.others) & PROCESS.killed()
        self._talk.send(set(self._talk.others) - PROCESS.killed(), None, _END_TAG)
        self._talk.finish(set(self._talk.others) - PROCESS.absent)

    def _poll(self) -> list[Reply]:
        replies = []
        for reply in self._link.poll():
            if reply[1] == RESULT:
                self._waiting[reply[0]] = reply
            else:
                replies.append(reply)
        self._hear()
        for slot in [slot for slot in self._waiting if self._parts_in[slot] == len(self._talk.others)]:
            del self._parts_in[slot]
            replies.append(self._waiting.pop(slot))
        return replies

    def _hear(self) -> None:
        for words in self._talk.heard():
            if isinstance(words, Outcome):
                self._failure = self._failure or (InputError if words.status == REFUSED else RunFailed)(words.reason)
                continue
            rank, slot, sent, received = words
            self._heard_at[rank] = time.monotonic()
            self._parts_in[slot] += 1
            self.traffic.sent += sent
            self.traffic.received += received

    def _hear_or_raise(self) -> Any:
        for rank in PROCESS.killed().intersection(self._talk.others):
            self._failure = self._failure or RunFailed(f"the server at rank {rank} was killed; add --resume to go on")
        self._hear()
        if self._failure:
            self._has_raised = True
            raise self._failure

    def _while_waiting(self) -> Any:
        self._hear_or_raise()
        if silent := self.silent(_SILENCES_TO_FAIL):
            self.give_up_on(silent)

    def _wait(self, ready: Callable[[], Any]) -> Any:
        if not (answer := wait_for_transfer(lambda: ready() or self._hear_or_raise(), _SECONDS_TO_ANSWER)):
            raise RunFailed("another server has not answered for an hour")
        return answer


class LeadWorkers(RemoteWorkers):
    def __init__(
        self, spec: Spec, coordinator: Coordinator, lead: LeadServer, world: World, notice: Callable[[str], None]
    ) -> None:
        super().__init__(spec.of_part(0), coordinator, lead.first, world, lead, notice)
        self._lead, self._told_of = lead, list[int]()

    def begin(self) -> None:
        self._lead.order(methodcaller("begin"))
        super().begin()

    def read(self, job: Job) -> None:
        self._lead.order(methodcaller("start", job.number, job.turn, job.worker, job.read_version, job.slot))
        super().read(job)

    def evaluate(self, version: int, slot: int | None) -> None:
        self._lead.order(methodcaller("evaluate", version, slot, bool(self._keeps_snapshots)))
        super().evaluate(version, slot)

    def snapshot(self, version: int) -> Vector:
        own = super().snapshot(version).raw
        return self._lead.cuts.joined(self._lead.gather(lambda part: methodcaller("snapshot", version), lambda: own))

    def _look_for_silence(self, execute: Execute) -> None:
        """Without one of the servers no worker can finish a job, and so none is to blame."""
        if not (silent := self._lead.silent()):
            if self._told_of:
                self._told_of = []
                for task in self._busy.values():
                    self._coordinator.sheet.last_answers[task.worker] = self.now()
            return super()._look_for_silence(execute)
        if silent != self._told_of:
            self._told_of = silent
            self._notice(f"the server at rank {silent[0]} does not answer; the run waits for it")
        if silent := self._lead.silent(_SILENCES_TO_FAIL):
            self._lead.give_up_on(silent)


class PartServer(Slots):
    """On any other server's rank. Rank 0 calls its public methods."""

    def __init__(self, spec: Spec, server: Any, world: World, link: MessageServer) -> None:
        super().__init__(spec, server, link)
        self._world, self._messages, self._talk = world, link, _Talk(world, spec.options.servers)
        self._part, self._snapshots = server, dict[int, Any]()
        self._has_failed = False
        self._beat, self._next_beat = (spec.options.worker_timeout or _SILENCE) / 10, 0.0
        self._jobs: dict[int, Job] = {}  # each slot's last

    def serve(self) -> None:
        """Until rank 0 ends the run. After a failure it still serves reads, so that the workers can be stopped."""
        try:
            while True:
                for event in self._messages.receive(TICK, self._poll):
                    self._on_reply(*event[:2]) if isinstance(event, tuple) else event(self)
        except _Ended:
            pass
        except MPI.Exception:
            PROCESS.abort(1)  # under ULFM, another server has died
        wait_for(lambda: self._talk.heard(0, _END_TAG))
        self._talk.finish({0})

    def start(self, *fields: int) -> None:
        job = Job(*fields)
        if self._has_tables:
            self._part.hold(job, job.read_version)
            self._part.release(self._jobs.get(job.slot))  # it may have been dropped
        self._jobs[job.slot] = job
        self.read(job)

    def evaluate(self, version: int, slot: int | None, keeps_snapshot: bool = False) -> None:
        if self._has_tables:
            self._part.hold(version, version)
        super().evaluate(version, slot)
        if keeps_snapshot:
            self._snapshots[version] = self._link.reads[slot or 0].raw.copy()

    def snapshot(self, version: int) -> Any:
        """Any earlier one was given up."""
        own, self._snapshots = self._snapshots[version], {v: s for v, s in self._snapshots.items() if v > version}
        return own

    def take(self, slot: int, samples: int) -> None:
        (job := self._jobs[slot]).samples = samples
        self._unless_failed(self._part.take, job, *self.vectors(job))

    def update(self) -> None:
        square = self._unless_failed(self._part.finish_mean) or 0.0
        clips = self._spec.options.clips_on_the_server
        self._unless_failed(self._part.apply_mean, self._talk.total(square, self._raise_if_ended) if clips else square)
        if self._spec.options.logs_optimizer:
            self._part.stepper.log.clear()  # rank 0 writes its own

    def on_server(self, call: Call) -> Any:
        return self._unless_failed(call, self._part)

    def answer_a_call(self) -> None:
        (call,) = wait_for_transfer(lambda: self._world.poll(0, _CALL_TAG) or self._raise_if_ended())
        answer = self._unless_failed(call, self)
        if not self._has_failed:
            sent = self._world.post(0, answer, _CALL_TAG)
            wait_for_transfer(lambda: sent() or self._raise_if_ended())

    def _unless_failed(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return None if self._has_failed else step(*arguments)
        except Exception as error:
            self._has_failed = True
            self._talk.send([0], failure(error, self._world.rank))

    def _poll(self) -> list[Any]:
        calls = [call for words in self._talk.heard(0) for call in words]
        return [*self._messages.poll(), *calls] or self._raise_if_ended() or []

    def _on_reply(self, slot: int, kind: int) -> None:
        if kind == FETCH:
            self._answer(slot)
        elif kind == RESULT:
            if self._has_tables:
                self._link.take_rows(slot)
            self._report(slot)

    def _report(self, slot: int | None) -> None:
        """That its part of a slot's result is in, or only that it is alive."""
        traffic, self._next_beat = self._link.traffic, time.monotonic() + self._beat
        self._talk.send([0], (self._world.rank, slot, traffic.sent, traffic.received))
        traffic.sent = traffic.received = 0

    def _raise_if_ended(self) -> Any:
        if time.monotonic() >= self._next_beat:
            self._report(None)
        if self._talk.has_ended():
            raise _Ended
