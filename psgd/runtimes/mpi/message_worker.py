"""A worker's end of the transport for workers on any host."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from psgd.assembly.spec import Spec
from psgd.core.layout import Vector, Wanted
from psgd.runtimes.mpi import parcels
from psgd.runtimes.mpi.channel import Cargo, Channel
from psgd.runtimes.mpi.patience import Patience, wait_for_transfer
from psgd.runtimes.mpi.process import MPI
from psgd.runtimes.mpi.protocol import COMPUTE, EVALUATE, FETCH, HOLD, ORDER, REPLY, RESULT, Value


class MessageWorker:
    """It has one order at a time, so its vectors travel from where they lie. Make it once it has the first weights."""

    name, is_across_link = "messages", True

    def __init__(self, comm: MPI.Comm, spec: Spec) -> None:
        self.read, self.result = Vector(spec.layout), Vector(spec.layout)
        self._inbox, self._outbox = self._mailboxes()
        self._codec, self._change_codec = spec.codec, spec.change_codec
        if self._change_codec:
            spec.objective.state.pack(self.read)
            self._held = self.read.values.copy()
        rest, whole = self._inbox.raw[spec.layout.rest_of_read], self._inbox.values.view(np.uint8)
        rooms: dict[int, Cargo] = {EVALUATE: (whole, rest), HOLD: (whole, rest[:0])}
        self._coded_read, _ = rooms[COMPUTE] = self._codec.room_for(self._inbox.values), rest
        self._result_cargo = self._codec.room_for(self._outbox.values), self._outbox.raw[spec.layout.rest_of_result]
        self._channel = channel = Channel(comm, 0, REPLY, ORDER, lambda order: rooms.get(order[0], ()))
        self._patience = Patience(is_in_flight=lambda: channel.is_receiving or not channel.has_sent_all())
        self._next: Any = None  # the request that the next order waits for, and then its header
        self._whole_since = self._early = 0.0

    def receive(self) -> tuple[Any, ...]:
        self._patience.reset()
        self._patience.wait(self._has_order)
        (*self._order, _, length), self._next = self._next, None
        self._early = time.perf_counter() - self._whole_since
        self._unpack(self._order[0], length)
        return tuple(self._order)

    def fetch(self, wanted: Wanted) -> list[np.ndarray]:
        layout = self.read.layout
        room = np.empty(parcels.size_with_both(wanted, layout) - sum(ids.nbytes for _, ids in wanted), np.uint8)
        requests = self._channel.await_rows(room)
        self._channel.send_parcel((self._order[4], FETCH, 0, 0.0, 0.0, 0.0), parcels.pack(parcels.request_for(wanted)))
        wait_for_transfer(lambda: self._channel.has_sent_all() & MPI.Request.Testall(requests))
        return [part.values for part in parcels.unpack(room, layout)]

    def carrying_on(self, task: Callable[..., Value]) -> Callable[..., Value]:
        return task

    def reply(self, kind: int, samples: int, loss: float, seconds: float) -> None:
        if kind == RESULT:
            self._pack_result()
        words = self._order[4], kind, samples, loss, seconds, self._early
        rows = [parcels.pack(self.result.rows)] if kind == RESULT and self.result.layout.tables else []
        self._channel.send(words, (*self._result_cargo, *rows) if kind == RESULT else ())

    def close(self) -> None:
        pass

    def _mailboxes(self) -> tuple[Vector, Vector]:
        return self.read, self.result

    def _has_order(self) -> bool:
        if self._next is None:
            self._next = self._channel.listen()
        if not isinstance(self._next, tuple) and self._next.Test():
            self._next, self._whole_since = self._channel.advance(), time.perf_counter()
            self._patience.reset()
        return isinstance(self._next, tuple)

    def _unpack(self, kind: int, length: int) -> None:
        self._before_computing(kind)
        if kind == HOLD:
            self._held[:] = self._inbox.values
        elif kind == COMPUTE and self._change_codec:
            if length:
                self._change_codec.add_change(self._coded_read, self._held)
            self.read.values[:] = self._held
        elif kind == COMPUTE:
            self._codec.decode(self._coded_read, self.read.values)

    def _before_computing(self, kind: int) -> None:
        self._patience.wait(self._channel.has_sent_all)  # the last result is about to be written over

    def _pack_result(self) -> None:
        self._codec.encode(self.result.values, self._result_cargo[0], self._order[1])


class PipelinedWorker(MessageWorker):
    """The next read arrives in an inbox, and the last result leaves from an outbox, while the worker computes.

    MPI moves a large message only while it is called, so a thread calls it meanwhile. The two take turns by a lock.
    """

    def __init__(self, comm: MPI.Comm, spec: Spec) -> None:
        super().__init__(comm, spec)
        self._turn, self._is_computing, self._is_closed = threading.Lock(), threading.Event(), False
        self._turn.acquire()
        self._thread = threading.Thread(target=self._carry_on, daemon=True)
        if MPI.Query_thread() >= MPI.THREAD_SERIALIZED:
            self._thread.start()

    def carrying_on(self, task: Callable[..., Value]) -> Callable[..., Value]:
        def with_transfers(*arguments: Any) -> Value:
            self._is_computing.set()
            self._turn.release()
            try:
                return task(*arguments)
            finally:
                self._turn.acquire()
                self._is_computing.clear()

        return with_transfers

    def fetch(self, wanted: Wanted) -> list[np.ndarray]:
        with self._turn:
            return super().fetch(wanted)

    def close(self) -> None:
        self._is_closed = True
        self._is_computing.set()
        self._turn.release()
        if self._thread.is_alive():
            self._thread.join()

    def _mailboxes(self) -> tuple[Vector, Vector]:
        return Vector(self.read.layout), Vector(self.read.layout)

    def _carry_on(self) -> None:
        with suppress(MPI.Exception):  # the server is dead, as the worker will find
            while self._is_computing.wait():
                with self._turn:
                    if self._is_closed:
                        return
                    self._has_order()
                    self._channel.has_sent_all()
                    nap = self._patience.next_nap()
                time.sleep(nap)

    def _before_computing(self, kind: int) -> None:
        layout = self.read.layout
        if kind in (COMPUTE, EVALUATE):
            self.read.raw[layout.rest_of_read] = self._inbox.raw[layout.rest_of_read]
            if kind == EVALUATE or self._codec.is_exact:
                self.read.values[:] = self._inbox.values

    def _pack_result(self) -> None:
        rest = self.result.layout.rest_of_result
        self._patience.wait(lambda: [self._has_order(), self._channel.has_sent_all()][1])
        self._outbox.raw[rest] = self.result.raw[rest]
        if self._codec.is_exact:
            self._outbox.values[:] = self.result.values
        super()._pack_result()
