"""Several servers. Rank 0 schedules, and tells the others each thing that it does, which they do in the same order.

A result has arrived only once every server has its part. So no server ever waits for a worker, and a read is of one
version on all of them.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from operator import methodcaller
from typing import Any

from psgd.assembly.builders import build_server
from psgd.assembly.spec import Spec
from psgd.core.coordinator import Coordinator
from psgd.core.cut_server import Call, CutServer
from psgd.core.fingerprint import digest
from psgd.core.job import Job
from psgd.core.layout import Vector
from psgd.core.server import Server
from psgd.core.time_sheet import Traffic
from psgd.errors import InputError, RunFailed
from psgd.runtimes.mpi.message_server import MessageServer
from psgd.runtimes.mpi.patience import wait_for_transfer
from psgd.runtimes.mpi.process import PROCESS
from psgd.runtimes.mpi.protocol import RESULT, Reply
from psgd.runtimes.mpi.remote_workers import RemoteWorkers
from psgd.runtimes.mpi.server_talk import CALL_TAG, END_TAG, Report, Talk
from psgd.runtimes.mpi.world import World
from psgd.runtimes.outcome import REFUSED
from psgd.runtimes.runtime import Execute

_SILENCES_TO_FAIL = 5
_SECONDS_A_BYTE = 1e-6  # of a server's part, for which it may also be silent while it saves or loads that


def share_first_state(world: World, spec: Spec, server: Server | None) -> None:
    """On every rank. Rank 0's weights, tables and optimizer hold for all servers, so one that has others gets them."""
    digests = world.together(lambda: digest(server.save_state()) if server and world.rank else None)
    for rank in range(1, spec.options.servers):
        if world.rank == 0:
            state = build_server(spec.of_part(rank)).save_state()
            world.broadcast(state if digest(state) != digests[rank] else None, to=[rank])
        elif world.rank == rank and server and (state := world.receive(0)):
            server.load_state(state)


class OtherServers:
    """What rank 0 has heard from them."""

    def __init__(self, talk: Talk, traffic: Traffic) -> None:
        self._talk, self._traffic = talk, traffic
        self._heard_at = dict.fromkeys(talk.others, time.monotonic())
        self.parts_in: Counter[int] = Counter()  # of each slot's result
        self.failure: BaseException | None = None

    def hear(self) -> None:
        for words in self._talk.heard():
            if isinstance(words, Report):
                self._heard_at[words.rank] = time.monotonic()
                self.parts_in.update(words.slots)
                self._traffic.sent += words.sent
                self._traffic.received += words.received
            else:
                self.failure = self.failure or (InputError if words.status == REFUSED else RunFailed)(words.reason)

    def silent(self) -> list[int]:
        """As of the last `hear` or `check`."""
        return self._unheard_for(self._talk.silence)

    def check(self, further_seconds: float = 0.0) -> Any:
        """Raise if one has failed, is dead, or has been silent for too long."""
        self.hear()
        if not self.failure and (killed := PROCESS.killed().intersection(self._talk.others)):
            self.failure = RunFailed(f"the server at rank {min(killed)} was killed; add --resume to go on")
        if not self.failure and (lost := self._unheard_for(_SILENCES_TO_FAIL * self._talk.silence + further_seconds)):
            PROCESS.absent.update(lost)
            self.failure = RunFailed(
                f"no answer from the server at rank {lost[0]}; add --resume to go on from the last checkpoint"
            )
        if self.failure:
            raise self.failure

    def _unheard_for(self, seconds: float) -> list[int]:
        since = time.monotonic() - seconds
        return [rank for rank, when in self._heard_at.items() if when < since]


class LeadServer(CutServer):
    """On rank 0. It is also the workers' `ServerEnd`, which holds each result back until its other parts are in."""

    def __init__(self, spec: Spec, own: Server, world: World, link: MessageServer) -> None:
        assert spec.cuts
        super().__init__(spec.cuts, [own])
        self._world, self._link, self._talk = world, link, Talk(world, spec.options)
        self.others = OtherServers(self._talk, link.traffic)
        self.reads, self.results, self.traffic = link.reads, link.results, link.traffic
        self.send, self.answer, self.take_rows = link.send, link.answer, link.take_rows
        self.may_have_replies, self._clips = link.may_have_replies, spec.options.clips_on_the_server
        self._seconds_to_answer = _SECONDS_A_BYTE * sum(part.nbytes for part in (own.x.raw, *own.table_weights()))
        self._unsent: list[Call] = []
        self._waiting: dict[int, Reply] = {}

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
        self.others.check(self._seconds_to_answer)
        try:
            self.order(methodcaller("answer_a_call"))
            for rank in self._talk.others:
                self._wait(self._world.post(rank, call_for(rank), CALL_TAG))
            answers = [self._wait(partial(self._world.poll, rank, CALL_TAG))[0] for rank in self._talk.others]
        except BaseException as error:
            self.others.failure = error
            raise
        return [own(), *answers]

    def take(self, job: Job, result: Vector, read: Vector) -> None:
        self._unsent.append(methodcaller("take", job.slot, job.samples))
        self.first.take(job, result, read)

    def update(self) -> None:
        if self.others.failure:
            raise self.others.failure
        self.order(methodcaller("update"))
        square = self.first.finish_mean()
        self.first.apply_mean(self._talk.total(square, self.others.check) if self._clips else square)

    def receive(self, timeout: float) -> Iterable[Reply]:
        return self._link.receive(timeout, self._poll)

    def end(self) -> None:
        PROCESS.absent |= set(self._talk.others) & PROCESS.killed()
        self._talk.send(set(self._talk.others) - PROCESS.killed(), None, END_TAG)
        self._talk.finish(set(self._talk.others) - PROCESS.absent)

    def _poll(self) -> list[Reply]:
        replies = []
        for reply in self._link.poll():
            if reply[1] == RESULT:
                self._waiting[reply[0]] = reply
            else:
                replies.append(reply)
        self.others.hear()
        for slot in [slot for slot in self._waiting if self.others.parts_in[slot] == len(self._talk.others)]:
            del self.others.parts_in[slot]
            replies.append(self._waiting.pop(slot))
        return replies

    def _wait(self, ready: Callable[[], Any]) -> Any:
        return wait_for_transfer(lambda: ready() or self.others.check(self._seconds_to_answer))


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
        self._lead.others.check()
        if not (silent := self._lead.others.silent()):
            if self._told_of:
                self._told_of = []
                for task in self._busy.values():
                    self._coordinator.sheet.last_answers[task.worker] = self.now()
            return super()._look_for_silence(execute)
        if silent != self._told_of:
            self._told_of = silent
            self._notice(f"the server at rank {silent[0]} does not answer; the run waits for it")
