"""Linear least squares: f_i(x) = (a_i·x − b_i)² / 2."""

from typing import Any

import numpy as np

from psgd.problems.data.labels import real_labels
from psgd.problems.linear_data import linear_rows
from psgd.problems.linear_model import LinearModel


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
