"""Random streams that depend on the run's seed and a number alone, so that any process can redo a draw."""

import enum
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


class Purpose(enum.IntEnum):
    """Keeps the streams of one seed apart. Saved runs replay only as long as these numbers stay."""

    JOB = 0
    ROWS = 1
    INITIAL = 2
    PARTITION = 3
    EVALUATION = 4
    WRITE = 5
    WORKER_TIME = 6
    DELAY = 7
    WIRE = 8
    LINK = 9
    LOADING = 10


class Streams:
    """Numbered streams from one kept generator: moving Philox's counter is 100 times cheaper than seeding."""

    def __init__(self, seed: int, purpose: Purpose) -> None:
        key = np.random.SeedSequence([seed, purpose]).generate_state(2, np.uint64).tolist()
        self._key = key[0]
        self._counter = [0, 0, 0, 0]
        self._bits = np.random.Philox(0)
        self._generator = np.random.Generator(self._bits)
        self._state = {
            "bit_generator": "Philox",
            "state": {"counter": self._counter, "key": key},
            "buffer": [0, 0, 0, 0],
            "buffer_pos": 4,
            "has_uint32": 0,
            "uinteger": 0,
        }

    def at(self, number: int = 0, lane: int = 0) -> np.random.Generator:
        """The start of a stream. It is valid until the next call."""
        self._counter[2] = lane
        self._counter[3] = number
        self._bits.state = self._state  # type: ignore[assignment]
        return self._generator

    def small_seed(self, number: int) -> int:
        """A seed for generators that use only 32 bits. An odd multiplier keeps the numbers' seeds distinct."""
        return (self._key + number * 0x9E3779B1) & 0xFFFFFFFF


def seed_global_generators(seed: int) -> None:
    """Users' models and augmentations draw from these."""
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """Leave the caller's own random sequences where they were."""
    numpy_state, random_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(random_state)


def fresh_generator(part: Any, seed: int = 0) -> Any:
    """One of the same kind, if `part` is a random generator."""
    if isinstance(part, np.random.Generator):
        return np.random.default_rng(seed)
    if type(part) in (np.random.RandomState, random.Random):
        return type(part)(seed)
    return type(part)(part.device).manual_seed(seed) if hasattr(type(part), "manual_seed") else None  # torch's


def draws(draw: Callable[[int], np.ndarray]) -> Iterator[float]:
    """Scalars without end, drawn in bulk."""
    while True:
        yield from draw(256).tolist()
