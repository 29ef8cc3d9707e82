"""Rules that soften the harm of a delay τ."""

import numpy as np

from psgd.core.overlap import Overlap
from psgd.core.rule import Arrival, Rule


class StalenessAware(Rule):
    """lr / max(1, τ). Zhang, Gupta, Lian and Liu, 2016."""

    def scale(self, arrival: Arrival) -> float:
        return 1 / max(1, arrival.delay)


class DelayAdaptive(Rule):
    """lr N / max(N, τ), with N workers. Mishchenko, Bach, Even and Woodworth, 2022."""

    def scale(self, arrival: Arrival) -> float:
        return arrival.workers / max(arrival.workers, arrival.delay)


class DelayCompensated(Rule):
    """g ← g + λ g ⊙ g ⊙ (x − x_read), where λ is `strength`. DC-ASGD, by Zheng and others, 2017."""

    needs_read = True

    def __init__(self, strength: float = 0.04) -> None:
        self.strength = float(strength)

    def initial_state(self, x: np.ndarray) -> dict[str, np.ndarray]:
        self._correction = np.empty_like(x)
        return {}

    def correct(self, gradient: np.ndarray, arrival: Arrival) -> None:
        assert arrival.read is not None
        correction = np.subtract(arrival.x, arrival.read, out=self._correction)
        correction *= gradient
        correction *= gradient
        correction *= self.strength
        gradient += correction


RULES: dict[str, type[Rule]] = {
    "overlap": Overlap,
    "staleness-aware": StalenessAware,
    "delay-adaptive": DelayAdaptive,
    "dc-asgd": DelayCompensated,
}
