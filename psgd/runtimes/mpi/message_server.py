"""The server's end of the transport for workers on any host.

It never waits for one transfer, so a slow link delays only its own worker.
"""

import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from psgd.assembly.spec import Spec
from psgd.core.job import NO_JOBS
from psgd.core.layout import Fetch, Vector
from psgd.core.time_sheet import Traffic
from psgd.runtimes.mpi import parcels
from psgd.runtimes.mpi.channel import Cargo, Channel
from psgd.runtimes.mpi.patience import Patience
from psgd.runtimes.mpi.process import MPI, PROCESS
from psgd.runtimes.mpi.protocol import COMPUTE, EVALUATE, FETCH, HOLD, NEWS, NO_GRANT, ORDER, REPLY, RESULT, Reply


class MessageServer:
    def __init__(
        self, comm: MPI.Comm, spec: Spec, workers: Sequence[int], spare: Sequence[int], transfer_seconds: float
    ) -> None:
        layout, codec, slots = spec.layout, spec.codec, [*workers, *spare]
        self.reads = {slot: Vector(layout) for slot in slots}
        self.results = {slot: Vector(layout) for slot in slots}
        self.traffic = Traffic()
        self._codec, self._read_codec = codec, spec.read_codec
        self._read_rooms = {slot: self._read_codec.room_for(read.values) for slot, read in self.reads.items()}
        self._result_rooms = {
            slot: (codec.room_for(result.values), result.raw[layout.rest_of_result])
            for slot, result in self.results.items()
        }
        self._ranks = list(map(spec.topology.rank_of, workers))
        rooms = self._result_rooms
        self._channels = [
            Channel(comm, rank, ORDER, REPLY, lambda reply: rooms[reply[0]] if reply[1] == RESULT else ())
            for rank in self._ranks
        ]
        places = {worker: place for place, worker in enumerate(workers)}
        self._places = {slot: places[slot % spec.options.workers] for slot in slots}
        self._requests = [MPI.Request() for _ in workers]
        self._unanswered = [0] * len(workers)
        self._moving: set[Channel] = set()  # those that may have a vector in flight
        self._sent_at = dict.fromkeys(slots, 0.0)
        self._parcels: dict[int, np.ndarray] = {}  # the last of each slot
        self._polled_at, self._away = time.perf_counter(), 0.0
        channels = self._moving
        self.patience = Patience(is_in_flight=lambda: _any_in_flight(channels), transfer_seconds=transfer_seconds)

    def send(
        self, slot: int, kind: int, number: int = 0, turn: int = 0, grant: float = NO_GRANT,
        coded: np.ndarray | None = None, coming: range = NO_JOBS,
    ) -> None:  # fmt: skip
        place = self._places[slot]
        channel, cargo = self._channels[place], self._cargo(slot, kind, coded)
        self._sent_at[slot] = time.perf_counter()
        try:
            channel.has_sent_all()  # which lets go of the sends that are complete
            self.traffic.sent += channel.send((kind, number, turn, grant, slot, coming.start, coming.stop), cargo)
            self._moving.add(channel)
            if kind in (COMPUTE, EVALUATE):
                self._unanswered[place] += 1
                if self._unanswered[place] == 1:
                    self._requests[place] = channel.listen()
        except MPI.Exception as error:
            _raise_unless_killed(error)

    def poll(self) -> list[Reply]:
        replies = []
        for place in self._completed():
            channel = self._channels[place]
            try:
                step = channel.advance()
                if not isinstance(step, tuple):
                    self._requests[place] = step
                    self._moving.add(channel)
                    self.patience.reset()
                    continue
                self._unanswered[place] -= step[1] not in (FETCH, NEWS)
                self._parcels[step[0]] = channel.parcel
                replies.append(self._taken(step[:-2], channel.nbytes))
                if self._unanswered[place]:
                    self._requests[place] = channel.listen()
            except MPI.Exception as error:
                _raise_unless_killed(error)
        return replies

    def answer(self, slot: int, fetch: Fetch) -> None:
        channel = self._channels[self._places[slot]]
        parcel = parcels.pack(parcels.answer_to(self._parcels[slot], self.reads[slot].layout, fetch))
        try:
            channel.has_sent_all()
            self.traffic.sent += channel.send_rows(parcel)
            self._moving.add(channel)
        except MPI.Exception as error:
            _raise_unless_killed(error)

    def take_rows(self, slot: int) -> None:
        self.results[slot].rows = parcels.unpack(self._parcels[slot], self.results[slot].layout)

    def may_have_replies(self) -> bool:
        return True

    def receive(self, timeout: float, poll: Any = None) -> Iterable[Reply]:
        """`poll` may look at another transport too."""
        self._away = time.perf_counter() - self._polled_at
        replies = self.patience.wait(poll or self.poll, timeout)
        self._polled_at = time.perf_counter()
        return replies

    def close(self) -> None:
        for channel in self._channels:
            try:
                # An idle worker takes its STOP at once. One that is absent never will, and the job aborts.
                self.patience.wait(channel.has_sent_all, timeout=0.1)
            except MPI.Exception as error:
                _raise_unless_killed(error)

    def _cargo(self, slot: int, kind: int, coded: np.ndarray | None) -> Cargo:
        read = self.reads[slot]
        if kind == EVALUATE:  # it always sees the exact weights
            coded = read.values.view(np.uint8)
        elif kind == COMPUTE and coded is None:
            self._read_codec.encode(read.values, coded := self._read_rooms[slot], 0)
        return () if coded is None else (coded, read.raw[slice(0) if kind == HOLD else read.layout.rest_of_read])

    def _taken(self, reply: Any, nbytes: int) -> Reply:
        slot, kind, _, _, seconds, early = reply
        self.traffic.received += nbytes
        if kind == RESULT:
            self._codec.decode(self._result_rooms[slot][0], self.results[slot].values)
            # While the server was last away from its links, the job may have been waiting for it, and not for them.
            on_its_way = time.perf_counter() - self._sent_at[slot] - seconds - early - self._away
            self.traffic.seconds += max(0.0, on_its_way)
        return reply

    def _completed(self) -> list[int]:
        try:
            return MPI.Request.Testsome(self._requests) or []
        except MPI.Exception:
            # Under ULFM a killed worker's request ends in an error, which hides those that completed with it.
            killed = PROCESS.killed()
            return [
                place
                for place, rank in enumerate(self._ranks)
                if self._unanswered[place] and not self._requests[place] and rank not in killed
            ]


def _any_in_flight(channels: set[Channel]) -> bool:
    """Those that turn out to be idle are taken out."""
    for channel in list(channels):
        try:
            if channel.is_receiving or not channel.has_sent_all():
                return True
        except MPI.Exception as error:
            _raise_unless_killed(error)
        channels.remove(channel)
    return False


def _raise_unless_killed(error: MPI.Exception) -> None:
    if error.Get_error_class() not in (MPI.ERR_PROC_FAILED, MPI.ERR_IN_STATUS):
        raise error
