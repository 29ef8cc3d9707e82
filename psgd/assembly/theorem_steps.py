"""The schedules that a theorem chooses. Each is settled once, before the run, into the numbers that it needs."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from psgd.core.layout import Vector
from psgd.core.step_sizes import settled, settled_numbers
from psgd.errors import InputError
from psgd.options.declared import Options
from psgd.options.parsing import build_from_spec, positive
from psgd.problems.exact_constants import stated_constants
from psgd.theorems import asynchronous, smg
from psgd.theorems.constants import Constants
from psgd.theorems.estimates import Estimates

if TYPE_CHECKING:
    from psgd.assembly.spec import Plan

CONSISTENT = "--algorithm con or sync"
ONE_COORDINATE = "--algorithm incon --write coordinate"
SHUFFLING = "--algorithm smg"


def analysed_as(options: Options) -> str | None:
    """Which of the papers' three methods a run is, if any."""
    if options.algorithm == "incon":
        return ONE_COORDINATE if options.write == "coordinate" else None
    return {"con": CONSISTENT, "sync": CONSISTENT, "smg": SHUFFLING}.get(options.algorithm)


def constants_of(plan: "Plan") -> Constants:
    """For a run that starts at the problem's present weights."""
    start = Vector(plan.objective.layout)
    plan.objective.pack(start)
    stated = stated_constants(plan.problem, start.parameters.copy())
    return Constants(stated, Estimates(plan.objective, start, plan.options.seed))


def asynchronous_setting(plan: "Plan", constants: Constants, max_delay: int) -> asynchronous.Setting:
    return asynchronous.Setting(
        **{name: constants[name] for name in ("gap", "variance", "smoothness", "coordinate_smoothness")},
        dimension=plan.layout.dimension,
        samples_per_update=plan.options.batch_size * plan.options.aggregate,
        max_delay=max_delay,
    )


def smg_setting(plan: "Plan", constants: Constants, steps_per_epoch: int) -> smg.Setting:
    names = ("sample_smoothness", "sample_gap", "growth_factor", "growth_offset", "initial_grad_norm")
    return smg.Setting(**{name: constants[name] for name in names}, samples=steps_per_epoch, beta=plan.options.beta)


def with_theorem_step(options: Options, given: Mapping[str, Any], plan_for: Callable[[Options], "Plan"]) -> Options:
    """The options with the theorem's `lr`, and a schedule that names its numbers, so none is worked out twice."""
    spec = options.lr_schedule
    name, numbers = spec.partition(":")[0], settled_numbers(spec)
    if given.get("lr") is not None and given["lr"] != numbers.get("lr"):
        raise InputError(f"--lr-schedule {name} chooses the step size itself; leave --lr out")
    method, choose = _THEOREMS[name]
    if analysed_as(options) != method:
        raise InputError(f"--lr-schedule {name} comes from a theorem about {method}, and fits nothing else")
    if not options.plain_sgd:
        raise InputError(f"--lr-schedule {name} is for plain SGD, with no optimizer, momentum or weight decay")
    if not numbers:
        plan = plan_for(dataclasses.replace(options, lr_schedule="constant"))
        numbers = build_from_spec("--lr-schedule", spec, {name: choose}, plan)
        spec = settled(spec, numbers)
    if not numbers["lr"]:
        raise InputError(f"--lr-schedule {options.lr_schedule} gives a step size of 0")
    return dataclasses.replace(options, lr=float(numbers["lr"]), lr_schedule=spec)


def _corollary2(plan: "Plan") -> dict[str, float]:
    return _corollary(plan, "corollary2", asynchronous.corollary2_step)


def _corollary4(plan: "Plan") -> dict[str, float]:
    return _corollary(plan, "corollary4", asynchronous.corollary4_step)


def _corollary(plan: "Plan", name: str, step: Callable[[asynchronous.Setting, int], float]) -> dict[str, float]:
    updates = _length(plan, name)
    if plan.options.max_delay is None:
        raise InputError(f"--lr-schedule {name} needs a bound on the delay; give --max-delay a number")
    setting = asynchronous_setting(plan, constants_of(plan), plan.options.max_delay)
    return {"lr": setting.samples_per_update * step(setting, updates)}


def _theorem4(plan: "Plan", gamma: float | None = None) -> dict[str, float]:
    """Here and in Theorem 6 a minibatch counts as one term of the sum."""
    epochs, steps = _length(plan, "theorem4"), plan.sampler.batches[0]
    if gamma is not None:
        return {"lr": smg.theorem4_step(positive(gamma), steps, epochs)}
    return {"lr": smg.theorem4_best_step(smg_setting(plan, constants_of(plan), steps), epochs)}


def _theorem6(plan: "Plan", c: float | None = None) -> dict[str, float]:
    constants, steps = constants_of(plan), plan.sampler.batches[0]
    if c is None and (constants["kl_exponent"] != 0.5 or constants["kl_constant"] is None):
        raise InputError(
            "--lr-schedule theorem6 needs the c of the KL inequality with exponent 1/2, which is not known for this "
            "problem; give it as theorem6:C"
        )
    first = smg.theorem6_first_step(constants["kl_constant"] if c is None else positive(c), steps)
    cap = smg.cap(smg_setting(plan, constants, steps))
    return {"lr": cap, "knee": first / cap}


def _length(plan: "Plan", name: str) -> int:
    updates = plan.budget.total_updates()
    if updates is None:
        raise InputError(f"--lr-schedule {name} needs the run's length; give --updates or --epochs")
    return updates


_THEOREMS: dict[str, tuple[str, Callable[..., dict[str, float]]]] = {
    "corollary2": (CONSISTENT, _corollary2),
    "corollary4": (ONE_COORDINATE, _corollary4),
    "theorem4": (SHUFFLING, _theorem4),
    "theorem6": (SHUFFLING, _theorem6),
}
