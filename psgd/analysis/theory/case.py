"""What the theorems are asked about: a problem with options, or a run that has ended."""

import dataclasses
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from psgd.assembly.settling import changes_since, checked_spec, make_spec, options_for, problem_of_run
from psgd.assembly.spec import Spec
from psgd.assembly.theorem_steps import asynchronous_setting, constants_of, smg_setting
from psgd.core.step_sizes import decay_power
from psgd.errors import InputError
from psgd.options import declared as config
from psgd.options.declared import Options
from psgd.options.resolution import refuse_conflicts
from psgd.problems import BUILT_IN
from psgd.problems.loading import is_torch_problem, load_problem
from psgd.runs.run import Run
from psgd.theorems import asynchronous, smg
from psgd.theorems.constants import Constants

_FOR_A_RUN = ("problem", "data", "test_data")


@dataclasses.dataclass
class Case:
    """Under `smg` an update is an epoch."""

    name: str | None
    spec: Spec
    updates: int | None
    max_delay: int | None
    run: Run | None = None

    @property
    def options(self) -> Options:
        return self.spec.options

    @property
    def lr(self) -> float:
        """1 under an optimizer of the user's, which no theorem covers."""
        return self.options.lr or 1.0

    @cached_property
    def constants(self) -> Constants:
        return constants_of(self.spec)

    @cached_property
    def asynchronous(self) -> asynchronous.Setting:
        """Without a bound on the delay, only what is free of it may be asked."""
        return asynchronous_setting(self.spec, self.constants, self.max_delay or 0)

    @cached_property
    def smg(self) -> smg.Setting:
        return smg_setting(self.spec, self.constants, self.spec.objective.data.samples)

    @cached_property
    def kinks(self) -> list[str]:
        """A network's operations that are not smooth."""
        if not is_torch_problem(self.spec.problem):
            return []
        from psgd.analysis.theory.kinks import kinks

        return kinks(self.spec.objective, self.options.batch_size)

    @property
    def power(self) -> float | None:
        """The p of steps that fall as 1 / t^p."""
        return decay_power(self.options.lr_schedule)

    @cached_property
    def lrs(self) -> np.ndarray:
        """Each update's step size, for the asynchronous methods."""
        assert self.updates
        budget = self.spec.budget
        factor = self.spec.schedule()
        factors = (factor(at, at * budget.aggregate // budget.jobs_per_epoch) for at in range(self.updates))
        return self.lr * np.fromiter(factors, np.float64, self.updates)


def case_of_problem(problem: Any, options: Mapping[str, Any]) -> Case:
    """No theorem covers `auto`, so `con` stands in where that is only the default."""
    refuse_conflicts(given := config.check(options))
    loaded = load_problem(problem, given)
    given = {name: value for name, value in given.items() if name not in config.PROBLEM_OPTIONS} | {"tables": ""}
    if options_for(loaded, given).row.is_automatic:
        given.setdefault("algorithm", "con")
    spec = checked_spec(loaded, given)
    name = problem if isinstance(problem, str) else None
    return Case(name, spec, spec.budget.total_updates(), spec.options.max_delay)


@contextmanager
def case_of_run(run: Run, given: Mapping[str, Any]) -> Iterator[Case]:
    """Meanwhile the problem holds the run's first weights. The delay is the largest that the run saw."""
    for name in given:
        if name not in _FOR_A_RUN:
            flag = config.flag_name(name) if name in config.FIELDS else name
            raise InputError(f"a run brings its own options; leave {flag} out")
    if not run.summary.get("updates"):
        raise InputError(f"{run.path} has no updates on record (its status is {run.status})")
    problem = _built_in_problem(run) if given.get("problem") is None else given["problem"]
    moved = {name: path for name, path in given.items() if name != "problem"}
    spec = make_spec(problem_of_run(run, problem, moved), None, Options(**run.config["options"] | {"tables": ""}))
    for part in ("model", "data"):
        if changed := changes_since(run.config, spec, part):
            raise InputError(f"the {part} has changed since {run.path} ran ({', '.join(changed)})")
    state = spec.objective.state
    own = state.copy_of_weights()
    state.load(run.weights_like(own, initial=True))
    try:
        yield Case(run.config["problem"], spec, run.summary["updates"], run.summary["max_delay_seen"], run)
    finally:
        state.load(own)


def _built_in_problem(run: Run) -> str:
    """The folder may be a stranger's, so only the caller can name code that is not psgd's own."""
    name = run.config["problem"]
    if name is None:
        raise InputError("the run trained a Python object; pass it as problem=problem, or give --problem FILE.py:NAME")
    if name not in BUILT_IN:
        word = shlex.quote(name) if name.isprintable() else "FILE.py:NAME"
        raise InputError(f"the run's problem is not built in; if you trust its code, run it with --problem {word}")
    return name
