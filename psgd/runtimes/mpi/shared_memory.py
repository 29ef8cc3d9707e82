"""The transport for workers on the server's host.

Each slot has a read and a result of its own in one mapped file. Orders and replies go through pipes, so a
waiting rank sleeps until the kernel wakes it. Nothing is locked, and so a dead worker blocks nobody.
"""

import mmap
import os
import select
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from psgd.core.blas import add_scaled, axpy_for
from psgd.core.job import NO_JOBS
from psgd.core.layout import Fetch, Layout, Vector, Wanted, aligned
from psgd.core.objective import Staging
from psgd.core.time_sheet import Traffic
from psgd.host.affinity import SharedCore
from psgd.host.allocator import ALIGNMENT
from psgd.host.anonymous_file import Handle, anonymous_file
from psgd.runtimes.mpi import parcels
from psgd.runtimes.mpi.protocol import (
    COMPUTE,
    FETCH,
    NO_GRANT,
    ORDER,
    REPLY,
    RESULT,
    ROWS,
    WRITE,
    WRITTEN,
    Reply,
)


class Invitation(NamedTuple):
    """What a worker needs to attach."""

    memory: Handle
    replies: Handle
    orders: dict[int, Handle]  # by slot; a worker's two share one pipe
    with_iterate: bool
    server: SharedCore | None


class Region:
    """The mapped file: a cache line, a read and a result for each slot, and under hogwild the iterate.

    After those, each slot has room for a parcel of the tables' rows, which takes memory only as far as it is used.
    """

    def __init__(self, descriptor: int, layout: Layout, slots: Sequence[int], with_iterate: bool) -> None:
        raw, rooms = np.split(
            np.frombuffer(mmap.mmap(descriptor, 0), np.uint8), [self.nbytes(layout, len(slots), with_iterate)]
        )
        self.parcels = dict(zip(slots, np.split(rooms, len(slots)), strict=True))
        lines, vectors = raw[: ALIGNMENT * len(slots)], raw[ALIGNMENT * len(slots) :].reshape(-1, layout.nbytes)
        # The number of hogwild writes that each worker has completed.
        counts = lines.view(np.int64).reshape(len(slots), -1)
        self.writes = {slot: line.data for slot, line in zip(slots, counts, strict=True)}
        self.reads = {slot: Vector(layout, vectors[2 * place]) for place, slot in enumerate(slots)}
        self.results = {slot: Vector(layout, vectors[2 * place + 1]) for place, slot in enumerate(slots)}
        self.iterate = vectors[-1] if with_iterate else None

    @staticmethod
    def nbytes(layout: Layout, slots: int, with_iterate: bool) -> int:
        return ALIGNMENT * slots + (2 * slots + with_iterate) * layout.nbytes


class SharedMemoryServer:
    """Raises OSError if the host has no room."""

    def __init__(self, layout: Layout, workers: dict[int, int], with_iterate: bool, share_cores: bool) -> None:
        """`workers` has each slot's."""
        with ExitStack() as opened:
            server = opened.enter_context(SharedCore.offered()) if share_cores else None

            def kept(*descriptors: int) -> tuple[int, ...]:
                for descriptor in descriptors:
                    opened.callback(os.close, descriptor)
                return descriptors

            (memory,) = kept(anonymous_file())
            # Reserved now, since a page that cannot be had later is a SIGBUS.
            os.posix_fallocate(memory, 0, size := Region.nbytes(layout, len(workers), with_iterate))
            if layout.tables:
                os.ftruncate(memory, size + len(workers) * aligned(parcels.largest_size(layout)))
            self.region = Region(memory, layout, list(workers), with_iterate)
            self._replies, replies_in = kept(*os.pipe())
            own = {worker: kept(*os.pipe()) for worker in set(workers.values())}
            pipes = {slot: own[worker] for slot, worker in workers.items()}
            self._opened = opened.pop_all()
        self.reads, self.results = self.region.reads, self.region.results
        self.traffic = Traffic()  # which stays at nothing
        self._orders = {slot: pipe[1] for slot, pipe in pipes.items()}
        handles = {slot: Handle.of(pipe[0]) for slot, pipe in pipes.items()}
        self.invitation = Invitation(Handle.of(memory), Handle.of(replies_in), handles, with_iterate, server)
        self._poller = select.poll()
        self._poller.register(self._replies, select.POLLIN)

    def send(
        self, slot: int, kind: int, number: int = 0, turn: int = 0, grant: float = NO_GRANT,
        coded: np.ndarray | None = None, coming: range = NO_JOBS,
    ) -> None:  # fmt: skip
        os.write(self._orders[slot], ORDER.pack(kind, number, turn, grant, slot, coming.start, coming.stop))

    def answer(self, slot: int, fetch: Fetch) -> None:
        room = self.region.parcels[slot]
        parcels.pack(parcels.answer_to(room, self.reads[slot].layout, fetch), room)
        self.send(slot, ROWS)

    def take_rows(self, slot: int) -> None:
        self.results[slot].rows = parcels.unpack(self.region.parcels[slot], self.results[slot].layout)

    def may_have_replies(self) -> object:
        return self._poller.poll(0)

    def receive(self, timeout: float) -> Iterable[Reply]:
        if not self._poller.poll(timeout * 1000):
            return ()
        return REPLY.iter_unpack(os.read(self._replies, 9 * REPLY.size))  # small enough for Python's fast allocator

    def nap(self, seconds: float) -> None:
        """Sleep until a reply comes, with a finer clock than `receive` has."""
        select.select([self._replies], [], [], seconds)

    def close(self) -> None:
        self._opened.close()


