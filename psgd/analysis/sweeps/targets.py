"""A metric's value for runs to reach, and when a run reaches it."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from psgd.errors import InputError, unknown
from psgd.options import parsing as read

if TYPE_CHECKING:
    import pandas as pd

METRICS = ("loss", "grad_norm", "min_grad_norm", "distance", "test_loss", "test_accuracy")
_finite = read.real("a number", math.isfinite)
_share = read.real("between 0 and 1", lambda number: 0 <= number <= 1)


class Cost(NamedTuple):
    """What a run spent on the way to a target. All are infinite if it did not get there."""

    work: float = math.inf
    epochs: float = math.inf
    updates: float = math.inf
    seconds: float = math.inf


class Target(NamedTuple):
    metric: str
    value: float

    @property
    def rising(self) -> bool:
        return self.metric == "test_accuracy"

    def __str__(self) -> str:
        return f"{self.metric} {'>=' if self.rising else '<='} {self.value:.6g}"

    def cost(self, metrics: "pd.DataFrame") -> Cost:
        """At the first crossing, on a straight line between the evaluations on either side of it.

        `metrics` has a column `work` beside those of metrics.csv.
        """
        if self.metric not in metrics:
            return Cost()
        rows = metrics[[self.metric, "work", "epoch", "version", "seconds"]].dropna().to_numpy(float)
        shortfall = (rows[:, 0] - self.value) * (-1 if self.rising else 1)
        (reached,) = (shortfall <= 0).nonzero()
        if not len(reached):
            return Cost()
        after, before = reached[0], max(0, reached[0] - 1)
        back = shortfall[after] / (shortfall[after] - shortfall[before]) if after else 0.0
        return Cost(*(rows[after, 1:] - back * (rows[after, 1:] - rows[before, 1:])).tolist())


def read_target(given: Any) -> Target:
    """From `{"loss": 0.1}` or `"loss=0.1"`."""
    if isinstance(given, str) and "=" in given:
        given = read.keywords(given)
    if not isinstance(given, Mapping) or len(given) != 1:
        raise InputError(f"a target is one of {', '.join(METRICS)} with its value, such as loss=0.1")
    ((written, value),) = given.items()
    metric = str(written).strip().replace("-", "_")
    if metric not in METRICS:
        raise unknown("target", written, METRICS)
    reader = _share if metric == "test_accuracy" else _finite
    return Target(metric, read.checked(f"the target for {metric}", reader, value))
