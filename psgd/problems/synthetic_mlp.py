"""The synthetic network of Lian, Huang, Li and Liu (2015): a student learns a noisy teacher of its own shape."""

from typing import Any, ClassVar

import numpy as np
from threadpoolctl import threadpool_limits

from psgd.problems import NumpyProblem, check_fits_in_memory
from psgd.problems.dense_net import DenseNet

WIDTHS = (400, 100, 50, 20, 10)
_ROWS_AT_ONCE = 4096


class SyntheticMlp(NumpyProblem):
    """Gaussian inputs and teacher weights, tanh, and the mean squared error. The data ignores the run's seed."""

    defaults: ClassVar[dict[str, Any]] = {"batch_size": 32, "lr": 0.1, "epochs": 1}

    def __init__(self, samples: int, noise: float) -> None:
        check_fits_in_memory(f"--samples {samples}", 4 * samples * (WIDTHS[0] + WIDTHS[-1]))
        self.samples, self.noise = samples, noise
        self._net = DenseNet(WIDTHS)
        rng = np.random.Generator(np.random.SFC64(2015))
        teacher = self._net.initial(rng)
        self.inputs = np.empty((samples, WIDTHS[0]), np.float32)
        self.targets = np.empty((samples, WIDTHS[-1]), np.float32)
        with threadpool_limits(1):  # so that the targets' last bits do not depend on the number of cores
            for start in range(0, samples, _ROWS_AT_ONCE):
                part = slice(start, start + _ROWS_AT_ONCE)
                clean = self._net.predict(teacher, rng.standard_normal(dtype=np.float32, out=self.inputs[part]))
                self.targets[part] = clean + noise * rng.standard_normal(clean.shape)

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        return self._net.initial(rng)

    def gradient(self, x: np.ndarray, rows: np.ndarray, rng: np.random.Generator, out: np.ndarray) -> float:
        activations = self._net.forward(x, self.inputs.take(rows, 0), out)
        error = activations[-1]
        error -= self.targets.take(rows, 0)
        loss = float(np.vdot(error, error)) / error.size
        error *= 2 / error.size
        self._net.backward(activations, error)
        return loss

    def fingerprint(self) -> dict[str, Any]:
        """Not the targets, whose last bits depend on the processor."""
        return {"noise": self.noise, "inputs": self.inputs[-1]}


def synthetic_mlp(samples: int = 463_800, noise: float = 0.1) -> SyntheticMlp:
    return SyntheticMlp(samples, noise)