class SharedMemoryWorker:
    """Raises OSError if the server's files are out of reach."""

    name, is_across_link = "shared memory", False

    def __init__(self, invitation: Invitation, layout: Layout, worker: int) -> None:
        self._slot, self._call_over = worker, invitation.server and invitation.server.caller()
        with ExitStack() as opened:
            memory, self._replies, self._orders = (
                opened.enter_context(open(handle.open(flags), "rb", 0)).fileno()
                for handle, flags in (
                    (invitation.memory, os.O_RDWR),
                    (invitation.replies, os.O_WRONLY),
                    (invitation.orders[worker], os.O_RDONLY),
                )
            )
            self._region = region = Region(memory, layout, list(invitation.orders), invitation.with_iterate)
            self._opened = opened.pop_all()
        self.read, self.result, self._writes = (
            region.reads[worker],
            region.results[worker],
            region.writes[worker],
        )
        self._put_by: list[tuple[Any, ...]] = []  # orders that came while it waited for rows
        self._iterate = None if region.iterate is None else Vector(layout, region.iterate)
        if self._iterate is not None:
            axpy_for(layout.dtype)  # loads BLAS now, and not within the first write

    def receive(self) -> tuple[Any, ...]:
        words = self._put_by.pop(0) if self._put_by else self._next_order()
        return words if self._iterate is None else self._write_and_read(self._iterate, words)

    def fetch(self, wanted: Wanted) -> list[np.ndarray]:
        room, layout = self._region.parcels[self._slot], self.read.layout
        if len(wanted) > 1 and parcels.size_with_both(wanted, layout) > len(room):  # a table is named twice
            return [rows for each in wanted for rows in self.fetch([each])]
        parcels.pack(parcels.request_for(wanted), room)
        self.reply(FETCH, 0, 0.0, 0.0)
        while (words := self._next_order())[0] != ROWS:
            self._put_by.append(words)
        return [part.values.copy() for part in parcels.unpack(room, layout)]

    def carrying_on[Value](self, task: Callable[..., Value]) -> Callable[..., Value]:
        return task

    def reply(self, kind: int, samples: int, loss: float, seconds: float) -> None:
        if kind == RESULT and self.result.layout.tables:
            parcels.pack(self.result.rows, self._region.parcels[self._slot])
        try:
            if self._call_over:
                self._call_over()
            os.write(self._replies, REPLY.pack(self._slot, kind, samples, loss, seconds, 0.0))
        except (BrokenPipeError, ProcessLookupError):
            pass  # the server has gone, and the next order tells whether it had finished

    def close(self) -> None:
        self._opened.close()

    def _next_order(self) -> tuple[Any, ...]:
        if not (order := os.read(self._orders, ORDER.size)):
            raise EOFError("the server is dead")
        return ORDER.unpack(order)

    def _write_and_read(self, iterate: Vector, words: tuple[Any, ...]) -> tuple[Any, ...]:
        """Hogwild: both while other workers may be writing."""
        kind, grant = words[0], words[3]
        if grant != NO_GRANT:
            add_scaled(iterate.values, -grant, self.result.values)
            self._writes[0] += 1
        if kind == COMPUTE:  # an evaluation's read is the server's snapshot, which later writes must not reach
            # A copy crosses between the cores' caches once. Computing on the iterate itself would fetch it
            # again after each of the others' writes.
            self.read.raw[:] = iterate.raw
        elif kind == WRITE:
            self.reply(WRITTEN, 0, 0.0, 0.0)
        return words


class TwoSlotWorker(SharedMemoryWorker):
    """A model is bound to one read and one result, so it works on copies of each slot's.

    A device has its own copies anyway. So with its `staging`, a job's values go straight from and to the slot.
    """

    staging: Staging | None = None

    def __init__(self, invitation: Invitation, layout: Layout, worker: int) -> None:
        super().__init__(invitation, layout, worker)
        self.read, self.result = Vector(layout), Vector(layout)

    def receive(self) -> tuple[Any, ...]:
        words = super().receive()
        self._slot = slot = words[4]
        is_direct = self.staging and words[0] == COMPUTE
        read, result = (self._region.reads[slot], self._region.results[slot]) if is_direct else (self.read, self.result)
        part = self.read.layout.rest_of_read if is_direct else slice(None)
        self.read.raw[part] = self._region.reads[slot].raw[part]
        if self.staging:
            self.staging.use(read.values, result.values, self._upcoming)
        return words

    def reply(self, kind: int, samples: int, loss: float, seconds: float) -> None:
        if kind == RESULT:
            part = self.result.layout.rest_of_result if self.staging else slice(None)
            self._region.results[self._slot].raw[part] = self.result.raw[part]
        super().reply(kind, samples, loss, seconds)

    def _upcoming(self) -> np.ndarray | None:
        """The values of the next job's read, if its order has come."""
        if not self._put_by and select.select([self._orders], [], [], 0)[0]:
            self._put_by.append(self._next_order())
        is_job = self._put_by and self._put_by[0][0] == COMPUTE
        return self._region.reads[self._put_by[0][4]].values if is_job else None
