"""Step-size schedules. Each gives the factor on `lr`, from the updates and the whole epochs done so far."""

import bisect
import math
from collections.abc import Callable

from psgd.errors import InputError
from psgd.options.parsing import build_from_spec, positive, real

Schedule = Callable[[int, int], float]
_factor = real("a factor of at most 1,000", lambda gamma: gamma <= 1000)  # or it overflows before the run diverges


def _constant(updates: int | None) -> Schedule:
    return lambda version, epoch: 1.0


def _step(updates: int | None, stepsize: float, gamma: float = 0.1) -> Schedule:
    positive(stepsize)
    _factor(gamma)
    return lambda version, epoch: gamma ** (version // stepsize)


def _multistep(updates: int | None, *steps: float, gamma: float = 0.1) -> Schedule:
    if not steps:
        raise TypeError
    _factor(gamma)
    ordered = sorted(steps)
    return lambda version, epoch: gamma ** bisect.bisect_right(ordered, version)


def _exp(updates: int | None, gamma: float) -> Schedule:
    _factor(gamma)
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


def _warmup(updates: int | None, steps: float) -> Schedule:
    positive(steps)
    return lambda version, epoch: min(1.0, (version + 1) / steps)


def _exponential(updates: int | None, gamma: float) -> Schedule:
    _factor(gamma)
    return lambda version, epoch: gamma**epoch


def _power(updates: int | None, p: float) -> Schedule:
    """The shuffling analysis's γ / t^p, with t counting epochs from 1."""
    return lambda version, epoch: (epoch + 1) ** -p


def _theorem4(updates: int | None, gamma: float | None = None) -> Schedule:
    return _constant(updates)


def _theorem6(updates: int | None, c: float | None = None) -> Schedule:
    """Its cap, until `after_knee` takes over."""
    return _constant(updates)


def after_knee(knee: float) -> Schedule:
    """Theorem 6's min(cap, 10c² / (n t)): `lr` is the cap, and `knee` the epoch at which the two meet."""
    return lambda version, epoch: min(1.0, knee / (epoch + 1))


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
    "warmup": _warmup,
    "exponential": _exponential,
    "power": _power,
    "corollary2": _constant,
    "corollary4": _constant,
    "theorem4": _theorem4,
    "theorem6": _theorem6,
}


def schedule(spec: str, updates: int | None) -> Schedule:
    """`updates` is the length of the run, where that is known in advance."""
    return build_from_spec("--lr-schedule", spec, SCHEDULES, updates)


def decay_power(spec: str) -> float | None:
    """The p of a schedule that falls as 1 / t^p: 0 if it is constant, infinite if geometric, and else None."""
    return build_from_spec("--lr-schedule", spec, _POWERS) if spec.partition(":")[0] in _POWERS else None


_POWERS: dict[str, Callable[..., float | None]] = {
    **dict.fromkeys(("constant", "fixed", "corollary2", "corollary4", "theorem4"), lambda *given, **numbers: 0.0),
    **dict.fromkeys(("exp", "exponential"), lambda gamma: math.inf if gamma < 1 else 0.0 if gamma == 1 else None),
    "power": lambda p: float(p),
    "theorem6": lambda *given, **numbers: 1.0,
}
