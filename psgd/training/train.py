"""`psgd.train`: options in, a Run out."""

import functools
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from psgd.assembly.probing import take_probe
from psgd.assembly.spec import Plan, make_plan
from psgd.console import say
from psgd.core.coordinator import DIVERGED, FAILED, INTERRUPTED
from psgd.core.objective import Weights
from psgd.errors import Diverged, InputError, Interrupted, RunFailed, WriteFailed
from psgd.host.launch_environment import launched_rank, launched_size, refuse_other_launchers
from psgd.launching.launcher import launch
from psgd.launching.shipping import ship
from psgd.options import declared as config
from psgd.options.resolution import resolve
from psgd.problems.loading import is_torch_problem, load_problem
from psgd.runs.folder import RunFolder
from psgd.runs.run import Run
from psgd.runs.summary_text import summary_text
from psgd.runtimes.outcome import REFUSED, Outcome, weights_to_keep
from psgd.runtimes.simulated import simulate
from psgd.runtimes.watcher import Console
from psgd.training import resuming
from psgd.training.recorder import describe


def train(problem: Any, **options: Any) -> Run:
    """Train a `TorchProblem`, a `Problem`, or one that a name stands for. A torch model then holds the result.

    The keywords are the options of `psgd train --help`, and `optimizer`, `lr_scheduler`,
    `lr_scheduler_interval` and `callback`. Under mpiexec every rank calls this; otherwise it starts its own.

    Raises `InputError` for bad input, and `Diverged` or `RunFailed` for a run that ends badly, which leaves
    the model as it was. Ctrl-C raises a `KeyboardInterrupt`, once the model holds the weights so far.
    """
    return train_as(problem if isinstance(problem, str) else None, problem, options)


def train_as(name: str | None, problem: Any, options: Mapping[str, Any]) -> Run:
    """`name` is what a replay will rebuild the problem from. A sweep passes one that it has built already."""
    under_launcher = _is_under_launcher()
    console = Console(options.get("quiet") is True, options.get("callback"), under_launcher)
    is_unseeded = is_torch_problem(problem) and options.get("seed") is None
    # Under a launcher the folder may look different to each rank, but only rank 0's seed counts.
    if is_unseeded and not resuming.resumes_a_run(options.get("resume"), options.get("out")):
        from psgd.pytorch.continuation import next_seed

        options = {**options, "seed": next_seed(problem.model)}
    if under_launcher:
        from psgd.training.session import Session

        session = Session(console)
        outcome = session.run(problem, options, name, return_weights=name is None)
        plan, weights = getattr(session, "plan", None), session.weights  # a refused run may have no plan
    else:
        plan, outcome, weights = _train_here(problem, options, name, console)
    if plan and weights:
        _hand_back(plan, weights, outcome)
    return _conclude(outcome, weights, options.get("quiet") is True, under_launcher)


def _is_under_launcher() -> bool:
    refuse_other_launchers()
    if (size := launched_size()) is None:
        from psgd.runtimes.mpi.process import PROCESS

        size = PROCESS.size
    return size > 1


def _train_here(
    problem: Any, options: Mapping[str, Any], name: str | None, console: Console
) -> tuple[Plan, Outcome, Weights | None]:
    """The weights are those that the user's model is to hold, if there is one."""
    given = resuming.with_saved_options(config.check(options))
    resolve(given)  # conflicts are refused before the data is read
    problem = load_problem(problem, given)
    resolved = resolve(given, getattr(problem, "defaults", None))
    earlier, before = resuming.earlier_run(resolved), None
    users_model = name is None and is_torch_problem(problem)
    with ExitStack() as cleanup:
        if not (resolved.in_process or (earlier and resuming.adds_nothing(earlier, resolved))):
            # Packed first: checking the problem fetches samples, on which a data set may open its files.
            parcel = ship(problem, name, given | {"callback": None})
            cleanup.callback(os.close, parcel)
        plan = make_plan(problem, name, given)
        console.planned(plan)
        if earlier and users_model:
            before = plan.objective.copy_of_weights()
            cleanup.callback(plan.objective.load, before)
        # It reads all the data, so it is made only where this process needs it.
        description = describe(plan) if earlier or resolved.in_process else {}
        outcome = resuming.take_up(earlier, plan, description, console) if earlier else None
        if outcome is None:
            probe = take_probe(plan)
            if resolved.in_process:
                outcome = simulate(plan, description | {"probe": probe}, console)
            else:
                outcome = launch(plan, parcel, probe, console)
    return plan, outcome, weights_to_keep(outcome, before) if users_model else None


def _hand_back(plan: Plan, weights: Weights, outcome: Outcome) -> None:
    """The user's model, and an optimizer that they built, end as a plain loop would leave them."""
    plan.objective.load(weights)
    if is_torch_problem(plan.problem) and not outcome.is_bad:
        from psgd.pytorch.continuation import remember

        remember(plan.problem.model, plan.options.seed)
    if outcome.optimizer_state:
        from psgd.pytorch.optimizers import load_state

        load_state(plan.options.optimizer, outcome.optimizer_state)


def _conclude(outcome: Outcome, weights: Weights | None, quiet: bool, under_launcher: bool) -> Run:
    run = None
    if outcome.path and outcome.config and outcome.summary:
        run = Run(RunFolder(outcome.path), outcome.config, outcome.summary, is_main=launched_rank() == 0)
        if weights and not run.is_main and not outcome.is_bad:
            run.weights = weights  # this rank may not see the folder
        if run.is_main and not quiet and run.is_whole:
            say(summary_text(run), sys.stdout)
    kind = {REFUSED: InputError, FAILED: RunFailed, DIVERGED: Diverged, INTERRUPTED: Interrupted}.get(outcome.status)
    if kind is None:
        assert run is not None
        return run
    message = outcome.reason or outcome.status
    if kind is Diverged:
        has_stepped = run and run.summary.get("updates")
        advice = (
            "try a smaller --lr or --max-delay" if has_stepped else "no step was made, so check the data and the loss"
        )
        message = f"the run diverged: {message}; {advice}"
    elif kind is Interrupted and not under_launcher:
        sys.excepthook = functools.partial(_exit_as_interrupted, sys.excepthook)
    error = (WriteFailed if outcome.is_disks_fault else kind)(message)
    vars(error).update(run=run, on_every_rank=under_launcher)
    raise error


def _exit_as_interrupted(earlier_hook: Any, kind: type[BaseException], *error: Any) -> None:
    """Python gives the status of a Ctrl-C to an uncaught KeyboardInterrupt itself, and to no subclass."""
    earlier_hook(kind, *error)
    if issubclass(kind, Interrupted) and not hasattr(sys, "ps1"):
        sys.exit(130)
