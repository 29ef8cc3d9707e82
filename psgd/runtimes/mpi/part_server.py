"""A server other than rank 0, which does what rank 0 tells it, in that order."""

import time
from collections.abc import Callable
from typing import Any

from psgd.assembly.spec import Spec
from psgd.core.cut_server import Call
from psgd.core.job import Job
from psgd.runtimes.mpi.message_server import MessageServer
from psgd.runtimes.mpi.patience import wait_for, wait_for_transfer
from psgd.runtimes.mpi.process import MPI, PROCESS
from psgd.runtimes.mpi.protocol import FETCH, RESULT
from psgd.runtimes.mpi.server_talk import CALL_TAG, END_TAG, Report, Talk
from psgd.runtimes.mpi.slots import Slots
from psgd.runtimes.mpi.world import World
from psgd.runtimes.outcome import failure
from psgd.runtimes.runtime import TICK


class _Ended(Exception):
    """Rank 0 has given the run up."""


class PartServer(Slots):
    """Rank 0 calls its public methods."""

    def __init__(self, spec: Spec, server: Any, world: World, link: MessageServer) -> None:
        super().__init__(spec, server, link)
        self._world, self._messages, self._talk = world, link, Talk(world, spec.options)
        self._part, self._snapshots = server, dict[int, Any]()
        self._has_failed = False
        self._beat, self._next_beat = self._talk.silence / 10, 0.0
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
        wait_for(lambda: self._talk.heard(0, END_TAG))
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
        (call,) = wait_for_transfer(lambda: self._world.poll(0, CALL_TAG) or self._raise_if_ended())
        answer = self._unless_failed(call, self)
        if not self._has_failed:
            sent = self._world.post(0, answer, CALL_TAG)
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

    def _report(self, *slots: int) -> None:
        traffic, self._next_beat = self._link.traffic, time.monotonic() + self._beat
        self._talk.send([0], Report(self._world.rank, slots, traffic.sent, traffic.received))
        traffic.sent = traffic.received = 0

    def _raise_if_ended(self) -> Any:
        if time.monotonic() >= self._next_beat:
            self._report()
        if self._talk.has_ended():
            raise _Ended
