"""Robust regression as a NumPy objective.

python examples/numpy_objective.py
psgd train examples/numpy_objective.py:Huber --simulate --workers 64 --worker-time exponential:1
"""

from typing import Any, ClassVar

import numpy as np

import psgd


class Huber(psgd.Problem):
    """A linear fit under the Huber loss, with a tenth of the targets far off."""

    defaults: ClassVar[dict[str, Any]] = {"batch_size": 16, "lr": 0.01, "epochs": 10}

    def __init__(self, samples: int = 5000, dimension: int = 20) -> None:
        rng = np.random.default_rng(0)
        self.samples = samples
        self.truth = rng.standard_normal(dimension)
        self.inputs = rng.standard_normal((samples, dimension))
        self.targets = self.inputs @ self.truth + rng.normal(0, np.where(rng.random(samples) < 0.1, 20, 0.1))

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        return np.zeros_like(self.truth)

    def gradient(self, x: np.ndarray, rows: np.ndarray, rng: np.random.Generator, out: np.ndarray) -> float:
        inputs = self.inputs[rows]
        errors = inputs @ x - self.targets[rows]
        slopes = errors.clip(-1, 1)
        out[:] = slopes @ inputs / len(rows)
        return np.mean(slopes * (errors - slopes / 2))

    def evaluate(self, x: np.ndarray) -> dict[str, float]:
        return {"error": float(np.linalg.norm(x - self.truth))}


if __name__ == "__main__":
    run = psgd.train(Huber(), workers=2, max_delay=4)
    if run.is_main:
        print(psgd.replay(run, Huber()))
