"""Set-up that needs every rank: who is where, one problem for all, and the same first weights."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from psgd.assembly.probing import Probe, advice_on_hashes, computes_otherwise
from psgd.assembly.spec import Plan
from psgd.core.fingerprint import differences, digest
from psgd.errors import InputError
from psgd.host import provenance
from psgd.host.anonymous_file import Handle
from psgd.host.threads import allowed_cores, explicit_threads, fair_shares
from psgd.launching import parcel
from psgd.problems import BUILT_IN
from psgd.problems.loading import load_problem
from psgd.runtimes.mpi.world import World


class Whereabouts(NamedTuple):
    host: str
    cores: frozenset[int]

    @classmethod
    def here(cls) -> "Whereabouts":
        return cls(provenance.host_name(), allowed_cores())


def neighbours(places: Sequence[Whereabouts], rank: int) -> list[int]:
    """The ranks on this rank's host, itself included."""
    return [other for other, place in enumerate(places) if place.host == places[rank].host]


def thread_count(places: Sequence[Whereabouts], rank: int, option: int | None) -> int:
    if rank == 0:
        return 1  # its work is short and bound by memory, and threads would spin on the workers' cores
    ranks = neighbours(places, rank)
    return explicit_threads(option) or fair_shares([places[other].cores for other in ranks])[ranks.index(rank)]


def load_everywhere(world: World, places: Sequence[Whereabouts], problem: Any, given: Mapping[str, Any]) -> Any:
    """A built-in problem is built once on each host, and its data shared. A user's own runs on each rank."""
    ranks = neighbours(places, world.rank)
    sharing = isinstance(problem, str) and problem in BUILT_IN
    loaded, descriptors = [], []

    def build() -> Handle | None:
        if not sharing or len(ranks) == 1:
            loaded.append(load_problem(problem, given))
        elif world.rank == ranks[0]:
            descriptors.append(parcel.pack(load_problem(problem, given)))
            return Handle.of(descriptors[0])
        return None

    def attach() -> None:
        if handle := handles[ranks[0]]:
            try:
                descriptor = os.dup(descriptors[0]) if descriptors else handle.open(os.O_RDONLY)
            except OSError:
                loaded.append(load_problem(problem, given))
            else:
                loaded.append(parcel.unpack(descriptor))

    try:
        handles = world.together(build)
        if sharing:
            world.together(attach)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    return loaded[0]


def check_against_rank_0(config: Mapping[str, Any], plan: Plan) -> None:
    if changed := differences(config["model"], plan.layout.describe()):
        raise InputError(f"the ranks' models differ, first at {changed[0]}")
    if changed := differences(config["data"], plan.objective.fingerprint()):
        raise InputError(
            f"the ranks' data differ, in {', '.join(changed)}; every rank must build the same data, "
            f"so seed whatever draws or splits it, such as random_split{advice_on_hashes()}"
        )
    if changed := differences(config["structure"], plan.objective.structure()):
        raise InputError(f"the ranks' models differ, in how they train {changed[0]}")


def check_probe(plan: Plan, expected: Probe | None, is_callers: bool) -> None:
    if difference := computes_otherwise(plan, expected):
        other = "the process that called psgd.train" if is_callers else "rank 0"
        causes = "a library's global setting, a patch or a global hook" if is_callers else "code that differs by rank"
        raise InputError(
            f"a worker computes another function than {other}: {difference}. The cause may be {causes}"
            + ", which ranks get only if the script is started with mpiexec" * is_callers
            + advice_on_hashes()
        )


def share_weights(world: World, plan: Plan) -> None:
    """Rank 0's weights go to the ranks that have others. Frozen parameters travel only here."""
    objective = plan.objective
    for take, load in ((objective.weights, objective.load), (objective.unsaved_state, objective.load_unsaved_state)):
        digests = world.together(lambda: digest(take()))  # noqa: B023
        others = [rank for rank, theirs in enumerate(digests) if theirs != digests[0]]
        if world.rank == 0:
            world.broadcast(take(), to=others)
        elif world.rank in others:
            load(world.broadcast({}))
