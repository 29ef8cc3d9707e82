"""The results of Lian, Huang, Li and Liu (2015), as formulas.

A `step` is the paper's γ, which multiplies the *sum* of an update's M gradients, so psgd's `lr` is M γ.
Each bound is on the mean of E|∇f|² over the iterates before the last, weighted by their steps.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Setting:
    gap: float  # Δ
    variance: float  # σ², of one sample's gradient
    smoothness: float  # L, which also stands in for L_T, since it is never smaller
    coordinate_smoothness: float  # L_max
    dimension: int  # d
    samples_per_update: int  # M
    max_delay: int  # T


class StepSums(NamedTuple):
    """What Theorem 1 needs of the steps. Each is a number, or an array with one entry for each length."""

    steps: Any  # Σ γ[k]
    squares: Any  # Σ γ[k]²
    overlaps: Any  # Σ γ[k] Σ_{j=k−T..k−1} γ[j]²


def running_sums(steps: np.ndarray, max_delay: int) -> StepSums:
    """After 1, 2, … of these steps."""
    squares = np.square(steps)
    return StepSums(steps.cumsum(), squares.cumsum(), (steps * _sums_before(squares, max_delay)).cumsum())


def constant_sums(step: float, updates: Any, max_delay: int) -> StepSums:
    """The same for equal steps, however many."""
    early = np.minimum(updates, float(max_delay))  # updates with fewer than T before them
    pairs = early * (early - 1) / 2 + (updates - early) * max_delay
    return StepSums(updates * step, updates * step**2, pairs * step**3)


def _sums_before(values: np.ndarray, count: int) -> np.ndarray:
    """For each place, the sum of the `count` values before it."""
    totals, places = np.concatenate([[0.0], values.cumsum()]), np.arange(len(values))
    return totals[places] - totals[np.maximum(places - count, 0)]


def theorem1_condition(setting: Setting, steps: np.ndarray) -> float:
    """max_k L M γ[k] + 2 L² M² T γ[k] Σ_{j=1..T} γ[k+j], which must be at most 1."""
    scaled = setting.smoothness * setting.samples_per_update * steps
    later = _sums_before(scaled[::-1], setting.max_delay)[::-1]
    return float(np.max(scaled + 2 * setting.max_delay * scaled * later))


def theorem1_cap(setting: Setting) -> float:
    """The largest constant step that meets the condition: 2 / (L M (1 + √(1 + 8T²)))."""
    return 2 / (setting.smoothness * setting.samples_per_update * (1 + math.sqrt(1 + 8 * setting.max_delay**2)))


def theorem1_bound(setting: Setting, sums: StepSums) -> Any:
    """(2Δ + σ² Σ_k (M L γ[k]² + 2 L² M² γ[k] Σ_{j=k−T..k−1} γ[j]²)) / (M Σ γ[k]), for consistent reads."""
    scale = setting.smoothness * setting.samples_per_update
    noise = setting.variance * (scale * sums.squares + 2 * scale**2 * sums.overlaps)
    return (2 * setting.gap + noise) / (setting.samples_per_update * sums.steps)


def corollary2_step(setting: Setting, updates: int) -> float:
    """√(Δ / (M L K σ²)), or the cap 1 / (2 M L (T+2)) where K is too small or σ = 0."""
    scale = setting.smoothness * setting.samples_per_update
    if not setting.gap or updates < corollary2_least_updates(setting):
        return 1 / (2 * scale * (setting.max_delay + 2))
    return math.sqrt(setting.gap / (scale * updates * setting.variance))


def corollary2_least_updates(setting: Setting) -> float:
    """4 M L Δ (T+2)² / σ²."""
    return 4 * _noise_horizon(setting) * (setting.max_delay + 2) ** 2


def corollary2_largest_delay(setting: Setting, updates: int) -> int | None:
    """The same condition solved for T: the largest delay that keeps the linear speedup, if any does."""
    horizon = _noise_horizon(setting)
    return _whole_delay(math.sqrt(updates / (4 * horizon)) - 2) if horizon else None


def corollary2_bound(setting: Setting, updates: int) -> float:
    """4σ √(Δ L / (M K)), which is free of the delay."""
    return 4 * math.sqrt(setting.variance * setting.gap * setting.smoothness / (setting.samples_per_update * updates))


def theorem3_cap(setting: Setting) -> float:
    """The largest step with 2 M² T L_T² (√d + T − 1) γ² / d^1.5 + 2 M L_max γ ≤ 1."""
    delay, dimension, linear = setting.max_delay, setting.dimension, setting.coordinate_smoothness
    square = 2 * delay * setting.smoothness**2 * (math.sqrt(dimension) + delay - 1) / dimension**1.5
    return 1 / (setting.samples_per_update * (linear + math.sqrt(linear**2 + square)))


def theorem3_bound(setting: Setting, step: float, updates: Any) -> Any:
    """2 d Δ / (K M γ) + 2 L_T² T M γ² σ² / d + L_max γ σ², for inconsistent reads and one-coordinate writes."""
    lr, dimension = setting.samples_per_update * step, setting.dimension
    delayed = 2 * setting.smoothness**2 * setting.max_delay * lr / dimension
    noise = (delayed + setting.coordinate_smoothness) * step * setting.variance
    return 2 * dimension * setting.gap / (updates * lr) + noise


def corollary4_step(setting: Setting, updates: int) -> float:
    """√(2 d Δ / (K L_T M σ²)). As in Corollary 2, it is capped at its value for the least K that is allowed."""
    scale, dimension = setting.smoothness * setting.samples_per_update, setting.dimension
    if not setting.gap or updates < corollary4_least_updates(setting):
        return 1 / (scale * math.sqrt(8 + 32 * setting.max_delay**2 / dimension**1.5))
    return math.sqrt(2 * dimension * setting.gap / (updates * scale * setting.variance))


def corollary4_least_updates(setting: Setting) -> float:
    """16 Δ L_T M (d^1.5 + 4T²) / (√d σ²)."""
    return 16 * _noise_horizon(setting) * (setting.dimension + 4 * setting.max_delay**2 / math.sqrt(setting.dimension))


def corollary4_largest_delay(setting: Setting, updates: int) -> int | None:
    horizon, dimension = _noise_horizon(setting), setting.dimension
    spare = updates / (16 * horizon) - dimension if horizon else -1
    return _whole_delay(math.sqrt(spare * math.sqrt(dimension)) / 2) if spare >= 0 else None


def corollary4_bound(setting: Setting, updates: int) -> float:
    """σ √(72 Δ L_T d / (K M))."""
    product = setting.variance * setting.gap * setting.smoothness * setting.dimension
    return math.sqrt(72 * product / (updates * setting.samples_per_update))


def stability_limit(curvature: float, delay: int) -> float:
    """x[k+1] = x[k] − lr curvature x[k−τ] converges exactly when lr is below 2 sin(π / (4τ+2)) / curvature."""
    return 2 * math.sin(math.pi / (4 * delay + 2)) / curvature


def _noise_horizon(setting: Setting) -> float:
    """M L Δ / σ²: the number of updates from which on noise, and not the start, governs the bounds."""
    if not setting.variance:
        return math.inf
    return setting.samples_per_update * setting.smoothness * setting.gap / setting.variance


def _whole_delay(delay: float) -> int | None:
    whole = math.floor(delay + 1e-9)
    return whole if whole >= 0 else None
