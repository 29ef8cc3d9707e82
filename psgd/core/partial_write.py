"""Updates that change only a part of the vector, as in the analysis of inconsistent reads."""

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


def random_block(blocks: Sequence[slice], seed: int) -> Callable[[int], slice]:
    streams = Streams(seed, Purpose.WRITE)
    return lambda version: blocks[int(streams.at(version).integers(len(blocks)))]


def random_coordinate(dimension: int, seed: int) -> Callable[[int], slice]:
    streams = Streams(seed, Purpose.WRITE)

    def part_at(version: int) -> slice:
        coordinate = int(streams.at(version).integers(dimension))
        return slice(coordinate, coordinate + 1)

    return part_at
