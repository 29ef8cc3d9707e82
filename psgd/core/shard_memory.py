"""Under a partition, giving each shard its due weight, however fast its worker is.

The server remembers a moving average m_i of each worker's gradients, and turns worker i's gradient into

    g − m_i + Σ p_j m_j        where p_j is shard j's part of the rows

as SAGA does (Defazio, Bach and Lacoste-Julien, 2014). Once the weights have settled, g − m_i is zero on average for any
worker. What is left is the gradient of all the data's mean, so no worker has to wait for another.
"""

from collections.abc import Sequence

import numpy as np

from psgd.core.blas import add_scaled
from psgd.core.rule import Arrival, Rule

_NEW_PART = 0.3  # of a moving average, for each gradient; near 1, a slow worker's old gradient makes the run swing


class ShardMemory(Rule):
    def __init__(self, shard_sizes: Sequence[int], marks: int) -> None:
        self._marks = marks
        self._parts = np.divide(shard_sizes, sum(shard_sizes)).tolist()

    def initial_state(self, x: np.ndarray, workers: int = 1) -> dict[str, np.ndarray]:
        self._undo: list[tuple[np.ndarray, np.ndarray]] = []
        self._version = -1
        averages = {"of_workers": np.zeros((workers, len(x)), x.dtype), "mean": np.zeros_like(x)}
        return averages | {"marks": np.zeros(self._marks, np.uint8)}

    def correct(self, gradient: np.ndarray, arrival: Arrival) -> None:
        own, mean, part = self.state["of_workers"][arrival.worker], self.state["mean"], self._parts[arrival.worker]
        if arrival.aggregate > 1:
            if arrival.version != self._version:
                self._version, self._undo = (
                    arrival.version,
                    [(array, array.copy()) for array in (mean, self.state["marks"])],
                )
            self._undo.append((own, own.copy()))
        gradient -= own
        add_scaled(own, _NEW_PART, gradient)
        add_scaled(mean, _NEW_PART * part, gradient)
        gradient *= 1 - _NEW_PART * part
        gradient += mean

    def widen(self, marks: np.ndarray) -> None:
        """After `correct`, a result has a gradient wherever any earlier one had."""
        self.state["marks"] |= marks
        marks[:] = self.state["marks"]

    def forget_open_update(self) -> None:
        for array, before in reversed(self._undo):
            array[:] = before
