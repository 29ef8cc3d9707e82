"""How many threads a process computes with. Results depend on it, so it is recorded and replayed."""

import functools
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

from psgd.host.team import TEAM


def allowed_cores() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def explicit_threads(option: int | None) -> int | None:
    from_environment = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return option or (int(from_environment) if from_environment.isdecimal() else None)


def fair_shares(cores_of_ranks: Sequence[frozenset[int]]) -> list[int]:
    """For the ranks of one host: each core is split among those that may run on it."""
    users = Counter(core for cores in cores_of_ranks for core in cores)
    return [max(1, int(sum(1 / users[core] for core in cores) + 1e-9)) for cores in cores_of_ranks]


@functools.lru_cache(maxsize=1)
def _pools(modules: int) -> list[Any]:
    """Finding the libraries takes longer than a short run, so they are looked for again only after an import."""
    return ThreadpoolController().lib_controllers


class Threads:
    """Controls the libraries that are loaded when it is made."""

    def __init__(self) -> None:
        self._torch = sys.modules.get("torch")
        self._pools = _pools(len(sys.modules))
        self._count: int | None = None

    @property
    def kernels(self) -> str:
        """The instruction sets that the libraries chose, on which their rounding depends."""
        names = {getattr(pool, "architecture", None) for pool in self._pools}
        return " ".join(sorted(filter(None, names)))

    def use(self, count: int) -> None:
        if count != self._count:
            self._count = count
            TEAM.resize(count)
            for pool in self._pools:
                pool.set_num_threads(count)
            if self._torch:
                self._torch.set_num_threads(count)

    @contextmanager
    def restored(self) -> Iterator["Threads"]:
        torch_count = self._torch and self._torch.get_num_threads()
        team = TEAM.size
        counts = [pool.get_num_threads() for pool in self._pools]
        try:
            yield self
        finally:
            self._count = None
            TEAM.resize(team)
            if self._torch:
                self._torch.set_num_threads(torch_count)
            for pool, count in zip(self._pools, counts, strict=True):
                pool.set_num_threads(count)
