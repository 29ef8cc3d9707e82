"""Linear least squares: f_i(x) = (a_i·x − b_i)² / 2."""

from functools import cached_property
from typing import Any

import numpy as np

from psgd.problems.data.labels import real_labels
from psgd.problems.linear_data import linear_rows
from psgd.problems.linear_model import LinearModel
from psgd.problems.normal_equations import Solution, solve_if_quick


def slope(prediction: Any, label: Any) -> Any:
    return prediction - label


def penalty_gradient(x: Any) -> Any:
    return 0.0 * x


class LeastSquares(LinearModel):
    slope, penalty_gradient = staticmethod(slope), staticmethod(penalty_gradient)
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
        """A subclass may have another minimiser."""
        return solve_if_quick(self.features, self.labels) if type(self) is LeastSquares else None


def least_squares(
    data: str | None = None,
    test_data: str | None = None,
    target: str | None = None,
    header: str | None = None,
    samples: int | None = None,
    dimension: int | None = None,
    noise: float | None = None,
) -> LeastSquares:
    rows = linear_rows(
        lambda table, training: real_labels(table), data=data, test_data=test_data, target=target,
        header=header, samples=samples, dimension=dimension, noise=noise,
    )  # fmt: skip
    return LeastSquares(*rows)
