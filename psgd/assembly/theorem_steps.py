"""The schedules that a theorem chooses. Each is settled once, before the run, into the numbers that it needs."""

from collections.abc import Callable, Mapping

from psgd.assembly.spec import Spec
from psgd.core.layout import Vector
from psgd.errors import InputError
from psgd.options.declared import Options
from psgd.options.parsing import build_from_spec, positive
from psgd.problems.exact_constants import stated_constants
from psgd.theorems import asynchronous, smg
from psgd.theorems.constants import Constants
from psgd.theorems.estimates import Estimates

CONSISTENT = "--algorithm con or sync"
ONE_COORDINATE = "--algorithm incon --write coordinate"
SHUFFLING = "--algorithm smg"


def analysed_as(options: Options) -> str | None:
    """Which of the papers' three methods a run is, if any."""
    row = options.row
    if row.read == "blocks":
        return ONE_COORDINATE if options.write == "coordinate" else None
    return CONSISTENT if row.rule == "optimizer" and not row.is_automatic else SHUFFLING if row.is_serial else None


def constants_of(spec: Spec) -> Constants:
    """For a run that starts at the problem's present weights."""
    start = Vector(spec.objective.state.layout)
    spec.objective.state.pack(start)
    stated = stated_constants(spec.problem, start.parameters.copy())
    return Constants(stated, Estimates(spec.objective, start, spec.options.seed))


def asynchronous_setting(spec: Spec, constants: Constants, max_delay: int) -> asynchronous.Setting:
    return asynchronous.Setting(
        **{name: constants[name] for name in ("gap", "variance", "smoothness", "coordinate_smoothness")},
        dimension=spec.layout.dimension,
        samples_per_update=spec.options.batch_size * spec.options.aggregate,
        max_delay=max_delay,
    )


def smg_setting(spec: Spec, constants: Constants, steps_per_epoch: int) -> smg.Setting:
    names = ("sample_smoothness", "sample_gap", "growth_factor", "growth_offset", "initial_grad_norm")
    return smg.Setting(**{name: constants[name] for name in names}, samples=steps_per_epoch, beta=spec.options.beta)


def check_fit(options: Options) -> None:
    name = options.lr_schedule.partition(":")[0]
    method = _THEOREMS[name][0]
    if analysed_as(options) != method:
        raise InputError(f"--lr-schedule {name} comes from a theorem about {method}, and fits nothing else")
    if not options.plain_sgd:
        raise InputError(f"--lr-schedule {name} is for plain SGD, with no optimizer, momentum or weight decay")


def theorem_step(spec: Spec) -> Mapping[str, float]:
    """The numbers that the spec's schedule comes to. Those of an earlier spec or run are not worked out again."""
    options, choosers = spec.options, {name: choose for name, (_, choose) in _THEOREMS.items()}
    numbers = options.theorem_step or build_from_spec("--lr-schedule", options.lr_schedule, choosers, spec)
    if not numbers["lr"]:
        raise InputError(f"--lr-schedule {options.lr_schedule} gives a step size of 0")
    return {key: float(number) for key, number in numbers.items()}


def _corollary2(spec: Spec) -> dict[str, float]:
    return _corollary(spec, "corollary2", asynchronous.corollary2_step)


def _corollary4(spec: Spec) -> dict[str, float]:
    return _corollary(spec, "corollary4", asynchronous.corollary4_step)


def _corollary(spec: Spec, name: str, step: Callable[[asynchronous.Setting, int], float]) -> dict[str, float]:
    updates = _length(spec, name)
    if spec.options.max_delay is None:
        raise InputError(f"--lr-schedule {name} needs a bound on the delay; give --max-delay a number")
    setting = asynchronous_setting(spec, constants_of(spec), spec.options.max_delay)
    return {"lr": setting.samples_per_update * step(setting, updates)}


def _theorem4(spec: Spec, gamma: float | None = None) -> dict[str, float]:
    """Here and in Theorem 6 a minibatch counts as one term of the sum."""
    epochs, steps = _length(spec, "theorem4"), spec.feed.batches[0]
    if gamma is not None:
        return {"lr": smg.theorem4_step(positive(gamma), steps, epochs)}
    return {"lr": smg.theorem4_best_step(smg_setting(spec, constants_of(spec), steps), epochs)}


def _theorem6(spec: Spec, c: float | None = None) -> dict[str, float]:
    constants, steps = constants_of(spec), spec.feed.batches[0]
    if c is None and (constants["kl_exponent"] != 0.5 or constants["kl_constant"] is None):
        raise InputError(
            "--lr-schedule theorem6 needs the c of the KL inequality with exponent 1/2, which is not known for this "
            "problem; give it as theorem6:C"
        )
    first = smg.theorem6_first_step(constants["kl_constant"] if c is None else positive(c), steps)
    cap = smg.cap(smg_setting(spec, constants, steps))
    return {"lr": cap, "knee": first / cap}


def _length(spec: Spec, name: str) -> int:
    updates = spec.budget.total_updates()
    if updates is None:
        raise InputError(f"--lr-schedule {name} needs the run's length; give --updates or --epochs")
    return updates


_THEOREMS: dict[str, tuple[str, Callable[..., dict[str, float]]]] = {
    "corollary2": (CONSISTENT, _corollary2),
    "corollary4": (ONE_COORDINATE, _corollary4),
    "theorem4": (SHUFFLING, _theorem4),
    "theorem6": (SHUFFLING, _theorem6),
}
