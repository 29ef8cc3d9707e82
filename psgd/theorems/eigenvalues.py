"""The largest eigenvalue of a symmetric matrix that is known only by its product with a vector."""

from collections.abc import Callable

import numpy as np

Product = Callable[[np.ndarray], np.ndarray]


def by_power_iteration(product: Product, start: np.ndarray, steps: int, settled: float = 0.0) -> float:
    """Its size, roughly, from a few products that may be inexact. It stops at a relative change of `settled`."""
    direction, size = start, 0.0
    for _ in range(steps):
        image = product(direction)
        before, size = size, float(np.linalg.norm(image))
        if not abs(size - before) > settled * size:
            break
        direction = image / size
    return size


def by_lanczos(product: Product, start: np.ndarray) -> float:
    """To ten digits, from as many exact products as that takes."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    operator = LinearOperator((len(start), len(start)), product, dtype=np.float64)
    return eigsh(operator, 1, which="LA", v0=start, tol=1e-10, return_eigenvectors=False)[0]
