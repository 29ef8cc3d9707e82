"""What the theorems are asked about: a problem with options, or a run that has ended."""

import dataclasses
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from psgd.assembly.spec import Plan, make_plan
from psgd.assembly.theorem_steps import asynchronous_setting, constants_of, smg_setting
from psgd.core.fingerprint import differences
from psgd.core.step_sizes import decay_power, schedule
from psgd.errors import InputError
from psgd.options import declared as config
from psgd.options.declared import PROBLEM_OPTIONS, Options
from psgd.options.resolution import resolve
from psgd.problems import BUILT_IN
from psgd.problems.loading import is_torch_problem, load_problem
from psgd.runs.run import Run
from psgd.theorems import asynchronous, smg
from psgd.theorems.constants import Constants

_FOR_A_RUN = ("problem", "data", "test_data")


@dataclasses.dataclass
class Case:
    """`options` are the user's; the plan's may lack the Python objects. Under `smg` an update is an epoch."""

    name: str | None
    plan: Plan
    options: Options
    updates: int | None
    max_delay: int | None
    run: Run | None = None

    @cached_property
    def constants(self) -> Constants:
        return constants_of(self.plan)

    @cached_property
    def asynchronous(self) -> asynchronous.Setting:
        """Without a bound on the delay, only what is free of it may be asked."""
        return asynchronous_setting(self.plan, self.constants, self.max_delay or 0)

    @cached_property
    def smg(self) -> smg.Setting:
        return smg_setting(self.plan, self.constants, self.plan.objective.samples)

    @cached_property
    def kinks(self) -> list[str]:
        """A network's operations that are not smooth."""
        if not is_torch_problem(self.plan.problem):
            return []
        from psgd.analysis.theory.kinks import kinks

        return kinks(self.plan.objective, self.options.batch_size)

    @property
    def power(self) -> float | None:
        """The p of steps that fall as 1 / t^p."""
        return decay_power(self.options.lr_schedule)

    @cached_property
    def lrs(self) -> np.ndarray:
        """Each update's step size, for the asynchronous methods."""
        assert self.updates
        budget = self.plan.budget
        factor = schedule(self.options.lr_schedule, budget.total_updates())
        factors = (factor(at, at * budget.aggregate // budget.jobs_per_epoch) for at in range(self.updates))
        return self.plan.lr * np.fromiter(factors, np.float64, self.updates)


def case_of_problem(problem: Any, options: Mapping[str, Any]) -> Case:
    given = config.check(options)
    resolve(given)  # conflicts are refused before the data is read
    name = problem if isinstance(problem, str) else None
    plan = make_plan(load_problem(problem, given), name, given)
    return Case(name, plan, plan.options, plan.budget.total_updates(), plan.options.max_delay)


@contextmanager
def case_of_run(run: Run, given: Mapping[str, Any]) -> Iterator[Case]:
    """Meanwhile the problem holds the run's first weights. The delay is the largest that the run saw."""
    for name in given:
        if name not in _FOR_A_RUN:
            flag = config.flag_name(name) if name in config.FIELDS else name
            raise InputError(f"a run brings its own options; leave {flag} out")
    if not run.summary.get("updates"):
        raise InputError(f"{run.path} has no updates on record (its status is {run.status})")
    options = Options(**run.config["options"])
    plain: dict[str, Any] = {"lr": options.lr or 1.0, "momentum": None, "weight_decay": None, "device": "cpu"}
    # `for_workers` drops the rule, which may name a file too. The theorems only ask whether there was one.
    plan = Plan(_problem_of(run, given), None, dataclasses.replace(options.for_workers(), **plain))
    objective = plan.objective
    for part, now in (("model", plan.layout.describe()), ("data", objective.fingerprint())):
        if changed := differences(run.config[part], now):
            raise InputError(f"the {part} has changed since {run.path} ran ({', '.join(changed)})")
    own = {name: array.copy() for name, array in objective.weights().items()}
    objective.load(run.initial_weights)
    try:
        yield Case(run.config["problem"], plan, options, run.summary["updates"], run.summary["max_delay_seen"], run)
    finally:
        objective.load(own)


def _problem_of(run: Run, given: Mapping[str, Any]) -> Any:
    options = run.config["options"]
    problem = _built_in_problem(run) if given.get("problem") is None else given["problem"]
    saved = {name: options[name] for name in PROBLEM_OPTIONS} if isinstance(problem, str) or callable(problem) else {}
    moved = config.check({name: path for name, path in given.items() if name != "problem"})
    return load_problem(problem, saved | moved | {"seed": options["seed"]})


def _built_in_problem(run: Run) -> str:
    """The folder may be a stranger's, so only the caller can name code that is not psgd's own."""
    name = run.config["problem"]
    if name is None:
        raise InputError("the run trained a Python object; pass it as problem=problem, or give --problem FILE.py:NAME")
    if name not in BUILT_IN:
        word = shlex.quote(name) if name.isprintable() else "FILE.py:NAME"
        raise InputError(f"the run's problem is not built in; if you trust its code, run it with --problem {word}")
    return name
