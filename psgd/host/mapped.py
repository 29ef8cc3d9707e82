"""Mapping a file that several processes share, and taking a large array out of it without holding it twice."""

import mmap
from contextlib import suppress

import numpy as np

_AT_ONCE = 1 << 24  # bytes
_ALIGNMENT = 64
_own: list[tuple[int, mmap.mmap, mmap.mmap]] = []  # each file's address, its private mapping, and a shared one


def map_privately(descriptor: int, may_take: bool = False) -> memoryview:
    """A process that writes gets its own copy of that page. If it `may_take`, `moved_out` frees the file's pages."""
    private = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    if may_take and hasattr(mmap, "MADV_REMOVE"):
        _own.append((np.frombuffer(private, np.uint8).ctypes.data, private, mmap.mmap(descriptor, 0)))
    return memoryview(private)


def moved_out(array: np.ndarray) -> np.ndarray:
    """A contiguous, aligned copy. If the array lies in a file that this process may take from, it turns to zeros."""
    raw = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    raw = raw[-raw.ctypes.data % _ALIGNMENT :][: array.nbytes]
    copy, address = raw.view(array.dtype).reshape(array.shape), array.ctypes.data
    homes = [home for home in _own if home[0] <= address < home[0] + len(home[1])]
    if not (homes and array.flags.c_contiguous):
        copy[...] = array
        return copy
    (base, private, shared), source = homes[0], array.reshape(-1).view(np.uint8)
    for start in range(0, len(raw), _AT_ONCE):
        raw[start : start + _AT_ONCE] = part = source[start : start + _AT_ONCE]
        first = -(-(address + start - base) // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (address + start + len(part) - base - first) // mmap.PAGESIZE * mmap.PAGESIZE
        with suppress(OSError):  # a file system may be unable to
            if length > 0:
                shared.madvise(mmap.MADV_REMOVE, first, length)
                private.madvise(mmap.MADV_DONTNEED, first, length)
    return copy
