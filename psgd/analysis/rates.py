"""Rates of convergence, as slopes on logarithmic axes."""

import math

import numpy as np
from numpy.typing import ArrayLike


def fit_rate(x: ArrayLike, y: ArrayLike) -> float:
    """The p of the best fit y ≈ C x^p, over the points where both are positive and finite; NaN without two."""
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.log(np.array([x, y], np.float64))
    log_x, log_y = logs[:, np.isfinite(logs).all(axis=0)]
    if len(np.unique(log_x)) < 2:
        return math.nan
    log_x -= log_x.mean()
    return float(log_x @ (log_y - log_y.mean()) / (log_x @ log_x))
