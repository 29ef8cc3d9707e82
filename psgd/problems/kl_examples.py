"""Liang and Xu's three examples of the Kurdyka-Łojasiewicz inequality.

Each is one function of one number, and no sum, so an epoch is one step and there is no shuffling error.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from psgd.problems import NumpyProblem


class KlExample(NumpyProblem, ABC):
    """The infimum is 0 in each."""

    samples = 1
    start: ClassVar[float]
    smoothness: ClassVar[float]
    minimiser: ClassVar[float | None] = None
    kl_constant: ClassVar[float | None] = None  # c in ρ(s) = c √s

    @property
    def defaults(self) -> dict[str, Any]:
        return {"batch_size": 1, "lr": 0.04 / self.smoothness, "epochs": 1000}

    @abstractmethod
    def loss_and_gradient(self, x: np.floating) -> tuple[Any, Any]:
        """The function and its derivative."""

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        return np.array([self.start])

    def gradient(self, x: np.ndarray, rows: np.ndarray, rng: np.random.Generator, out: np.ndarray) -> float:
        loss, out[0] = self.loss_and_gradient(x[0])
        return loss

    def evaluate(self, x: np.ndarray) -> dict[str, float]:
        return {} if self.minimiser is None else {"distance": abs(x[0] - self.minimiser)}

    def fingerprint(self) -> dict[str, Any]:
        return {"function": type(self).__name__}

    def constants(self, x: np.ndarray) -> dict[str, Any]:
        loss, gradient = self.loss_and_gradient(x[0])
        return {
            **dict.fromkeys(("smoothness", "coordinate_smoothness", "sample_smoothness"), self.smoothness),
            **dict.fromkeys(("gap", "sample_gap"), loss),
            **dict.fromkeys(("variance", "growth_offset"), 0.0),
            **({"kl_exponent": 0.5, "kl_constant": self.kl_constant} if self.kl_constant else {}),
            "initial_grad_norm": abs(gradient),
            "growth_factor": 1.0,
            "finite_sum": True,
            "coercive": self.minimiser is not None,
        }


class Square(KlExample):
    """(x − 1)²."""

    start, smoothness, minimiser, kl_constant = 3.0, 2.0, 1.0, 2.0

    def loss_and_gradient(self, x: np.floating) -> tuple[Any, Any]:
        return (x - 1) ** 2, 2 * (x - 1)


class Sine(KlExample):
    """x² + 3 sin²x, which is not convex."""

    start, smoothness, minimiser, kl_constant = 3.0, 8.0, 0.0, 8.0

    def loss_and_gradient(self, x: np.floating) -> tuple[Any, Any]:
        return x**2 + 3 * np.sin(x) ** 2, 2 * x + 3 * np.sin(2 * x)


class Softplus(KlExample):
    """log(1 + e^−x), which has no minimiser."""

    start, smoothness = 0.0, 0.25

    def loss_and_gradient(self, x: np.floating) -> tuple[Any, Any]:
        return np.logaddexp(0.0, -x), -np.exp(-np.logaddexp(0.0, x))
