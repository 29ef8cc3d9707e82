"""What each theorem says about a case, or which of its assumptions fail."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from psgd.analysis.theory import assumptions as broken
from psgd.analysis.theory.case import Case
from psgd.assembly.theorem_steps import CONSISTENT, ONE_COORDINATE, SHUFFLING
from psgd.theorems import asynchronous, smg

MEAN, LEAST, DISTANCE, PATH = "mean grad_norm^2", "min grad_norm^2", "distance", "path_length"
_MOST_VARYING_STEPS = 20_000_000
_ASYNCHRONOUS_CONSTANTS = ("smoothness", "gap", "variance")
_CAP_CONSTANTS = ("sample_smoothness", "growth_factor")


class Claim(NamedTuple):
    """A theorem gives a `bound` on its `quantity` at the run's end, or a `curve` of them by version, or a `rate`."""

    title: str
    method: str
    says: str
    quantity: str | None
    constants: tuple[str, ...]
    assumptions: Callable[[Case], Iterator[str]]
    bound: Callable[[Case], float] | None = None
    curve: Callable[[Case, np.ndarray], np.ndarray] | None = None
    rate: Callable[[Case], float] | None = None

    def failures(self, case: Case) -> list[str]:
        return list(broken.of_method(case.options, self.method)) or list(dict.fromkeys(self.assumptions(case)))

    def is_estimated(self, case: Case) -> bool:
        return not all(map(case.constants.is_exact, self.constants))

    def final_bound(self, case: Case) -> float | None:
        if self.curve:
            return float(self.curve(case, np.array([case.updates]))[0])
        return self.bound(case) if self.bound else None


def _theorem1(case: Case) -> Iterator[str]:
    yield from broken.of_asynchronous(case)
    setting = case.asynchronous
    if case.power == 0:
        yield from broken.of_cap(case.lr, setting.samples_per_update * asynchronous.theorem1_cap(setting))
    elif (case.updates or 0) > _MOST_VARYING_STEPS:
        yield f"more than {_MOST_VARYING_STEPS:,} varying steps are too many to sum"
    elif case.updates:
        load = asynchronous.theorem1_condition(setting, case.lrs / setting.samples_per_update)
        if not load <= 1 + broken.TOLERANCE:
            yield f"the steps are over the cap: the condition on them comes to {load:.4g}, and must be at most 1"


def _theorem1_curve(case: Case, versions: np.ndarray) -> np.ndarray:
    setting = case.asynchronous
    if case.power == 0:
        sums = asynchronous.constant_sums(case.lr / setting.samples_per_update, versions, setting.max_delay)
        return asynchronous.theorem1_bound(setting, sums)
    sums = asynchronous.running_sums(case.lrs / setting.samples_per_update, setting.max_delay)
    return asynchronous.theorem1_bound(setting, sums)[versions - 1]


def _theorem3(case: Case) -> Iterator[str]:
    yield from broken.of_asynchronous(case)
    yield from broken.of_constant_step(case)
    setting = case.asynchronous
    yield from broken.of_cap(case.lr, setting.samples_per_update * asynchronous.theorem3_cap(setting))


def _theorem3_curve(case: Case, versions: np.ndarray) -> np.ndarray:
    setting = case.asynchronous
    return asynchronous.theorem3_bound(setting, case.lr / setting.samples_per_update, versions)


def _corollary(name: str, title: str, method: str, least_updates: Any, step: Any, bound: Any) -> Claim:
    def assumptions(case: Case) -> Iterator[str]:
        yield from broken.of_asynchronous(case)
        yield from broken.of_constant_step(case)
        setting = case.asynchronous
        if not (setting.variance and setting.gap):
            yield "its step needs a variance and a gap above 0"
        elif case.updates and case.updates < least_updates(setting):
            yield f"at this delay it needs {np.ceil(least_updates(setting)):,.0f} updates, not {case.updates:,}"
        elif case.updates:
            lr = setting.samples_per_update * step(setting, case.updates)
            if not math.isclose(case.lr, lr, rel_tol=broken.TOLERANCE):
                yield f"its lr is {lr:.4g}, not {case.lr:.4g}; see --lr-schedule {name}"

    return Claim(
        title, method, "a bound that is free of the delay, and falls as K^(-1/2)", MEAN, _ASYNCHRONOUS_CONSTANTS,
        assumptions, bound=lambda case: bound(case.asynchronous, case.updates),
    )  # fmt: skip


