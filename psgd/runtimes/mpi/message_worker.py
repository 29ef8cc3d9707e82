"""A worker's end of the transport for workers on any host."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from psgd.assembly.spec import Spec
from psgd.core.layout import TableRows, Vector, Wanted
from psgd.runtimes.mpi import parcels
from psgd.runtimes.mpi.channel import Cargo, Channel
from psgd.runtimes.mpi.patience import Patience, wait_for_transfer
from psgd.runtimes.mpi.process import MPI
from psgd.runtimes.mpi.protocol import COMPUTE, EVALUATE, FETCH, HOLD, NEWS, ORDER, REPLY, RESULT


class _Line:
    """To one server, for its part of the read and of the result. Without mailboxes they travel from where they lie."""

    def __init__(self, comm: MPI.Comm, whole: Spec, part: int, read: Vector, result: Vector, mailboxes: bool) -> None:
        spec, cuts = whole.of_part(part), whole.cuts
        span, self.layout = cuts.spans[part] if cuts else slice(None), spec.layout
        rest = read.raw[whole.layout.rest_of_read]
        if part:  # only settings, which the first part brings too
            rest = np.zeros(spec.layout.rest_of_read.stop - spec.layout.rest_of_read.start, np.uint8)
        self._read = read.values[span], rest
        self._result = (
            result.values[span],
            cuts.rest_of_result(result, part) if cuts else result.raw[self.layout.rest_of_result],
        )
        self._mailboxes, self._codec, self._change_codec = mailboxes, spec.codec, spec.change_codec
        self._inbox, self._outbox = (
            [*map(np.zeros_like, own)] if mailboxes else own for own in (self._read, self._result)
        )
        self._held = self._read[0].copy() if self._change_codec else self._read[0]
        exact, rest = self._inbox[0].view(np.uint8), self._inbox[1]
        rooms: dict[int, Cargo] = {EVALUATE: (exact, rest), HOLD: (exact, rest[:0])}
        self._coded_read, _ = rooms[COMPUTE] = self._codec.room_for(self._inbox[0]), rest
        self._cargo = self._codec.room_for(self._outbox[0]), self._outbox[1]
        self.channel = Channel(comm, part, REPLY, ORDER, lambda order: rooms.get(order[0], ()))
        self._request: MPI.Request | None = None  # that the next order waits for
        self.header: tuple[Any, ...] | None = None  # of the next order, once it is whole
        self.changed = 0.0  # when anything last came

    def awaited(self) -> MPI.Request:
        if self._request is None:
            self._request = self.channel.listen()
        return self._request

    def advance(self) -> None:
        """Once that request is complete."""
        step, self.changed = self.channel.advance(), time.perf_counter()
        self._request, self.header = (None, step) if isinstance(step, tuple) else (step, None)
        if self.header and self.header[0] == HOLD:
            self._held[:], self.header = self._inbox[0], None

    def close(self) -> None:
        """No further order comes."""
        if self._request and not self.channel.is_receiving:
            self._request.Cancel()
            self._request.Test()

    def unpack(self) -> None:
        """The read of an order to compute or to evaluate."""
        assert self.header
        (kind, *_, length), self.header, values = self.header, None, self._read[0]
        if self._mailboxes:
            self._read[1][:] = self._inbox[1]
            if kind == EVALUATE or self._codec.is_exact:
                values[:] = self._inbox[0]
        if kind == COMPUTE and self._change_codec:
            if length:
                self._change_codec.add_change(self._coded_read, self._held)
            values[:] = self._held
        elif kind == COMPUTE:
            self._codec.decode(self._coded_read, values)

    def send_result(self, words: tuple[Any, ...], job: int, rows: list[TableRows]) -> None:
        if self._mailboxes:
            self._outbox[1][:] = self._result[1]
            if self._codec.is_exact:
                self._outbox[0][:] = self._result[0]
        self._codec.encode(self._result[0], self._cargo[0], job)
        self.channel.send(words, (*self._cargo, parcels.pack(rows)) if self.layout.tables else self._cargo)


class MessageWorker:
    """It has one order at a time. Make it once it has the first weights."""

    name, is_across_link, _has_mailboxes = "messages", True, False

    def __init__(self, comm: MPI.Comm, spec: Spec, transfer_seconds: float) -> None:
        self.read, self.result, self._cuts = Vector(spec.layout), Vector(spec.layout), spec.cuts
        if spec.change_codec:
            spec.pack(self.read)
        parts = range(spec.options.servers)
        self._lines = lines = [_Line(comm, spec, part, self.read, self.result, self._has_mailboxes) for part in parts]
        channels = [line.channel for line in lines]
        self._has_sent_all = lambda: all(channel.has_sent_all() for channel in channels)
        self._patience = Patience(
            is_in_flight=lambda: any(channel.is_receiving or not channel.has_sent_all() for channel in channels),
            transfer_seconds=transfer_seconds,
        )

    def receive(self) -> tuple[Any, ...]:
        self._patience.reset()
        self._order = self._patience.wait(self._next_order)[:-2]
        self._early = time.perf_counter() - max(line.changed for line in self._lines)
        if not self._has_mailboxes:  # the last result is about to be written over
            self._patience.wait(self._has_sent_all)
        if self._order[0] in (COMPUTE, EVALUATE):
            for line in self._lines:
                line.unpack()
        else:
            self._lines[0].header = None
        return self._order

    def fetch(self, wanted: Wanted) -> list[np.ndarray]:
        return self._cuts.fetched(wanted, self._ask) if self._cuts else self._ask([wanted])[0]

    def carrying_on[Value](self, task: Callable[..., Value]) -> Callable[..., Value]:
        return task

    def reply(self, kind: int, samples: int, loss: float, seconds: float) -> None:
        words, rows = (self._order[4], kind, samples, loss, seconds, self._early), self.result.rows
        if kind == RESULT and self._has_mailboxes:
            self._patience.wait(lambda: [self._next_order(), self._has_sent_all()][1])
        for part, line in enumerate(self._lines[: 1 if kind == NEWS else None]):
            if kind == RESULT:
                line.send_result(words, self._order[1], self._cuts.rows_of(rows, part) if self._cuts else rows)
            else:
                line.channel.send(words)

    def close(self) -> None:
        with suppress(MPI.Exception):  # a server is dead
            for line in self._lines:
                line.close()

    def _next_order(self) -> Any:
        """Its header, once all of it has come. An order that has no read comes from rank 0 alone."""
        waiting = [line for line in self._lines if not line.header]
        for place in MPI.Request.Testsome([line.awaited() for line in waiting]) or ():
            waiting[place].advance()
            self._patience.reset()
        header, is_whole = self._lines[0].header, all(line.header for line in waiting)
        return header if header and (is_whole or header[0] not in (COMPUTE, EVALUATE)) else None

    def _ask(self, requests: list[Wanted]) -> list[list[np.ndarray]]:
        rooms, awaited = [], []
        for line, wanted in zip(self._lines, requests, strict=True):
            rooms.append(room := np.empty(parcels.size_of_answer(wanted, line.layout), np.uint8))
            awaited += line.channel.await_rows(room)
            line.channel.send_parcel(
                (self._order[4], FETCH, 0, 0.0, 0.0, 0.0), parcels.pack(parcels.request_for(wanted))
            )
        wait_for_transfer(lambda: self._has_sent_all() & MPI.Request.Testall(awaited))
        return [[part.values for part in parcels.unpack(room, self.read.layout)] for room in rooms]


class PipelinedWorker(MessageWorker):
    """The next read arrives in an inbox, and the last result leaves from an outbox, while the worker computes.

    MPI moves a large message only while it is called, so a thread calls it meanwhile. The two take turns by a lock.
    """

    _has_mailboxes = True

    def __init__(self, comm: MPI.Comm, spec: Spec, transfer_seconds: float) -> None:
        super().__init__(comm, spec, transfer_seconds)
        self._turn, self._is_computing, self._is_closed = threading.Lock(), threading.Event(), False
        self._turn.acquire()
        self._thread = threading.Thread(target=self._carry_on, daemon=True)
        if MPI.Query_thread() >= MPI.THREAD_SERIALIZED:
            self._thread.start()

    def carrying_on[Value](self, task: Callable[..., Value]) -> Callable[..., Value]:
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
        super().close()

    def _carry_on(self) -> None:
        with suppress(MPI.Exception):  # the server is dead, as the worker will find
            while self._is_computing.wait():
                with self._turn:
                    if self._is_closed:
                        return
                    if self._next_order():  # otherwise that has called MPI already
                        self._has_sent_all()
                    nap = self._patience.next_nap()
                time.sleep(nap)
