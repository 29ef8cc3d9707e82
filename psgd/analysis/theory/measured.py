"""A run's side of the comparison: the quantities that the theorems speak of, and their fitted rates."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psgd.analysis.sweeps.cell_results import WORSENED, outcome_of
from psgd.analysis.theory.case import Case
from psgd.analysis.theory.claims import DISTANCE, LEAST, MEAN, PATH, Claim
from psgd.core.coordinator import FINISHED

_FEWEST_POINTS = 3


class Measured:
    """`series` holds each quantity at `versions`, the evaluations after the first."""

    def __init__(self, case: Case) -> None:
        assert case.run is not None
        self._case, self._metrics = case, case.run.metrics
        metrics = self._metrics
        versions, squares = metrics.version.to_numpy(), np.square(metrics.grad_norm.to_numpy(np.float64))
        self.versions = versions[1:]
        self.series = {"grad_norm^2": squares[1:], LEAST: np.fmin.accumulate(squares[1:])}
        if not case.options.shuffling_momentum:
            self.series[MEAN] = _running_mean(versions, squares, metrics.lr.to_numpy(np.float64))
        self.series |= {name: metrics[name].to_numpy(np.float64)[1:] for name in (DISTANCE, PATH) if name in metrics}

    def last(self, quantity: str | None) -> float | None:
        return float(self.series[quantity][-1]) if quantity in self.series and len(self.versions) else None

    def rates(self, holding: Mapping[str, Claim]) -> dict[str, dict[str, Any]]:
        """Each quantity's slope, beside that of a theorem that holds, or of its bound over the same versions."""
        late = self._late()
        versions = self.versions[late]
        rates: dict[str, dict[str, Any]] = {}
        for quantity, values in self.series.items():
            fitted = fit_rate(versions, values[late]) if len(versions) >= _FEWEST_POINTS else None
            rates[quantity] = {"fitted": fitted, "predicted": None, "theorem": None}
        for name, claim in holding.items():
            if claim.quantity in rates and claim.rate:
                rates[claim.quantity] |= {"predicted": claim.rate(self._case), "theorem": name}
            elif claim.quantity in rates and claim.curve:
                predicted = fit_rate(versions, claim.curve(self._case, versions))
                rates[claim.quantity] |= {"predicted": predicted, "theorem": name}
        return rates

    def notes(self) -> Iterator[str]:
        case, late = self._case, self.versions[self._late()]
        assert case.run is not None and case.updates is not None
        if case.run.status != FINISHED:
            yield f"The run's status is {case.run.status}."
        if outcome_of(case.run.summary) == WORSENED:
            yield f"The run worsened: {case.run.summary.get('reason')}."
        yield "The bounds are on expectations, and one run may lie above them."
        if len(late) >= _FEWEST_POINTS:
            yield f"Rates are slopes on logarithmic axes, from version {late[0]:,} to {late[-1]:,}."
        else:
            yield f"A rate needs {_FEWEST_POINTS} evaluations in the last nine tenths of the run; see --eval-every."
        if self._knee() >= case.updates:
            yield f"The step stays at the cap until epoch {self._knee():,.0f}, so the 1/T rate cannot show yet."
        if MEAN in self.series and len(self.versions) < case.updates:
            yield f"The mean rests on {len(self._metrics):,} evaluations and misses fast falls; see --eval-every."
        rows, samples = case.options.eval_samples, case.spec.objective.data.samples
        if isinstance(rows, int) and rows < samples:
            yield f"grad_norm is that of {rows:,} of the {samples:,} rows; see --eval-samples."

    def _knee(self) -> float:
        return self._case.options.theorem_step.get("knee", 0)

    def _late(self) -> np.ndarray:
        """The rates are asymptotic, so they are fitted on the last decade, and after any epochs at the cap."""
        late = self.versions >= self.versions.max(initial=0) / 10
        past_knee = late & (self.versions >= self._knee())
        return past_knee if past_knee.sum() >= _FEWEST_POINTS else late


def _running_mean(versions: np.ndarray, squares: np.ndarray, lrs: np.ndarray) -> np.ndarray:
    """Σ lr |∇f|² / Σ lr over the versions before each evaluation."""
    with np.errstate(all="ignore"):
        return _sums_between(versions, lrs * squares).cumsum() / _sums_between(versions, lrs).cumsum()


def _sums_between(versions: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A version without an evaluation takes the next one's value.

    Interpolating would spread the first gradient, which is often gone in a few updates, over a whole epoch.
    """
    return values[:-1] + (np.diff(versions) - 1) * values[1:]


def fit_rate(x: ArrayLike, y: ArrayLike) -> float:
    """The p of the best fit y ≈ C x^p, over the points where both are positive and finite; NaN without two."""
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.log(np.array([x, y], np.float64))
    log_x, log_y = logs[:, np.isfinite(logs).all(axis=0)]
    if len(np.unique(log_x)) < 2:
        return math.nan
    log_x -= log_x.mean()
    return float(log_x @ (log_y - log_y.mean()) / (log_x @ log_x))
