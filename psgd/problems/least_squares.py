"""Linear least squares: f_i(x) = (a_i·x − b_i)² / 2."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from psgd.problems.data.table import real_labels
from psgd.problems.linear_data import linear_rows
from psgd.problems.linear_model import LinearModel

# Within these limits, solving takes about a tenth of a second at most.
_QUICK_DIMENSION, _QUICK_DENSE_PRODUCTS, _QUICK_SPARSE_PRODUCTS = 400, 300_000_000, 10_000_000


class Solution(NamedTuple):
    """Found outright, through the eigenvectors of H = mean a aᵀ, which may be singular."""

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


def loss_gradient(prediction: Any, label: Any) -> Any:
    return prediction - label


def penalty_gradient(x: Any) -> Any:
    return 0.0 * x


class LeastSquares(LinearModel):
    loss_gradient, penalty_gradient = staticmethod(loss_gradient), staticmethod(penalty_gradient)
    loss_curvature, penalty_curvature = 1.0, 0.0

    def mean_loss(self, predictions: np.ndarray, labels: np.ndarray) -> float:
        errors = predictions - labels
        return float(errors.dot(errors)) / (2 * len(labels))

    def penalty(self, x: np.ndarray) -> float:
        return 0.0

    def evaluate(self, x: np.ndarray) -> dict[str, float]:
        return super().evaluate(x) | ({"distance": self._solution.distance(x)} if self._solution else {})

    @cached_property
    def _solution(self) -> Solution | None:
        """Where it is quick to find. A subclass may have another minimiser."""
        products = self.features.size**2 / self.samples  # a sparse matrix's size counts its stored entries
        limit = _QUICK_DENSE_PRODUCTS if isinstance(self.features, np.ndarray) else _QUICK_SPARSE_PRODUCTS
        quick = self.dimension <= _QUICK_DIMENSION and products <= limit
        return solve(self.features, self.labels) if quick and type(self) is LeastSquares else None


def least_squares(
    data: str | None = None,
    test_data: str | None = None,
    target: str | None = None,
    header: str | None = None,
    samples: int | None = None,
    dimension: int | None = None,
    noise: float | None = None,
) -> LeastSquares:
    return LeastSquares(*linear_rows(real_labels, data, test_data, target, header, samples, dimension, noise))
