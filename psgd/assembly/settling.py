"""From a problem and resolved options to a spec. What only the problem can tell is settled here, once."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from psgd.assembly.builders import build_rules, can_steer
from psgd.assembly.cutting import settled_cuts
from psgd.assembly.spec import Spec
from psgd.core.fingerprint import data_changes, differences
from psgd.core.objective import Data, Objective
from psgd.core.partition import partition
from psgd.core.problem import is_sparse, numpy_objective
from psgd.core.sampling import Sampler
from psgd.errors import InputError
from psgd.host.threads import Threads, explicit_threads
from psgd.options.declared import EVAL_SAMPLES, PROBLEM_OPTIONS, Options, check
from psgd.options.resolution import obstacle_to_tables, refuse_conflicts, resolve, travels_whole
from psgd.problems.loading import absolute, is_torch_problem, load_problem
from psgd.runs.run import Run


def options_for(problem: Any, given: Mapping[str, Any]) -> Options:
    """`given` has been through `check`."""
    defaults = getattr(problem, "defaults", None)
    if is_torch_problem(problem):
        defaults = {"algorithm": "auto"} | problem.defaults
    return resolve(given, defaults, getattr(problem, "lr_delay", None))


def shards_of(problem: Any, options: Options) -> Any:
    """The `Shards`, not yet surveyed, of a problem whose workers open their own data."""
    if not (is_torch_problem(problem) and problem.has_own_shards):
        return None
    from psgd.pytorch.shards import Shards

    return Shards(problem, options)


def make_spec(
    problem: Any, name: str | None, options: Options, settings: Mapping[str, Any] | None = None, shards: Any = None
) -> Spec:
    """Options from another spec or from a run's record come out as they went in. `settings` are torch's.

    Without `shards`, this process opens any that the problem has.
    """
    if isinstance(options.rule, str):
        options = dataclasses.replace(options, rule=absolute(options.rule))
    with Threads().restored() as threads:
        if count := explicit_threads(options.threads):  # on a busy host, more would make the trials far slower
            threads.use(count)
        objective, optimizer, options, notices = _with_model(problem, options, settings, shards)
    if options.from_theorem:
        from psgd.assembly import theorem_steps  # it loads SciPy

        theorem_steps.check_fit(options)
    if options.row.is_automatic and options.rule is None:
        # Without steering, the careful choice makes a synchronous round's progress from as many gradients.
        is_steered = can_steer(options, optimizer, objective.state)
        options = dataclasses.replace(options, rule="overlap" if is_steered else "staleness-aware")
    feed = objective.data.feed(functools.partial(_sampler, objective.data, options))
    spec = Spec(problem, name and absolute(name), options, objective, feed, optimizer, tuple(notices))
    if options.eval_samples is None:
        rows = max(options.batch_size, spec.rows_in_run // 20) if options.eval_every == "never" else EVAL_SAMPLES
        options = dataclasses.replace(options, eval_samples=min(rows, EVAL_SAMPLES))
    if options.from_theorem:
        step = theorem_steps.theorem_step(spec)
        options = dataclasses.replace(options, lr=step["lr"], theorem_step=step)
    if options.servers > 1 and options.cuts is None:
        options = dataclasses.replace(options, cuts=settled_cuts(dataclasses.replace(spec, options=options)))
    return dataclasses.replace(spec, options=options)


def check_spec(spec: Spec) -> None:
    """Refuse now what would otherwise fail once ranks have started, or an epoch later."""
    options, times, lengths = spec.options, spec.worker_times(0), spec.feed.lengths
    spec.schedule()
    by_clock_alone = options.simulate and spec.budget.total_updates() is None
    if by_clock_alone and times and not all(next(times(worker)) for worker in range(options.workers)):
        raise InputError("a --worker-time of 0 never moves the virtual clock to --seconds; give --updates or --epochs")
    if (short := spec.feed.short_batch()) and spec.rows_in_run >= min(lengths):
        spec.objective.engine(None).check_batch_size(short)


def checked_spec(problem: Any, given: Mapping[str, Any]) -> Spec:
    """Of a run that is only thought about. `problem` may be a name, and `given` is as `psgd.train` takes it."""
    refuse_conflicts(given := check(given))
    loaded = load_problem(problem, given)
    options = options_for(loaded, given)
    check_spec(spec := make_spec(loaded, problem if isinstance(problem, str) else None, options))
    build_rules(spec)
    return spec


def problem_of_run(run: Run, problem: Any, moved: Mapping[str, Any]) -> Any:
    """`problem`, built as the run built it if it is a name or a function. `moved` has the data's new paths."""
    options, is_built = run.config["options"], not (isinstance(problem, str) or callable(problem))
    saved = {} if is_built else {name: options[name] for name in PROBLEM_OPTIONS}
    return load_problem(problem, saved | check(moved) | {"seed": options["seed"]})


def changes_since(config: Mapping[str, Any], spec: Spec, part: str) -> list[str]:
    """The names under which a run's `model` or `data` differs from this spec's."""
    if part == "model":
        return differences(config[part], spec.layout.describe())
    return data_changes(config[part], spec.objective.data.fingerprint())


def _sampler(data: Data, options: Options) -> Sampler:
    if data.samples < 1:
        raise InputError("the problem has no samples")
    shards = partition(options.partition, data.samples, options.workers, data.labels, options.seed)
    return Sampler(shards, min(options.batch_size, 2**40), options.sampling, options.seed, options.drop_last)


def _with_model(
    problem: Any, options: Options, settings: Mapping[str, Any] | None, shards: Any
) -> tuple[Objective, Any, Options, list[str]]:
    if is_torch_problem(problem):
        from psgd.pytorch.objective import torch_objective

        objective, optimizer, options, notices = torch_objective(problem, options, settings, shards)
    elif options.device != "cpu":
        raise InputError(f"--device {options.device} needs a TorchProblem")
    else:
        optimizer, notices = None, []
        if options.tables is None and is_sparse(problem):
            why = obstacle_to_tables(options) if options.plain_sgd else "only plain SGD moves single coordinates"
            options = dataclasses.replace(options, tables="" if why else "x")
            notices = [travels_whole("x", why)] if why else []
        options = dataclasses.replace(options, tables=options.tables or "")
        objective = numpy_objective(problem, options.batch_size, options.seed, bool(options.tables))
    if isinstance(options.optimizer, str):
        return objective, None, options, notices
    from psgd.pytorch.optimizer_rule import trained_parameters
    from psgd.pytorch.optimizers import plain_lr, users_own

    trained = trained_parameters(objective.state)
    optimizer = optimizer or users_own(options.optimizer, trained, options.lr_scheduler)
    if not options.lr_scheduler and (lr := plain_lr(optimizer, trained)) is not None:
        options = dataclasses.replace(options, optimizer="sgd", lr=lr)  # so that no rank or replay needs the object
    return objective, optimizer, options, notices
