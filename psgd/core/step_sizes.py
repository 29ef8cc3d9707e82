"""Step-size schedules. Each gives the factor on `lr`, from the updates and the whole epochs done so far."""

import bisect
import math
from collections.abc import Callable, Mapping

from psgd.errors import InputError
from psgd.options.parsing import build_from_spec, keywords, positive, real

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


def _corollary(updates: int | None, *, lr: float) -> Schedule:
    return _constant(updates)


def _theorem4(updates: int | None, gamma: float | None = None, *, lr: float) -> Schedule:
    return _constant(updates)


def _theorem6(updates: int | None, c: float | None = None, *, lr: float, knee: float) -> Schedule:
    """min(cap, 10c² / (n t)): `lr` is the cap, and `knee` the epoch at which the two meet."""
    return lambda version, epoch: min(1.0, knee / (epoch + 1))


def _known(updates: int | None, name: str) -> int:
    if updates is None:
        raise InputError(f"--lr-schedule {name} needs the run's length; give --updates or --epochs")
    return updates


# These choose `lr` too. Before a run starts, their numbers are written into the spec: see `settled`.
_FROM_THEOREMS: dict[str, Callable[..., Schedule]] = {
    "corollary2": _corollary,
    "corollary4": _corollary,
    "theorem4": _theorem4,
    "theorem6": _theorem6,
}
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
    **_FROM_THEOREMS,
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


def from_theorem(spec: str) -> bool:
    return spec.partition(":")[0] in _FROM_THEOREMS


def settled(spec: str, numbers: Mapping[str, float]) -> str:
    """A theorem's spec followed by the numbers that it came to, `lr` first: `theorem4:0.5,lr=0.01`."""
    name, _, arguments = spec.partition(":")
    words = [arguments, *(f"{key}={float(number)!r}" for key, number in numbers.items())]
    return f"{name}:{','.join(filter(None, words))}"


def settled_numbers(spec: str) -> dict[str, float]:
    """What `settled` added; nothing for any other spec."""
    _, found, rest = spec.partition("lr=")
    if not (found and from_theorem(spec)):
        return {}
    schedule(spec, None)  # refuses a spec that was written by hand, and wrongly
    return keywords([word.strip() for word in (found + rest).split(",") if "=" in word])


def settles(saved: str, spec: str) -> bool:
    """Whether `saved` is what `spec` came to in an earlier run."""
    numbers = settled_numbers(saved)
    return bool(numbers) and settled(spec, numbers) == saved
