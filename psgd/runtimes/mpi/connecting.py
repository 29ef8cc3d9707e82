"""Choosing each worker's transport: shared memory where it can attach, and messages elsewhere."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from psgd.assembly.spec import Spec
from psgd.errors import InputError
from psgd.host.affinity import taking_turns
from psgd.host.anonymous_file import IN_MEMORY
from psgd.runtimes.mpi.messages import MessageServer, MessageWorker
from psgd.runtimes.mpi.patience import Patience
from psgd.runtimes.mpi.protocol import NO_GRANT, Reply
from psgd.runtimes.mpi.roll_call import Whereabouts, neighbours
from psgd.runtimes.mpi.shared_memory import Invitation, SharedMemoryServer, SharedMemoryWorker
from psgd.runtimes.mpi.world import World


def connect(world: World, places: Sequence[Whereabouts], spec: Spec, cleanup: ExitStack) -> Any:
    """This rank's end: a `ServerEnd` on rank 0, and a `WorkerEnd` on the others."""
    shares_iterate, topology = spec.options.row.read == "shared", spec.topology
    worker, local = topology.worker_at(world.rank), topology.workers_among(neighbours(places, 0))
    cores = frozenset().union(*(places[rank].cores for rank in neighbours(places, 0)))
    near: Any = None

    def invite() -> Invitation | None:
        nonlocal near
        if world.rank == 0 and local and spec.options.transport == "auto" and IN_MEMORY:
            with suppress(OSError):
                near = SharedMemoryServer(spec.layout, local, shares_iterate, share_cores=len(local) == len(cores))
                cleanup.callback(near.close)
        return near and near.invitation

    def attach() -> bool:
        nonlocal near
        if world.rank and invitation and worker in invitation.orders:
            with suppress(OSError):
                near = SharedMemoryWorker(invitation, spec.layout, worker)
                cleanup.callback(near.close)
        if world.rank and shares_iterate and not near:
            raise InputError("hogwild needs every worker to share the server's memory, on one Linux host")
        return near is not None

    invitation = world.together(invite)[0]
    distant = topology.workers_among(rank for rank, attached in enumerate(world.together(attach)) if not attached)
    if near and len(local) >= len(cores):
        cleanup.enter_context(taking_turns())
    if world.rank:
        return near or MessageWorker(world.comm, spec, worker)
    if not distant:
        return near
    far = MessageServer(world.comm, spec, distant)
    cleanup.callback(far.close)
    return far if len(distant) == topology.workers else MixedServer(near, far)


class MixedServer:
    """Both transports in one job, behind the interface of either."""

    def __init__(self, near: SharedMemoryServer, far: MessageServer) -> None:
        self._near, self._far = near, far
        self.reads, self.results = near.reads | far.reads, near.results | far.results
        far.patience = Patience(near.nap)  # a near worker's reply cuts a nap short

    def send(self, worker: int, kind: int, number: int = 0, turn: int = 0, grant: float = NO_GRANT) -> None:
        (self._far if worker in self._far.reads else self._near).send(worker, kind, number, turn, grant)

    def may_have_replies(self) -> bool:
        return True

    def receive(self, timeout: float) -> Iterable[Reply]:
        return self._far.patience.wait(lambda: [*self._near.receive(0), *self._far.poll()], timeout)
