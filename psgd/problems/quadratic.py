"""A diagonal quadratic with additive gradient noise, for which the theory's constants are known exactly."""

import math
from typing import Any, ClassVar

import numpy as np

from psgd.problems import NumpyProblem, check_fits_in_memory


class Quadratic(NumpyProblem):
    """f(x) = Σ eigenvalues[j] x[j]² / 2 from x = 1, with the eigenvalues 1/d, 2/d, …, 1.

    One sample's gradient has Gaussian noise of standard deviation `noise` in each coordinate. The rows hold
    no data; their number only says how long an epoch is.
    """

    defaults: ClassVar[dict[str, Any]] = {"batch_size": 1, "lr": 0.04, "epochs": 10}

    def __init__(self, dimension: int, noise: float, samples: int) -> None:
        check_fits_in_memory(f"--dimension {dimension}", 8 * dimension)
        check_fits_in_memory(f"--samples {samples}", 8 * samples)
        self.eigenvalues = np.arange(1, dimension + 1) / dimension
        self.noise, self.samples = noise, samples

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        return np.ones_like(self.eigenvalues)

    def gradient(self, x: np.ndarray, rows: np.ndarray, rng: np.random.Generator, out: np.ndarray) -> float:
        np.multiply(self.eigenvalues, x, out)
        loss = float(x.dot(out)) / 2
        if self.noise:
            out += rng.normal(0.0, self.noise / math.sqrt(len(rows)), len(out))
        return loss

    def evaluate(self, x: np.ndarray) -> dict[str, float]:
        return {"distance": float(np.linalg.norm(x))}

    def fingerprint(self) -> dict[str, Any]:
        return {"eigenvalues": self.eigenvalues, "noise": self.noise}


def quadratic(dimension: int = 100, noise: float = 0.1, samples: int = 1000) -> Quadratic:
    return Quadratic(dimension, noise, samples)
