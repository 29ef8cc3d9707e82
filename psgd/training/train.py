"""`psgd.train`: options in, a Run out."""

import functools
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from psgd.assembly.builders import build_rules
from psgd.assembly.spec import Spec
from psgd.console import say
from psgd.core.coordinator import DIVERGED, FAILED, INTERRUPTED
from psgd.core.objective import Weights
from psgd.errors import Diverged, InputError, Interrupted, RunFailed, WriteFailed
from psgd.host.launch_environment import launched_rank, launched_size, refuse_other_launchers
from psgd.launching.launcher import launch
from psgd.launching.shipping import ship
from psgd.options.declared import check, is_built_scheduler
from psgd.options.resolution import refuse_conflicts
from psgd.problems.loading import is_torch_problem, load_problem
from psgd.runs.folder import RunFolder
from psgd.runs.run import Run
from psgd.runs.summary_text import summary_text
from psgd.runtimes.outcome import REFUSED, Outcome, weights_to_keep
from psgd.training import resuming
from psgd.training.progress import Console
from psgd.training.setup import prepare, train_in_process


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
        from psgd.pytorch.state import next_seed

        options = {**options, "seed": next_seed(problem.model)}
    if under_launcher:
        from psgd.training.session import Session

        session = Session(console)
        outcome = session.run_script(problem, name, options, console)
        spec, weights = getattr(session, "spec", None), session.weights  # a refused run may have no spec
    else:
        spec, outcome, weights = _train_here(problem, name, options, console)
    if spec and weights:
        _hand_back(spec, weights, outcome)
    return _conclude(outcome, weights, options.get("quiet") is True, under_launcher)


def _is_under_launcher() -> bool:
    refuse_other_launchers()
    if (size := launched_size()) is None:
        from psgd.runtimes.mpi.process import PROCESS

        size = PROCESS.size
    return size > 1


def _train_here(
    problem: Any, name: str | None, options: Mapping[str, Any], console: Console
) -> tuple[Spec, Outcome, Weights | None]:
    """The weights are those that the user's model is to hold, if there is one."""
    refuse_conflicts(given := resuming.with_saved_options(check(options)))
    problem, pickled = load_problem(problem, given), []
    with ExitStack() as cleanup:

        def pack() -> None:
            """Before the problem is used: a data set may open its files on the first fetch."""
            objects: dict[str, Any] = {
                key: given[key] for key in ("rule", "rule_arg", "optimizer", "lr_scheduler") if key in given
            }
            pickled.append(ship(problem, name, objects))
            cleanup.callback(os.close, pickled[0])

        spec, config, outcome, before = prepare(problem, name, given, console, pack)
        if before:
            cleanup.callback(spec.objective.state.load, before)
        if pickled:
            build_rules(spec)  # so that a bad one is refused before any rank starts
            outcome = launch("psgd.training.own_rank", spec, pickled[0], config, console)
        outcome = outcome or train_in_process(spec, config, console)
    return spec, outcome, weights_to_keep(outcome, before) if name is None and is_torch_problem(problem) else None


def _hand_back(spec: Spec, weights: Weights, outcome: Outcome) -> None:
    """The user's model, and an optimizer and a scheduler that they built, end as a plain loop would leave them."""
    spec.objective.state.load(weights)
    if is_torch_problem(spec.problem) and not outcome.is_bad:
        from psgd.pytorch.state import remember

        remember(spec.problem.model, spec.options.seed)
    if outcome.optimizer_state:
        from psgd.pytorch.optimizer_rule import load_scheduler
        from psgd.pytorch.optimizers import load_state

        load_state(spec.optimizer, outcome.optimizer_state)
        if is_built_scheduler(spec.options.lr_scheduler):
            load_scheduler(spec.options.lr_scheduler, outcome.optimizer_state["scheduler"])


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
