"""Choosing each worker's transport: shared memory where it can attach, and messages elsewhere."""

import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from psgd.assembly.spec import Spec
from psgd.core.job import NO_JOBS
from psgd.core.layout import Fetch
from psgd.core.time_sheet import Links
from psgd.errors import InputError
from psgd.host.affinity import taking_turns
from psgd.host.anonymous_file import IN_MEMORY
from psgd.runtimes.mpi.message_server import MessageServer
from psgd.runtimes.mpi.message_worker import MessageWorker, PipelinedWorker
from psgd.runtimes.mpi.patience import wait_for
from psgd.runtimes.mpi.protocol import NO_GRANT, Reply
from psgd.runtimes.mpi.roll_call import Whereabouts, neighbours
from psgd.runtimes.mpi.shared_memory import Invitation, SharedMemoryServer, SharedMemoryWorker, TwoSlotWorker
from psgd.runtimes.mpi.world import World

_LARGEST_SAMPLE = 1 << 24  # bytes
_ROUND_TRIPS = 3  # in a timed transfer: MPI's handshake, a wait for TCP's window, and the answer


def connect(world: World, places: Sequence[Whereabouts], spec: Spec, cleanup: ExitStack) -> tuple[Any, Links]:
    """This rank's end, which is a `ServerEnd` on a server and a `WorkerEnd` on a worker."""
    shares_iterate, topology = spec.options.row.read == "shared", spec.topology
    worker, local = topology.worker_at(world.rank), topology.workers_among(neighbours(places, 0))
    cores = frozenset().union(*(places[rank].cores for rank in neighbours(places, 0)))
    near: Any = None
    near_slots = {slot: slot % topology.workers for slot in (*local, *spec.spare_slots(distant=()))}
    near_slots = {slot: owner for slot, owner in near_slots.items() if owner in local}

    def invite() -> Invitation | None:
        nonlocal near
        if world.rank == 0 and local and spec.options.transport == "auto" and IN_MEMORY and not spec.cuts:
            with suppress(OSError):
                # A server of tables is often busy when it is called, and moving it then stalls the caller.
                shares_cores = len(local) == len(cores) and not spec.layout.tables
                near = SharedMemoryServer(spec.layout, near_slots, shares_iterate, shares_cores)
                cleanup.callback(near.close)
        return near and near.invitation

    def attach() -> bool:
        nonlocal near
        if world.rank and invitation and worker in invitation.orders:
            with suppress(OSError):
                kind = TwoSlotWorker if worker + topology.workers in near_slots else SharedMemoryWorker
                near = kind(invitation, spec.layout, worker)
                cleanup.callback(near.close)
        if world.rank and shares_iterate and not near:
            raise InputError("hogwild needs every worker to share the server's memory, on one Linux host")
        return near is not None

    invitation = world.together(invite)[0]
    distant = topology.workers_among(rank for rank, attached in enumerate(world.together(attach)) if not attached)
    if near and len(local) >= len(cores):
        cleanup.enter_context(taking_turns())
    links = Links()
    if distant and spec.options.row.is_automatic:
        timed = topology.rank_of(distant[-1 if spec.cuts else 0])  # the first may be on rank 0's host
        seconds, round_trip = _timed_link(world, timed, spec.result_bytes)
        links = Links.of(distant, seconds / topology.servers, round_trip)
    spare = [slot for slot in spec.spare_slots(links.distant) if slot % topology.workers in distant]
    transfer_seconds = links.lone_seconds * topology.servers
    if worker >= 0:
        if not near:
            near = (PipelinedWorker if worker + topology.workers in spare else MessageWorker)(
                world.comm, spec, transfer_seconds
            )
            cleanup.callback(near.close)
        return near, links
    if not distant:
        return near, links
    far = MessageServer(world.comm, spec.of_part(world.rank), distant, spare, transfer_seconds)
    cleanup.callback(far.close)
    return far if len(distant) == topology.workers else MixedServer(near, far), links


def _timed_link(world: World, rank: int, nbytes: int) -> tuple[float, float]:
    """The seconds that so many bytes take to that rank, without the latency, and those of a round trip."""
    sample, seconds = min(nbytes, _LARGEST_SAMPLE), []
    for size in (0, 0, 0, 0, sample, sample):  # the first sample only opens TCP's window
        if world.rank == 0:
            payload, began = np.ones(size, np.uint8), time.perf_counter()
            world.broadcast(payload, to=[rank])
            world.receive(rank)
            seconds.append(time.perf_counter() - began)
        elif world.rank == rank:
            world.receive(0)
            wait_for(world.post(0, None))
    seconds = world.together(lambda: seconds)[0]  # the others have kept quiet meanwhile
    return max(0.0, seconds[-1] - _ROUND_TRIPS * min(seconds)) * nbytes / sample, min(seconds)


class MixedServer:
    """Both transports in one job, behind the interface of either."""

    def __init__(self, near: SharedMemoryServer, far: MessageServer) -> None:
        self._near, self._far = near, far
        self.reads, self.results = near.reads | far.reads, near.results | far.results
        self.traffic, far.patience.nap = far.traffic, near.nap  # a near worker's reply cuts a nap short

    def send(
        self, slot: int, kind: int, number: int = 0, turn: int = 0, grant: float = NO_GRANT,
        coded: np.ndarray | None = None, coming: range = NO_JOBS,
    ) -> None:  # fmt: skip
        self._end_of(slot).send(slot, kind, number, turn, grant, coded, coming)

    def answer(self, slot: int, fetch: Fetch) -> None:
        self._end_of(slot).answer(slot, fetch)

    def take_rows(self, slot: int) -> None:
        self._end_of(slot).take_rows(slot)

    def may_have_replies(self) -> bool:
        return True

    def receive(self, timeout: float) -> Iterable[Reply]:
        return self._far.receive(timeout, lambda: [*self._near.receive(0), *self._far.poll()])

    def _end_of(self, slot: int) -> MessageServer | SharedMemoryServer:
        return self._far if slot in self._far.reads else self._near
