"""The results of Liang and Xu on the last iterate of shuffling momentum gradient, as formulas.

A `step` is the paper's α, which is psgd's `lr`. Epochs count from 1.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

THEOREM6_RATE = -1.0  # |x[T] − x*| = O(1/T)


@dataclass(frozen=True, kw_only=True)
class Setting:
    samples: int  # n, the steps of an epoch
    beta: float
    sample_smoothness: float  # L, of each term (A1)
    sample_gap: float  # F(x[0]) − f_low (A1)
    growth_factor: float  # s₁ (A2)
    growth_offset: float  # s₂ (A2)
    initial_grad_norm: float  # √g₀


class Powers(NamedTuple):
    """The p for which a theorem covers α[t] = γ / t^p, with γ under the cap."""

    above: float
    up_to: float
    inclusive: bool = True

    def admits(self, power: float) -> bool:
        return self.above < power < self.up_to or (self.inclusive and power == self.up_to)

    def __str__(self) -> str:
        if math.isinf(self.up_to):
            return f"p > {self.above:.3g}"
        return f"{self.above:.3g} < p {'<=' if self.inclusive else '<'} {self.up_to:.3g}"


THEOREM1_POWERS = Powers(1 / 3, math.inf)  # F(x[t]) converges
THEOREM2_POWERS = Powers(1 / 3, 1)  # ∇F(x[t]) → 0
THEOREM3_POWERS = Powers(1 / 3, 1, inclusive=False)


def cap(setting: Setting) -> float:
    """1 / (n L √max(2, 9 (s₁ + β) / (1 − β)))."""
    spread = max(2, 9 * (setting.growth_factor + setting.beta) / (1 - setting.beta))
    return 1 / (setting.samples * setting.sample_smoothness * math.sqrt(spread))


def theorem3_rate(power: float) -> float:
    """min |∇F|² = o(T^−(1−p))."""
    return power - 1


def theorem4_step(gamma: float, samples: int, epochs: Any) -> Any:
    """γ / (n^(2/3) T^(1/3))."""
    return gamma / (samples ** (2 / 3) * epochs ** (1 / 3))


def theorem4_cap(setting: Setting) -> float:
    """T ≥ 54 √2 n γ³ L³ ((s₁+2) / (1−β))^1.5 as a limit on the step, from which T cancels."""
    spread = 18 * (setting.growth_factor + 2) / (1 - setting.beta)
    return 1 / (setting.samples * setting.sample_smoothness * math.sqrt(spread))


def theorem4_bound(setting: Setting, step: float, epochs: Any) -> Any:
    """(6C/γ + 36 L² γ² s₂ / (1−β)) / (n^(1/3) T^(2/3)), on the least E|∇F(x[t])|² of t = 1..T under RR."""
    start, noise = _theorem4_terms(setting)
    gamma = step / theorem4_step(1.0, setting.samples, epochs)
    return (start / gamma + noise * gamma**2) / (setting.samples ** (1 / 3) * epochs ** (2 / 3))


def theorem4_best_step(setting: Setting, epochs: int) -> float:
    """The admissible step with the least bound."""
    start, noise = _theorem4_terms(setting)
    gamma = (start / (2 * noise)) ** (1 / 3) if start and noise else math.inf
    return min(theorem4_step(gamma, setting.samples, epochs), theorem4_cap(setting))


def _theorem4_terms(setting: Setting) -> tuple[float, float]:
    """6C and 36 L² s₂ / (1−β)."""
    smoothness, beta, first = setting.sample_smoothness, setting.beta, setting.initial_grad_norm**2
    drift = (setting.growth_factor * first + setting.growth_offset) / smoothness**2  # D
    start = (
        2 * setting.sample_gap
        + (1 + 2 * beta) * smoothness * drift / (2 * (1 - beta))
        + 3 * beta * first / (2 * (1 - beta) * smoothness)
    )
    return 6 * start, 36 * smoothness**2 * setting.growth_offset / (1 - beta)


def theorem5_powers(kl_exponent: float) -> Powers:
    """The path has finite length for (1+θ) / (1+3θ) < p ≤ 1."""
    return Powers((1 + kl_exponent) / (1 + 3 * kl_exponent), 1)


def theorem6_first_step(kl_constant: float, samples: int) -> float:
    """α[t] = 10 c² / (n t) at t = 1. Early steps break the cap, so a run takes the smaller of the two."""
    return 10 * kl_constant**2 / samples


def kl_constant_of_strong_convexity(least_curvature: float) -> float:
    """c = √(2/μ), with the exponent 1/2. It holds for a PL objective too."""
    return math.sqrt(2 / least_curvature)
