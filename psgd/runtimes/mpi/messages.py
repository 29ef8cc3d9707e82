"""The transport for workers on any host: a header, then the raw vector, in non-blocking MPI messages.

The server never waits for one transfer, so a slow link delays only its own worker.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from psgd.core.codecs import bfloat16
from psgd.core.layout import Layout, Vector
from psgd.runtimes.mpi.patience import Patience
from psgd.runtimes.mpi.process import MPI
from psgd.runtimes.mpi.protocol import COMPUTE, EVALUATE, NO_GRANT, ORDER, REPLY, RESULT, STOP, Reply

CHUNK_BYTES = 1 << 30  # some libraries count in 32 bits
_HEADER_TAG, _VECTOR_TAG = 1, 2


class _Cargo:
    """One vector as the messages that carry it, exactly or with its values narrowed to bfloat16."""

    def __init__(self, vector: Vector, narrow: bool) -> None:
        self._values = vector.values
        self._narrowed = np.empty(len(vector.values), bfloat16()) if narrow else None
        parts = [vector.raw]
        if self._narrowed is not None:
            parts = [self._narrowed.view(np.uint8), vector.raw[vector.values.nbytes :]]
        self.chunks = [
            [part[start : start + CHUNK_BYTES].data, MPI.BYTE]
            for part in parts
            for start in range(0, len(part), CHUNK_BYTES)
        ]

    def load(self) -> None:
        if self._narrowed is not None:
            np.copyto(self._narrowed, self._values, "unsafe")

    def unload(self) -> None:
        if self._narrowed is not None:
            np.copyto(self._values, self._narrowed, "unsafe")


class _Channel:
    """One end of the link to one peer. It receives a header, and then the cargo that the header's kind has."""

    def __init__(self, comm: MPI.Comm, peer: int, outgoing: dict[int, _Cargo], incoming: dict[int, _Cargo]) -> None:
        self._comm, self._peer, self._outgoing, self._incoming = comm, peer, outgoing, incoming
        self._header = bytearray(ORDER.size)
        self._awaited: deque[MPI.Request] = deque()
        self._cargo: _Cargo | None = None
        self.sends: list[MPI.Request] = []  # each keeps its buffer alive

    def send(self, kind: int, header: bytes) -> None:
        self.sends.append(self._comm.Isend(header, self._peer, _HEADER_TAG))
        if cargo := self._outgoing.get(kind):
            cargo.load()
            self.sends += [self._comm.Isend(chunk, self._peer, _VECTOR_TAG) for chunk in cargo.chunks]

    def listen(self) -> MPI.Request:
        return self._comm.Irecv(self._header, self._peer, _HEADER_TAG)

    def advance(self, kind_at: int) -> MPI.Request | tuple[Any, ...]:
        """Once the last request has completed: the next one, or the header of a message that is whole."""
        header = ORDER.unpack(self._header)
        if self._cargo is None and (cargo := self._incoming.get(header[kind_at])):
            self._cargo = cargo
            self._awaited.extend(self._comm.Irecv(chunk, self._peer, _VECTOR_TAG) for chunk in cargo.chunks)
        while self._awaited:
            if not (request := self._awaited.popleft()).Test():
                return request
        if self._cargo:
            self._cargo.unload()
            self._cargo = None
        return header


def _cargoes(read: Vector, result: Vector, narrow: bool) -> tuple[dict[int, _Cargo], dict[int, _Cargo]]:
    """For orders and for replies. An evaluation always sees the exact weights."""
    return {COMPUTE: _Cargo(read, narrow), EVALUATE: _Cargo(read, False)}, {RESULT: _Cargo(result, narrow)}


class MessageServer:
    def __init__(self, comm: MPI.Comm, layout: Layout, workers: Sequence[int], narrow: bool) -> None:
        self.reads = {worker: Vector(layout) for worker in workers}
        self.results = {worker: Vector(layout) for worker in workers}
        self._channels = [
            _Channel(comm, worker + 1, *_cargoes(self.reads[worker], self.results[worker], narrow))
            for worker in workers
        ]
        self._places = {worker: place for place, worker in enumerate(workers)}
        self._requests = [MPI.Request() for _ in workers]
        self.patience = Patience()

    def send(self, worker: int, kind: int, number: int = 0, turn: int = 0, grant: float = NO_GRANT) -> None:
        place = self._places[worker]
        try:
            self._channels[place].send(kind, ORDER.pack(kind, number, turn, grant))
            if kind != STOP:
                self._requests[place] = self._channels[place].listen()
        except MPI.Exception as error:
            _raise_unless_killed(error)

    def poll(self) -> list[Reply]:
        replies: list[Any] = []
        for place in self._completed():
            channel = self._channels[place]
            try:
                step = channel.advance(kind_at=1)
            except MPI.Exception as error:
                _raise_unless_killed(error)
                continue
            if isinstance(step, tuple):
                # The worker has answered, so it has the read, and only a STOP can still be under way.
                MPI.Request.Waitall(channel.sends)
                channel.sends.clear()
                replies.append(step)
            else:
                self._requests[place] = step
                self.patience.reset()
        return replies

    def may_have_replies(self) -> bool:
        return True

    def receive(self, timeout: float) -> Iterable[Reply]:
        return self.patience.wait(self.poll, timeout)

    def close(self) -> None:
        for channel in self._channels:
            try:
                # An idle worker takes its STOP at once. One that is absent never will, and the job aborts.
                self.patience.wait(lambda sends=channel.sends: MPI.Request.Testall(sends), timeout=0.1)  # type: ignore[misc]
            except MPI.Exception as error:
                _raise_unless_killed(error)

    def _completed(self) -> list[int]:
        try:
            return MPI.Request.Testsome(self._requests) or []
        except MPI.Exception:
            # Under ULFM a killed worker's request ends in an error. Its job is lost when it is overdue.
            return []


def _raise_unless_killed(error: MPI.Exception) -> None:
    if error.Get_error_class() not in (MPI.ERR_PROC_FAILED, MPI.ERR_IN_STATUS):
        raise error


class MessageWorker:
    name = "messages"

    def __init__(self, comm: MPI.Comm, layout: Layout, worker: int, narrow: bool) -> None:
        self.read, self.result, self._worker = Vector(layout), Vector(layout), worker
        orders, replies = _cargoes(self.read, self.result, narrow)
        self._channel = _Channel(comm, 0, replies, orders)
        self._patience = Patience()

    def receive(self) -> tuple[Any, ...]:
        step: Any = self._channel.listen()
        self._patience.reset()
        while not isinstance(step, tuple):
            self._patience.wait(step.Test)
            step = self._channel.advance(kind_at=0)
        # The last reply's buffer is about to be written again.
        self._patience.wait(self._all_sent)
        self._channel.sends.clear()
        return step

    def reply(self, kind: int, samples: int, loss: float) -> None:
        self._channel.send(kind, REPLY.pack(self._worker, kind, samples, loss))

    def _all_sent(self) -> bool:
        return MPI.Request.Testall(self._channel.sends)
