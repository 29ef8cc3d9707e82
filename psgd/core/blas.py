"""The one vector operation that NumPy cannot do in a single pass."""

import functools
from collections.abc import Callable

import numpy as np

from psgd.host.team import LARGE, TEAM

LANES = 64  # values; a kernel rounds those that are left over otherwise, so only a multiple keeps a longer run's bits
_LONGEST = 1 << 30  # BLAS counts in 32 bits
# SciPy's BLAS has threads apart from NumPy's, and each set spins after a call, in the other's way. That costs
# milliseconds, so a modest vector goes in pieces that are too short for BLAS to wake its threads.
_UNTHREADED = 1 << 13


@functools.cache
def axpy_for(dtype: np.dtype) -> Callable[..., object]:
    # Imported here because it takes longer than all else that a NumPy worker loads.
    from scipy.linalg.blas import get_blas_funcs

    return get_blas_funcs("axpy", dtype=dtype)


def add_scaled(target: np.ndarray, factor: float, source: np.ndarray) -> None:
    """target += factor * source, for contiguous vectors of one dtype."""
    size = len(target)
    piece = _UNTHREADED if TEAM.size > 1 and size < LARGE else _LONGEST
    if 0 < size <= piece:
        axpy_for(target.dtype)(source, target, size, factor)
    else:
        for start in range(0, size, piece):
            add_scaled(target[start : start + piece], factor, source[start : start + piece])


def add_scaled_in_part(target: np.ndarray, factor: float, source: np.ndarray, tail: int) -> None:
    """As a part of a longer vector, among whose left-over values are the last `tail` of these."""
    end = len(target) - tail
    edge, padded = end // LANES * LANES, np.zeros((2, LANES), target.dtype)
    padded[:, : end - edge] = target[edge:end], source[edge:end]
    for own, other in ((target[:edge], source[:edge]), padded, (target[end:], source[end:])):
        add_scaled(own, factor, other)
    target[edge:end] = padded[0, : end - edge]
