"""`ema`: an exponential moving average of the weights, as torch's AveragedModel keeps it."""

import numpy as np

from psgd.core.blas import add_scaled
from psgd.core.rule import Rule


class MovingAverage(Rule):
    """a ← decay a + (1 − decay) x after each update, and a ← x after the first. A rule only so that it is saved."""

    def __init__(self, decay: float) -> None:
        self._decay = decay

    def initial_state(self, x: np.ndarray) -> dict[str, np.ndarray]:
        return {"average": x.copy()}

    def add(self, x: np.ndarray, version: int) -> None:
        kept, average = self._decay if version else 0.0, self.state["average"]
        average *= kept
        add_scaled(average, 1 - kept, x)
