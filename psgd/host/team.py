"""Threads for a server's own passes over a large vector. Each must release the GIL."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

LARGE = 1 << 20  # values in a model whose server gains by threads
_LEAST_PART = 1 << 18  # values; waking a thread takes about as long as a pass over these


class Team:
    def __init__(self) -> None:
        self.size = 1
        self._pool: ThreadPoolExecutor | None = None

    def resize(self, size: int) -> None:
        if self._pool and size != self.size:
            self._pool.shutdown()
            self._pool = None
        self.size = size

    def over[Value](self, values: int, work: Callable[[int, int], Value]) -> list[Value]:
        """`work` gets the start and the end of each part."""
        parts = min(self.size, values // _LEAST_PART)
        if parts < 2:
            return [work(0, values)]
        self._pool = self._pool or ThreadPoolExecutor(self.size - 1)
        own, *others = itertools.pairwise(values * part // parts for part in range(parts + 1))
        futures = [self._pool.submit(work, *span) for span in others]
        return [work(*own), *(future.result() for future in futures)]

    def copy(self, target: np.ndarray, source: np.ndarray) -> None:
        """Of bytes."""
        if self.size == 1:
            target[:] = source
        else:
            targets, sources = target.view(np.int32), source.view(np.int32)
            self.over(len(targets), lambda start, end: np.copyto(targets[start:end], sources[start:end]))


TEAM = Team()  # its size is that of `Threads.use`
