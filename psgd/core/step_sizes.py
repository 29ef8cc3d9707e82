"""Step-size schedules. Each gives the factor on `lr`, from the updates and the whole epochs done so far."""

import bisect
import math
from collections.abc import Callable

from psgd.errors import InputError
from psgd.parsing import build_from_spec, positive

Schedule = Callable[[int, int], float]


def _constant(updates: int | None) -> Schedule:
    return lambda version, epoch: 1.0


def _step(updates: int | None, stepsize: float, gamma: float = 0.1) -> Schedule:
    positive(stepsize)
    return lambda version, epoch: gamma ** (version // stepsize)


def _multistep(updates: int | None, *steps: float, gamma: float = 0.1) -> Schedule:
    if not steps:
        raise TypeError
    ordered = sorted(steps)
    return lambda version, epoch: gamma ** bisect.bisect_right(ordered, version)


def _exp(updates: int | None, gamma: float) -> Schedule:
    return lambda version, epoch: gamma**version


def _inv(updates: int | None, gamma: float = 1e-4, power: float = 0.75) -> Schedule:
    return lambda version, epoch: (1 + gamma * version) ** -power


def _poly(updates: int | None, power: float = 1.0) -> Schedule:
    total = _known(updates, "poly")
    return lambda version, epoch: max(0.0, 1 - version / total) ** power


def _sigmoid(updates: int | None, gamma: float, stepsize: float) -> Schedule:
    """Caffe's, with its usual negative gamma written positive: it falls through 1/2 at `stepsize`."""
    return lambda version, epoch: (1 - math.tanh(gamma * (version - stepsize) / 2)) / 2


def _cosine(updates: int | None) -> Schedule:
    total = _known(updates, "cosine")
    return lambda version, epoch: (1 + math.cos(math.pi * min(1.0, version / total))) / 2


def _exponential(updates: int | None, gamma: float) -> Schedule:
    return lambda version, epoch: gamma**epoch


def _power(updates: int | None, p: float) -> Schedule:
    """The shuffling analysis's γ / t^p, with t counting epochs from 1."""
    return lambda version, epoch: (epoch + 1) ** -p


def _known(updates: int | None, name: str) -> int:
    if updates is None:
        raise InputError(f"--lr-schedule {name} needs the run's length; give --updates or --epochs")
    return updates


SCHEDULES: dict[str, Callable[..., Schedule]] = {
    "constant": _constant,
    "fixed": _constant,
    "step": _step,
    "multistep": _multistep,
    "exp": _exp,
    "inv": _inv,
    "poly": _poly,
    "sigmoid": _sigmoid,
    "cosine": _cosine,
    "exponential": _exponential,
    "power": _power,
}


def schedule(spec: str, updates: int | None) -> Schedule:
    """`updates` is the length of the run, where that is known in advance."""
    return build_from_spec("--lr-schedule", spec, SCHEDULES, updates)
