"""One end of the link to one peer: a header, then the raw vector, in non-blocking MPI messages."""

import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from psgd.runtimes.mpi.process import MPI

CHUNK_BYTES = 1 << 30  # some libraries count in 32 bits
_HEADER_TAG, _VECTOR_TAG, _ROWS_TAG = 1, 2, 3
_NOTHING = np.empty(0, np.uint8)

Cargo = Sequence[np.ndarray]  # nothing, or the bytes of a vector's values, of its rest, and of any parcel of rows


class Channel:
    def __init__(
        self,
        comm: MPI.Comm,
        peer: int,
        outgoing: struct.Struct,
        incoming: struct.Struct,
        room_for: Callable[[tuple[Any, ...]], Cargo],
    ) -> None:
        """`room_for` says from a header's words where its cargo goes.

        A header ends with two lengths: of the parcel, and of the values.
        """
        self._comm, self._peer, self._room_for = comm, peer, room_for
        self._outgoing, self._incoming = (struct.Struct(form.format + "qq") for form in (outgoing, incoming))
        self._header = bytearray(self._incoming.size)
        self._awaited: deque[MPI.Request] = deque()
        self._sends: list[MPI.Request] = []  # each keeps its buffer alive
        self.is_receiving = False  # a cargo
        self.nbytes, self.parcel = 0, _NOTHING  # of the last message to arrive

    def send(self, words: tuple[Any, ...], cargo: Cargo = ()) -> int:
        """Returns the bytes."""
        header = self._outgoing.pack(*words, sum(map(len, cargo[2:])), len(cargo[0]) if cargo else 0)
        self._sends.append(self._comm.Isend(header, self._peer, _HEADER_TAG))
        return len(header) + self._post(self._comm.Isend, cargo, self._sends)

    def send_parcel(self, words: tuple[Any, ...], parcel: np.ndarray) -> int:
        return self.send(words, (_NOTHING, _NOTHING, parcel))

    def send_rows(self, parcel: np.ndarray) -> int:
        """Without a header, and past any order that the worker has yet to take."""
        return self._post(self._comm.Isend, [parcel], self._sends, _ROWS_TAG)

    def await_rows(self, room: np.ndarray) -> list[MPI.Request]:
        requests: list[MPI.Request] = []
        self._post(self._comm.Irecv, [room], requests, _ROWS_TAG)
        return requests

    def has_sent_all(self) -> bool:
        if self._sends and MPI.Request.Testall(self._sends):
            self._sends.clear()
        return not self._sends

    def listen(self) -> MPI.Request:
        return self._comm.Irecv(self._header, self._peer, _HEADER_TAG)

    def advance(self) -> MPI.Request | tuple[Any, ...]:
        """Once the last request has completed: the next one, or the header of a message that is whole."""
        header = self._incoming.unpack(self._header)
        if not self.is_receiving:
            room = self._room_for(header)
            self.parcel = np.empty(header[-2], np.uint8) if header[-2] else _NOTHING
            cargo = (room[0][: header[-1]], room[1], self.parcel) if room else (self.parcel,)
            self.nbytes = len(self._header) + self._post(self._comm.Irecv, cargo, self._awaited)
        self.is_receiving = True
        while self._awaited:
            if not (request := self._awaited.popleft()).Test():
                return request
        self.is_receiving = False
        return header

    def _post(self, start: Callable[..., MPI.Request], cargo: Cargo, requests: Any, tag: int = _VECTOR_TAG) -> int:
        nbytes = 0
        for part in cargo:
            nbytes += len(part)
            for at in range(0, len(part), CHUNK_BYTES):
                requests.append(start([part[at : at + CHUNK_BYTES].data, MPI.BYTE], self._peer, tag))
        return nbytes
