"""Least squares solved outright, through the eigenvectors of H = mean a aᵀ, which may be singular."""

from typing import Any, NamedTuple

import numpy as np

# Within these limits, solving takes about a tenth of a second at most.
_QUICK_DIMENSION, _QUICK_DENSE_PRODUCTS, _QUICK_SPARSE_PRODUCTS = 400, 300_000_000, 10_000_000


class Solution(NamedTuple):
    curvatures: np.ndarray  # the positive eigenvalues of H, rising
    axes: np.ndarray  # their eigenvectors, as columns
    minimiser: np.ndarray  # the shortest one

    def distance(self, x: np.ndarray) -> float:
        """To the nearest minimiser: a move that H does not see leads to another one."""
        return float(np.linalg.norm((x - self.minimiser) @ self.axes))


def mean_outer_product(features: Any, weights: np.ndarray | None = None) -> np.ndarray:
    """The mean of weight × a aᵀ over the rows, as a dense matrix."""
    if isinstance(features, np.ndarray):
        return (features.T if weights is None else features.T * weights) @ features / len(features)
    weighted = features if weights is None else features.multiply(weights[:, None]).tocsr()
    return (weighted.T @ features).toarray() / features.shape[0]


def solve(features: Any, labels: np.ndarray) -> Solution:
    curvatures, axes = np.linalg.eigh(mean_outer_product(features))
    kept = curvatures > curvatures[-1] * len(curvatures) * 8 * np.finfo(np.float64).eps
    curvatures, axes = curvatures[kept], axes[:, kept]
    return Solution(curvatures, axes, axes @ ((labels @ features / len(labels)) @ axes / curvatures))


def solve_if_quick(features: Any, labels: np.ndarray) -> Solution | None:
    products = features.size**2 / len(labels)  # a sparse matrix's size counts its stored entries
    limit = _QUICK_DENSE_PRODUCTS if isinstance(features, np.ndarray) else _QUICK_SPARSE_PRODUCTS
    quick = features.shape[1] <= _QUICK_DIMENSION and products <= limit
    return solve(features, labels) if quick else None
