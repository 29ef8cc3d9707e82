"""The nonconvex logistic regression of Tran, Nguyen and Tran-Dinh (2021), with labels y of ±1:

f_i(x) = log(1 + exp(−y_i a_i·x)) + (λ/2) Σ_j x_j² / (1 + x_j²)
"""

from typing import Any

import numpy as np

from psgd.problems.data.table import signed_labels
from psgd.problems.linear_data import linear_rows
from psgd.problems.linear_model import LinearModel, Rows

PENALTY_WEIGHT = 0.01


def loss_gradient(prediction: Any, label: Any) -> Any:
    """−y / (1 + exp(y p)), in a form that cannot overflow."""
    return 0.5 * (np.tanh(0.5 * prediction) - label)


def penalty_gradient(x: Any) -> Any:
    return PENALTY_WEIGHT * x / np.square(1.0 + x * x)


class Logistic(LinearModel):
    loss_gradient, penalty_gradient = staticmethod(loss_gradient), staticmethod(penalty_gradient)
    loss_curvature, penalty_curvature = 0.25, PENALTY_WEIGHT

    def mean_loss(self, predictions: np.ndarray, labels: np.ndarray) -> float:
        return float(np.logaddexp(0.0, -labels * predictions).sum()) / len(labels)

    def penalty(self, x: np.ndarray) -> float:
        return PENALTY_WEIGHT / 2 * float(x.dot(x / (1.0 + x * x)))

    def test_metrics(self, predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        accuracy = float(np.mean(_sign(predictions) == labels))
        return super().test_metrics(predictions, labels) | {"test_accuracy": accuracy}


class PlainLogistic(Logistic):
    """λ = 0, so that a batch moves only the coordinates of its features."""

    penalty_gradient, penalty_curvature = staticmethod(lambda x: 0.0 * x), 0.0

    def penalty(self, x: np.ndarray) -> float:
        return 0.0


def _sign(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, 1.0, -1.0)


def logistic(
    data: str | None = None,
    test_data: str | None = None,
    target: str | None = None,
    header: str | None = None,
    samples: int | None = None,
    dimension: int | None = None,
    noise: float | None = None,
    penalty: str | None = None,
) -> Logistic:
    train, *test = linear_rows(signed_labels, data, test_data, target, header, samples, dimension, noise)
    return (PlainLogistic if penalty == "none" else Logistic)(Rows(train.features, _sign(train.labels)), *test)
