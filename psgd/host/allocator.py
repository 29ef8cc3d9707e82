"""Aligned memory, and keeping freed memory between jobs.

A gradient frees all its activations at once. glibc then returns them to the kernel, and the next gradient
faults every page in again, which takes up to a tenth of a convolutional net's time.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

# Vectorised kernels round differently at different alignments, which would break exact replay.
ALIGNMENT = 64
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's codes
_LARGEST_FROM_HEAP = 32 << 20  # as far as glibc raises it by itself


def allocate(nbytes: int) -> np.ndarray:
    """Zeroed bytes that start on an aligned address."""
    raw = np.zeros(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes]


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_FROM_HEAP)
