"""The constants that the theorems need of a problem: those that it states, and estimates of the rest."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from psgd.errors import InputError, unknown
from psgd.options import parsing as read
from psgd.theorems.estimates import Estimates

_EXPONENT = read.real("above 0 and below 1", lambda number: 0 < number < 1)


class Meaning(NamedTuple):
    symbol: str
    reader: read.Reader
    about: str


MEANINGS = {
    "smoothness": Meaning("L", read.positive, "Lipschitz constant of the mean's gradient"),
    "coordinate_smoothness": Meaning("L_max", read.positive, "the same along one coordinate"),
    "sample_smoothness": Meaning("SMG's L", read.positive, "the same for each sample's term"),
    "variance": Meaning("sigma^2", read.not_negative, "variance of one sample's gradient"),
    "gap": Meaning("Delta", read.not_negative, "first loss minus the least, or more"),
    "sample_gap": Meaning("F0 - f_low", read.not_negative, "first loss minus a floor under every term"),
    "initial_grad_norm": Meaning("sqrt(g0)", read.not_negative, "norm of the first gradient"),
    "growth_factor": Meaning("s1", read.not_negative, "mean |grad f_i|^2 <= s1 |grad F|^2 + s2"),
    "growth_offset": Meaning("s2", read.not_negative, "the same inequality's offset"),
    "kl_exponent": Meaning("theta", _EXPONENT, "KL inequality with rho(s) = c s^(1 - theta)"),
    "kl_constant": Meaning("c", read.positive, "the same inequality's factor"),
    "bounded_variance": Meaning("", read.flag, "one variance holds at every point"),
    "finite_sum": Meaning("", read.flag, "a row's gradient has no randomness of its own"),
    "coercive": Meaning("", read.flag, "the loss grows without bound in every direction"),
}


class Constants:
    """`constants[name]` is estimated on first use unless it was stated, and is None where it cannot be."""

    def __init__(self, stated: Mapping[str, Any], estimates: Estimates) -> None:
        if not isinstance(stated, Mapping):
            raise InputError(f"constants() must return a dict, not {type(stated).__name__}")
        self._stated = {name: _checked(name, value) for name, value in stated.items() if value is not None}
        if "variance" in self._stated:
            self._stated.setdefault("bounded_variance", True)
        self._estimates = estimates

    def is_exact(self, name: str) -> bool:
        return name in self._stated

    def __getitem__(self, name: str) -> Any:
        if name in self._stated:
            return self._stated[name]
        estimate = getattr(self._estimates, name) if hasattr(Estimates, name) else None
        if not isinstance(estimate, float):
            return estimate
        if not math.isfinite(estimate) or (not estimate and MEANINGS[name].reader is read.positive):
            raise InputError(
                f"the problem's {name} is estimated as {estimate} at its first weights, which no theorem can use; "
                "state it in a constants(x) method"
            )
        return float(f"{estimate:.3g}")  # rounded, so that all processors agree


def _checked(name: str, value: Any) -> Any:
    if name not in MEANINGS:
        raise unknown("constant", name, MEANINGS)
    plain = value.item() if isinstance(value, np.generic) else value
    return read.checked(f"the problem's constant {name}", MEANINGS[name].reader, plain)
