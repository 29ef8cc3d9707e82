"""The one vector operation that NumPy cannot do in a single pass."""

import functools
from collections.abc import Callable

import numpy as np

_LONGEST = 1 << 30  # BLAS counts in 32 bits


@functools.cache
def axpy_for(dtype: np.dtype) -> Callable[..., object]:
    # Imported here because it takes longer than all else that a NumPy worker loads.
    from scipy.linalg.blas import get_blas_funcs

    return get_blas_funcs("axpy", dtype=dtype)


def add_scaled(target: np.ndarray, factor: float, source: np.ndarray) -> None:
    """target += factor * source, for contiguous vectors of one dtype."""
    size = len(target)
    if 0 < size <= _LONGEST:
        axpy_for(target.dtype)(source, target, size, factor)
    else:
        for start in range(0, size, _LONGEST):
            add_scaled(target[start : start + _LONGEST], factor, source[start : start + _LONGEST])
