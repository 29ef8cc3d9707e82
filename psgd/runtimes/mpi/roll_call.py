"""Set-up that needs every rank: who is where, and the same first weights."""

from collections.abc import Sequence
from typing import NamedTuple

from psgd.assembly.spec import Spec
from psgd.core.fingerprint import digest
from psgd.core.objective import ModelState
from psgd.host import provenance, team
from psgd.host.threads import allowed_cores, explicit_threads, fair_shares
from psgd.runtimes.mpi.world import World

_MOST_SERVER_THREADS = 8  # by when memory is the limit


class Whereabouts(NamedTuple):
    host: str
    cores: frozenset[int]

    @classmethod
    def here(cls) -> "Whereabouts":
        return cls(provenance.host_name(), allowed_cores())


def neighbours(places: Sequence[Whereabouts], rank: int) -> list[int]:
    """The ranks on this rank's host, itself included."""
    return [other for other, place in enumerate(places) if place.host == places[rank].host]


def thread_count(places: Sequence[Whereabouts], rank: int, spec: Spec) -> int:
    """All servers have the same, which a replay can then use for all."""

    def share_of(rank: int) -> int:
        ranks = neighbours(places, rank)
        return fair_shares([places[other].cores for other in ranks])[ranks.index(rank)]

    topology = spec.topology
    if topology.worker_at(rank) >= 0:
        return explicit_threads(spec.options.threads) or share_of(rank)
    # A server's work is short and bound by memory, and its threads would spin on the cores of any CPU workers.
    servers = range(topology.servers)
    is_crowded = spec.options.device == "cpu" and any(topology.workers_among(neighbours(places, s)) for s in servers)
    is_small = spec.layout.dimension < team.LARGE * topology.servers
    return 1 if is_crowded or is_small else min(_MOST_SERVER_THREADS, *map(share_of, servers))


def share_weights(world: World, state: ModelState) -> None:
    """Rank 0's weights go to the ranks that have others. Frozen parameters travel only here."""
    for take, load in ((state.weights_for_workers, state.load), (state.unsaved, state.load_unsaved)):
        digests = world.together(lambda: digest(take()))  # noqa: B023
        others = [rank for rank, theirs in enumerate(digests) if theirs != digests[0]]
        if world.rank == 0:
            world.broadcast(take(), to=others)
        elif world.rank in others:
            load(world.broadcast({}))
