"""Taking a large array out of a file that several processes have mapped, without holding it twice."""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from psgd.host.allocator import allocate

_AT_ONCE = 1 << 24  # bytes
_takeable: list[tuple[range, int, mmap.mmap, mmap.mmap]] = []  # addresses; their file's, and its two mappings


def allow_taking(descriptor: int, private: mmap.mmap, spans: Sequence[slice]) -> None:
    """No other process needs these spans of the file, which this one has mapped as `private`."""
    if hasattr(mmap, "MADV_REMOVE"):
        base, shared = np.frombuffer(private, np.uint8).ctypes.data, mmap.mmap(descriptor, 0)
        _takeable.extend((range(base + span.start, base + span.stop), base, private, shared) for span in spans)


def moved_out(array: np.ndarray) -> np.ndarray:
    """A contiguous, aligned copy. If the array lies in a file that this process may take from, it turns to zeros."""
    raw = allocate(array.nbytes)
    copy, address = raw.view(array.dtype).reshape(array.shape), array.ctypes.data
    homes = [home[1:] for home in _takeable if address in home[0]]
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
