"""The transport for workers on any host: a header, then the raw vector, in non-blocking MPI messages.

The server never waits for one transfer, so a slow link delays only its own worker.
"""

import struct
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from psgd.assembly.spec import Spec
from psgd.core.codecs import EXACT, Codec
from psgd.core.layout import Vector
from psgd.runtimes.mpi.patience import Patience
from psgd.runtimes.mpi.process import MPI, PROCESS
from psgd.runtimes.mpi.protocol import COMPUTE, EVALUATE, NO_GRANT, ORDER, RESULT, STOP, Reply

CHUNK_BYTES = 1 << 30  # some libraries count in 32 bits
_HEADER = struct.Struct(ORDER.format + "q")  # an order or a reply, and the bytes of the encoded values
_HEADER_TAG, _VECTOR_TAG = 1, 2


class _Cargo:
    """One vector as messages: its values through a codec, and then the rest as it is."""

    def __init__(self, vector: Vector, codec: Codec) -> None:
        self._values, self._codec, self._room = vector.values, codec, codec.room_for(vector.values)
        self._rest = vector.raw[vector.values.nbytes :] if vector.has_state or len(vector.marks) else vector.raw[:0]
        self._length = -1
        self.chunks: list[Any] = []

    def encode(self) -> int:
        self.expect(self._codec.encode(self._values, self._room))
        return self._length

    def expect(self, length: int) -> None:
        """So many bytes of encoded values."""
        if length != self._length:
            self._length = length
            self.chunks = [
                [part[start : start + CHUNK_BYTES].data, MPI.BYTE]
                for part in (self._room[:length], self._rest)
                for start in range(0, len(part), CHUNK_BYTES)
            ]

    def decode(self) -> None:
        self._codec.decode(self._room[: self._length], self._values)


class _Channel:
    """One end of the link to one peer. It receives a header, and then the cargo that the header's kind has."""

    def __init__(self, comm: MPI.Comm, peer: int, outgoing: dict[int, _Cargo], incoming: dict[int, _Cargo]) -> None:
        self._comm, self._peer, self._outgoing, self._incoming = comm, peer, outgoing, incoming
        self._header = bytearray(_HEADER.size)
        self._awaited: deque[MPI.Request] = deque()
        self._cargo: _Cargo | None = None
        self.sends: list[MPI.Request] = []  # each keeps its buffer alive

    def send(self, kind: int, *words: float) -> None:
        cargo = self._outgoing.get(kind)
        header = _HEADER.pack(*words, cargo.encode() if cargo else 0)
        self.sends.append(self._comm.Isend(header, self._peer, _HEADER_TAG))
        if cargo:
            self.sends += [self._comm.Isend(chunk, self._peer, _VECTOR_TAG) for chunk in cargo.chunks]

    def listen(self) -> MPI.Request:
        return self._comm.Irecv(self._header, self._peer, _HEADER_TAG)

    def advance(self, kind_at: int) -> MPI.Request | tuple[Any, ...]:
        """Once the last request has completed: the next one, or the order or reply of a message that is whole."""
        header = _HEADER.unpack(self._header)
        if self._cargo is None and (cargo := self._incoming.get(header[kind_at])):
            self._cargo = cargo
            cargo.expect(header[-1])
            self._awaited.extend(self._comm.Irecv(chunk, self._peer, _VECTOR_TAG) for chunk in cargo.chunks)
        while self._awaited:
            if not (request := self._awaited.popleft()).Test():
                return request
        if self._cargo:
            self._cargo.decode()
            self._cargo = None
        return header[:-1]


def _cargoes(read: Vector, result: Vector, codec: Codec) -> tuple[dict[int, _Cargo], dict[int, _Cargo]]:
    """For orders and for replies. An evaluation always sees the exact weights."""
    return {COMPUTE: _Cargo(read, codec), EVALUATE: _Cargo(read, EXACT)}, {RESULT: _Cargo(result, codec)}


class MessageServer:
    def __init__(self, comm: MPI.Comm, spec: Spec, workers: Sequence[int]) -> None:
        layout, rank_of = spec.layout, spec.topology.rank_of
        self.reads = {worker: Vector(layout) for worker in workers}
        self.results = {worker: Vector(layout) for worker in workers}
        self._channels = [
            _Channel(comm, rank_of(worker), *_cargoes(self.reads[worker], self.results[worker], spec.codec))
            for worker in workers
        ]
        self._places = {worker: place for place, worker in enumerate(workers)}
        self._requests = [MPI.Request() for _ in workers]
        self._ranks = list(map(rank_of, workers))
        self._awaited: set[int] = set()  # the places whose reply is not yet whole
        self.patience = Patience()

    def send(self, worker: int, kind: int, number: int = 0, turn: int = 0, grant: float = NO_GRANT) -> None:
        place = self._places[worker]
        try:
            self._channels[place].send(kind, kind, number, turn, grant)
            if kind != STOP:
                self._requests[place] = self._channels[place].listen()
                self._awaited.add(place)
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
                self._awaited.remove(place)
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
            # Under ULFM a killed worker's request ends in an error, which hides those that completed with it.
            killed = PROCESS.killed()
            return [place for place in self._awaited if not self._requests[place] and self._ranks[place] not in killed]


def _raise_unless_killed(error: MPI.Exception) -> None:
    if error.Get_error_class() not in (MPI.ERR_PROC_FAILED, MPI.ERR_IN_STATUS):
        raise error


class MessageWorker:
    name = "messages"

    def __init__(self, comm: MPI.Comm, spec: Spec, worker: int) -> None:
        layout = spec.layout
        self.read, self.result, self._worker = Vector(layout), Vector(layout), worker
        orders, replies = _cargoes(self.read, self.result, spec.codec)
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
        self._channel.send(kind, self._worker, kind, samples, loss)

    def _all_sent(self) -> bool:
        return MPI.Request.Testall(self._channel.sends)
