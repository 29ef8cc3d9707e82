"""Choosing each worker's transport: shared memory where it can attach, and messages elsewhere."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from psgd.assembly.spec import Plan
from psgd.errors import InputError
from psgd.host.affinity import taking_turns
from psgd.host.anonymous_file import IN_MEMORY
from psgd.runtimes.mpi.messages import MessageServer, MessageWorker
from psgd.runtimes.mpi.mixed import MixedServer
from psgd.runtimes.mpi.roll_call import Whereabouts, neighbours
from psgd.runtimes.mpi.shared_memory import Invitation, SharedMemoryServer, SharedMemoryWorker
from psgd.runtimes.mpi.world import World


def connect(world: World, places: Sequence[Whereabouts], plan: Plan, cleanup: ExitStack) -> Any:
    """This rank's end: a `ServerEnd` on rank 0, and a `WorkerEnd` on the others."""
    hogwild, narrow, worker = (
        plan.options.algorithm == "hogwild",
        plan.options.wire == "bfloat16",
        world.rank - 1,
    )
    local = [rank - 1 for rank in neighbours(places, 0)[1:]]
    cores = places[0].cores.union(*(places[other + 1].cores for other in local))
    near: Any = None

    def invite() -> Invitation | None:
        nonlocal near
        if world.rank == 0 and local and plan.options.transport == "auto" and IN_MEMORY:
            with suppress(OSError):
                near = SharedMemoryServer(plan.layout, local, hogwild, share_cores=len(local) == len(cores))
                cleanup.callback(near.close)
        return near and near.invitation

    def attach() -> bool:
        nonlocal near
        if world.rank and invitation and worker in invitation.orders:
            with suppress(OSError):
                near = SharedMemoryWorker(invitation, plan.layout, worker)
                cleanup.callback(near.close)
        if world.rank and hogwild and not near:
            raise InputError("hogwild needs every worker to share the server's memory, on one Linux host")
        return near is not None

    invitation = world.together(invite)[0]
    distant = [rank - 1 for rank, attached in enumerate(world.together(attach)) if rank and not attached]
    if near and len(local) >= len(cores):
        cleanup.enter_context(taking_turns())
    if world.rank:
        return near or MessageWorker(world.comm, plan.layout, worker, narrow)
    if not distant:
        return near
    far = MessageServer(world.comm, plan.layout, distant, narrow)
    cleanup.callback(far.close)
    return far if len(distant) == world.size - 1 else MixedServer(near, far)
