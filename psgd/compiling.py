"""Compiling a function with Numba."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """The machine code is kept on disk if there is a place for it, which a cluster's nodes may lack."""
    try:
        return numba.njit(function, cache=True, error_model="numpy", **settings)
    except RuntimeError:
        return numba.njit(function, error_model="numpy", **settings)


def vectorised(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its sums may be reordered to fill the processor's vectors, which one kind of processor always does alike."""
    return compiled(function, fastmath={"reassoc", "contract"}, nogil=True)
