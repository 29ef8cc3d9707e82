"""The server's rules for the SMG algorithms. Importing this loads Numba."""

from collections.abc import Mapping

import numba
import numpy as np

from psgd.compiling import compiled
from psgd.core.rule import Rule, Update
from psgd.core.smg import smg_step

scalar_step = numba.njit(inline="always")(smg_step)


@compiled
def _vector_step(
    x: np.ndarray, u: np.ndarray, v: np.ndarray, g: np.ndarray, lr: float, beta: float, share: float
) -> None:
    """One pass over memory, where NumPy would make nine."""
    for j in range(len(x)):
        x[j], u[j] = scalar_step(x[j], u[j], v[j], g[j], lr, beta, share)


class _PathLength(Rule):
    """Measures Σ |x[t] − x[t−1]| over the epochs' last iterates, which the KL analysis proves finite."""

    def __init__(self, dimension: int) -> None:
        self._dimension = dimension

    def initial_state(self, x: np.ndarray) -> dict[str, np.ndarray]:
        self._x = x[: self._dimension]
        return {"epoch_start": self._x.copy(), "path_length": np.zeros(1)}

    def end_epoch(self) -> None:
        start = self.state["epoch_start"]
        start -= self._x
        self.state["path_length"] += np.linalg.norm(start)
        start[:] = self._x

    def figures(self) -> Mapping[str, float]:
        return {"path_length": float(self.state["path_length"][0])}


class ShufflingMomentum(_PathLength):
    """SMG's step, on the server under `async-smg` and within a worker's local epoch."""

    def __init__(self, dimension: int, beta: float) -> None:
        super().__init__(dimension)
        self._beta = beta

    def initial_state(self, x: np.ndarray) -> dict[str, np.ndarray]:
        _vector_step(x[:0], x[:0], x[:0], x[:0], 0.0, 0.0, 0.0)  # loaded now, and not within the first update
        return super().initial_state(x) | {"u": np.zeros_like(x), "v": np.zeros_like(x), "seen": np.zeros(1, np.int64)}

    def step(self, x: np.ndarray, gradient: np.ndarray, update: Update) -> None:
        state = self.state
        state["seen"][0] = seen = int(state["seen"][0]) + update.samples
        _vector_step(x, state["u"], state["v"], gradient, update.lr, self._beta, update.samples / seen)

    def end_epoch(self) -> None:
        super().end_epoch()
        self.begin_epoch(self.state["u"])

    def begin_epoch(self, momentum: np.ndarray) -> None:
        self.state["v"][:] = momentum
        self.state["u"].fill(0)
        self.state["seen"].fill(0)


class MergeEpochs(_PathLength):
    """(x, v) ← the mean of the local epochs' (x, u), by shard size."""

    def step(self, x: np.ndarray, gradient: np.ndarray, update: Update) -> None:
        x[:] = gradient
