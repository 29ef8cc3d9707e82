"""`--compile`: whether a run's workers compute by a graph, and what the user is told of that."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from psgd.assembly.spec import Spec
from psgd.core.objective import COMPILED, EAGER, TRACED, Choice, Engine
from psgd.problems.loading import is_torch_problem

_LONG_RUN = 180.0  # seconds of a worker's computing; compiling takes about 20, and mostly saves a tenth or more
_FEW_JOBS = 200  # for each worker; such a run is not even timed
_LONG_SIMULATION = 100_000  # gradients; no clock decides there, so that a seed always gives the same bits

# Runs a step on every rank, and returns all results by rank.
Together = Callable[[Callable[[], Any]], Sequence[Any]]


def choose_here(spec: Spec, engine: Engine, notice: Callable[[str], None]) -> str:
    """For a run in one process. Returns the kind."""
    is_long = (_gradients(spec) or 0) >= _LONG_SIMULATION
    if not (_may_compile(spec) and (spec.options.compile == "on" or is_long)):
        return EAGER
    return _choose(spec, engine, lambda step: [step()], 0, 0, notice, lambda: True, must_pay=False)[0]


def choose_on_ranks(
    spec: Spec, engine: Engine | None, together: Together, rank: int, first: int, notice: Callable[[str], None]
) -> list[str]:
    """Each rank's kind. The `first` worker's rank of each host decides and compiles, and the others use its cache."""
    options, gradients = spec.options, _gradients(spec)
    jobs = (gradients or (math.inf if options.seconds else 0)) / options.workers
    is_short = jobs < _FEW_JOBS or (options.seconds or math.inf) < _LONG_RUN
    if not _may_compile(spec) or (options.compile == "auto" and is_short):
        return [EAGER]

    def is_worth_it() -> bool:
        return options.compile == "on" or bool(engine and jobs * engine.seconds_of_a_job() >= _LONG_RUN)

    return _choose(spec, engine, together, rank, first, notice, is_worth_it, must_pay=options.compile == "auto")


def _may_compile(spec: Spec) -> bool:
    return spec.options.compile != "off" and is_torch_problem(spec.problem)


def _gradients(spec: Spec) -> int | None:
    options, updates = spec.options, spec.budget.total_updates()
    each = sum(spec.feed.batches) if options.local_epochs else options.aggregate * options.local_steps
    return updates and updates * each


def _choose(
    spec: Spec,
    engine: Engine | None,
    together: Together,
    rank: int,
    first: int,
    notice: Callable[[str], None],
    is_worth_it: Callable[[], bool],
    must_pay: bool,
) -> list[str]:
    wanted = together(lambda: rank == first and is_worth_it())
    if not any(wanted):
        return [EAGER]
    if not rank:
        notice("compiling the model, once on each host; --compile off skips that")
    led = together(lambda: engine.choose(COMPILED, must_pay=must_pay) if engine and wanted[rank] else Choice(EAGER))
    follows = engine and rank != first
    followed = together(lambda: engine.choose(led[first].kind, is_proven=True) if engine and follows else led[rank])
    for line in () if rank else _explanations(followed):
        notice(line)
    return [choice.kind for choice in followed]


def _explanations(choices: Iterable[Choice]) -> Iterable[str]:
    ways = {TRACED: "the model's graph runs as it was traced", EAGER: "the model runs under autograd"}
    return dict.fromkeys(f"{ways[kind]}: {why}" for kind, why in choices if why)
