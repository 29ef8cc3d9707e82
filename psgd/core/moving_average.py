"""`ema`: an exponential moving average of the weights, as torch's AveragedModel keeps it."""

from collections.abc import Callable

import numpy as np

from psgd.core.blas import add_scaled
from psgd.core.rule import Rule


class MovingAverage(Rule):
    """a ← decay a + (1 − decay) x after each update, and a ← x after the first. A rule only so that it is saved."""

    def __init__(self, decay: float, adder: Callable[..., None] = add_scaled) -> None:
        self._decay, self._add_scaled = decay, adder

    def initial_state(self, x: np.ndarray) -> dict[str, np.ndarray]:
        return {"average": x.copy()}

    def add(self, x: np.ndarray, version: int) -> None:
        kept, average = self._decay if version else 0.0, self.state["average"]
        average *= kept
        self._add_scaled(average, 1 - kept, x)