def _falling_steps(powers: smg.Powers) -> Callable[[Case], Iterator[str]]:
    def assumptions(case: Case) -> Iterator[str]:
        yield from broken.of_smg(case)
        yield from broken.of_cap(case.lr, smg.cap(case.smg))
        yield from broken.of_decay(case, powers)

    return assumptions


def _smg_theorem4(case: Case) -> Iterator[str]:
    yield from broken.of_smg(case)
    if case.options.sampling != "rr" and case.smg.samples > 1:
        yield f"{case.options.sampling} does not reshuffle each epoch; it needs --sampling rr"
    yield from broken.of_cap(case.lr, smg.theorem4_cap(case.smg))
    yield from broken.of_constant_step(case)
    yield from broken.of_length(case)


def _smg_theorem5(case: Case) -> Iterator[str]:
    exponent = case.constants["kl_exponent"]
    yield from _falling_steps(smg.theorem5_powers(exponent) if exponent else smg.THEOREM2_POWERS)(case)
    yield from broken.of_kl(case)


def _smg_theorem6(case: Case) -> Iterator[str]:
    yield from broken.of_smg(case)
    yield from broken.of_cap(case.lr, smg.cap(case.smg))
    yield from broken.of_kl(case)
    exponent, constant = case.constants["kl_exponent"], case.constants["kl_constant"]
    first = case.lr * case.options.theorem_step.get("knee", 0)
    if exponent is not None and (exponent != 0.5 or constant is None):
        yield "it needs the KL inequality with the exponent 1/2 and a known c"
    elif not first:
        yield "the steps are not its capped 1/t; it needs --lr-schedule theorem6"
    elif constant and first * (1 + broken.TOLERANCE) < smg.theorem6_first_step(constant, case.smg.samples):
        yield f"the schedule's c is below the problem's, which is {constant:.4g}"


CLAIMS = {
    "async_theorem1": Claim(
        "Asynchronous Theorem 1", CONSISTENT, "a bound under consistent reads", MEAN, _ASYNCHRONOUS_CONSTANTS,
        _theorem1, curve=_theorem1_curve,
    ),
    "async_corollary2": _corollary(
        "corollary2", "Asynchronous Corollary 2", CONSISTENT,
        asynchronous.corollary2_least_updates, asynchronous.corollary2_step, asynchronous.corollary2_bound,
    ),
    "async_theorem3": Claim(
        "Asynchronous Theorem 3", ONE_COORDINATE, "a bound under inconsistent reads", MEAN,
        (*_ASYNCHRONOUS_CONSTANTS, "coordinate_smoothness"), _theorem3, curve=_theorem3_curve,
    ),
    "async_corollary4": _corollary(
        "corollary4", "Asynchronous Corollary 4", ONE_COORDINATE,
        asynchronous.corollary4_least_updates, asynchronous.corollary4_step, asynchronous.corollary4_bound,
    ),
    "smg_theorem1": Claim(
        "SMG Theorem 1", SHUFFLING, "the loss converges, and the gradients stay bounded", None, _CAP_CONSTANTS,
        _falling_steps(smg.THEOREM1_POWERS),
    ),
    "smg_theorem2": Claim(
        "SMG Theorem 2", SHUFFLING, "the last iterate's gradient tends to 0", None, _CAP_CONSTANTS,
        _falling_steps(smg.THEOREM2_POWERS),
    ),
    "smg_theorem3": Claim(
        "SMG Theorem 3", SHUFFLING, "min grad_norm^2 falls faster than T^(p-1)", LEAST, _CAP_CONSTANTS,
        _falling_steps(smg.THEOREM3_POWERS), rate=lambda case: smg.theorem3_rate(case.power or 0),
    ),
    "smg_theorem4": Claim(
        "SMG Theorem 4", SHUFFLING, "a bound under reshuffling, which falls as T^(-2/3) for one gamma", LEAST,
        (*_CAP_CONSTANTS, "growth_offset", "sample_gap", "initial_grad_norm"), _smg_theorem4,
        curve=lambda case, versions: smg.theorem4_bound(case.smg, case.lr, versions),
    ),
    "smg_theorem5": Claim(
        "SMG Theorem 5", SHUFFLING, "the path has finite length, and ends at a stationary point", PATH, _CAP_CONSTANTS,
        _smg_theorem5, rate=lambda case: 0.0,
    ),
    "smg_theorem6": Claim(
        "SMG Theorem 6", SHUFFLING, "the distance to the minimiser is O(1/T)", DISTANCE, _CAP_CONSTANTS,
        _smg_theorem6, rate=lambda case: smg.THEOREM6_RATE,
    ),
}  # fmt: skip
