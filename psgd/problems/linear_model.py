"""What logistic regression and least squares share: a loss on each row's prediction a·x, and a penalty."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from psgd.errors import InputError
from psgd.problems import NumpyProblem
from psgd.theorems.eigenvalues import by_power_iteration

_BATCH_SIZE = 32
_POWER_STEPS = 12
_WIDE, _SPARSITY = 50_000, 20  # features, and times those of a batch, from which moving only a batch's pays
_GATHERED_BY_HAND = 512  # rows; for more, scipy's indexing repays its fixed cost


class Rows(NamedTuple):
    features: Any  # a float64 ndarray, or a scipy CSR matrix
    labels: np.ndarray


class LinearModel(NumpyProblem, ABC):
    """f_i(x) = loss(a_i·x, label_i) + penalty(x), with no intercept, from x = 0.

    `loss_gradient` is the loss's derivative by the prediction. It and `penalty_gradient` are elementwise, and take
    arrays or scalars, so that a compiled per-sample loop can call the same functions.
    """

    loss_gradient: Callable[[Any, Any], Any]
    penalty_gradient: Callable[[Any], Any]
    loss_curvature: ClassVar[float]  # the largest second derivative by the prediction
    penalty_curvature: ClassVar[float]

    def __init__(self, train: Rows, test: Rows | None = None) -> None:
        self.features, self.labels = train
        self.test_features: Any = test.features if test else None
        self.test_labels = test.labels if test else None
        self.samples, self.dimension = self.features.shape
        batches = math.ceil(self.samples / _BATCH_SIZE)
        self.defaults = {
            "batch_size": _BATCH_SIZE,
            "lr": self._safe_step(),
            "epochs": min(max(math.ceil(15_000 / batches), 5), 500),
            "eval_samples": "all",
        }

    @abstractmethod
    def mean_loss(self, predictions: np.ndarray, labels: np.ndarray) -> float:
        """Without the penalty."""

    @abstractmethod
    def penalty(self, x: np.ndarray) -> float:
        """The part of each term that does not depend on its row."""

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        return np.zeros(self.dimension)

    def gradient(self, x: np.ndarray, rows: np.ndarray, rng: np.random.Generator, out: np.ndarray) -> float:
        return self._gradient_on(_batch(self.features, rows), x, rows, out)

    def coordinates(self, rows: np.ndarray) -> np.ndarray | None:
        """A penalty moves every coordinate in every step."""
        if isinstance(self.features, np.ndarray) or self.penalty_curvature:
            return None
        is_wide = self.dimension >= max(_WIDE, _SPARSITY * _BATCH_SIZE * self.features.nnz / self.samples)
        return np.unique(_SparseBatch(self.features, rows).columns) if is_wide else None

    def sparse_gradient(
        self, x: np.ndarray, coordinates: np.ndarray, rows: np.ndarray, rng: np.random.Generator, out: np.ndarray
    ) -> float:
        return self._gradient_on(_SparseBatch(self.features, rows).narrowed_to(coordinates), x, rows, out)

    def _gradient_on(self, batch: Any, x: np.ndarray, rows: np.ndarray, out: np.ndarray) -> float:
        predictions, labels = batch @ x, self.labels.take(rows)
        np.add((self.loss_gradient(predictions, labels) / len(rows)) @ batch, self.penalty_gradient(x), out)
        return self.mean_loss(predictions, labels) + self.penalty(x)

    def evaluate(self, x: np.ndarray) -> dict[str, float]:
        return {} if self.test_labels is None else self.test_metrics(self.test_features @ x, self.test_labels)

    def test_metrics(self, predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return {"test_loss": self.mean_loss(predictions, labels)}

    def squared_row_norms(self) -> np.ndarray:
        if isinstance(self.features, np.ndarray):
            return np.einsum("ij,ij->i", self.features, self.features)
        return self.features.power(2) @ np.ones(self.dimension)

    def _safe_step(self) -> float:
        """Half the stability limit at a delay of 18, and small enough for the longest row as a batch."""
        longest = float(self.squared_row_norms().max())
        if not math.isfinite(longest):
            raise InputError("the features are so large that their squares overflow; rescale them")

        def product(vector: np.ndarray) -> np.ndarray:
            """With the mean of a aᵀ. Dividing by a bound on its eigenvalues prevents overflow."""
            return (self.features @ vector / longest) @ self.features / self.samples

        start = np.random.default_rng(0).standard_normal(self.dimension)
        largest = longest and longest * by_power_iteration(product, start, _POWER_STEPS)
        mean, worst = (self.loss_curvature * size + self.penalty_curvature for size in (largest, longest))
        if not mean:
            raise InputError("every feature is 0 in every row, so there is nothing to fit")
        return float(f"{min(0.04 / mean, 0.5 / worst):.2g}")  # rounded, so that all processors agree


def _batch(features: Any, rows: np.ndarray) -> Any:
    if isinstance(features, np.ndarray):
        return features.take(rows, 0)
    return _SparseBatch(features, rows) if len(rows) <= _GATHERED_BY_HAND else features[rows]


class _SparseBatch:
    """A few rows of a CSR matrix, with products from either side, at a fraction of scipy's fixed cost."""

    __array_ufunc__ = None  # makes `array @ batch` call __rmatmul__

    def __init__(self, features: Any, rows: np.ndarray) -> None:
        stops = features.indptr[1:].take(rows)
        counts = stops - features.indptr.take(rows)
        self._owners = np.arange(len(rows)).repeat(counts)
        places = (stops - counts.cumsum()).take(self._owners) + np.arange(len(self._owners))
        self.columns, self._values = features.indices.take(places), features.data.take(places)
        self._height, self._width = len(rows), features.shape[1]

    def narrowed_to(self, columns: np.ndarray) -> "_SparseBatch":
        """These rise, and include all that the batch has."""
        self.columns, self._width = columns.searchsorted(self.columns), len(columns)
        return self

    def __matmul__(self, x: np.ndarray) -> np.ndarray:
        return np.bincount(self._owners, self._values * x.take(self.columns), self._height)

    def __rmatmul__(self, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self.columns, self._values * weights.take(self._owners), self._width)
