"""Updates that are no whole step by the server: of a part of the vector, or written by a worker."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from psgd.core.randomness import Purpose, Streams
from psgd.core.rule import Rule, Update


class PartialWrite(Rule):
    """x[i] ← x[i] − lr g[i], for the one part i that `part_at` gives for the version."""

    def __init__(self, part_at: Callable[[int], slice]) -> None:
        self._part_at = part_at

    def step(self, x: np.ndarray, gradient: np.ndarray, update: Update) -> None:
        part = self._part_at(update.version)
        super().step(x[part], gradient[part], update)


class GrantedWrites(Rule):
    """Hogwild's step, which only grants the write. The runtime passes each grant on, and sees it completed."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()  # by worker, as are the others
        self.unsent: dict[int, float] = {}  # the step size
        self.incomplete: dict[int, int] = {}  # the version

    def step(self, x: np.ndarray, gradient: np.ndarray, update: Update) -> None:
        self.counts[update.worker] += 1
        self.incomplete[update.worker], self.unsent[update.worker] = update.version, update.lr


def random_block(blocks: Sequence[slice], seed: int) -> Callable[[int], slice]:
    streams = Streams(seed, Purpose.WRITE)
    return lambda version: blocks[int(streams.at(version).integers(len(blocks)))]


def random_coordinate(dimension: int, seed: int) -> Callable[[int], slice]:
    streams = Streams(seed, Purpose.WRITE)

    def part_at(version: int) -> slice:
        coordinate = int(streams.at(version).integers(dimension))
        return slice(coordinate, coordinate + 1)

    return part_at
