"""`psgd.replay`: recompute a run, compare its weights, and name the cause of any difference."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from psgd.assembly.probing import advice_on_hashes
from psgd.assembly.spec import Plan
from psgd.core.fingerprint import differences
from psgd.core.objective import Weights
from psgd.errors import InputError, ReplayMismatch
from psgd.host import provenance
from psgd.host.threads import Threads
from psgd.options import parsing
from psgd.options.declared import PROBLEM_OPTIONS, Options, check, is_object
from psgd.problems.loading import load_problem
from psgd.runs.ledger import checksum
from psgd.runs.run import Run, load_run
from psgd.runtimes.replay import BrokenLedger, Replay

_UNKNOWN_CAUSE = "the problem's code or model.safetensors has changed, or the code is not deterministic"


@dataclasses.dataclass(frozen=True)
class Replayed:
    """A replay that matched. `difference` is the largest, relative to its tensor's largest weight."""

    weights: Weights = dataclasses.field(repr=False)
    updates: int
    identical: bool
    difference: float


def replay(
    run: Run | str | os.PathLike[str],
    problem: Any = None,
    *,
    rtol: float = 0.0,
    data: str | os.PathLike[str] | None = None,
    test_data: str | os.PathLike[str] | None = None,
    rule: Any = None,
    optimizer: Any = None,
) -> Replayed:
    """Make the run's updates again, and raise `ReplayMismatch` unless the weights come out the same.

    Pass what the run folder cannot hold: a `problem` that no name rebuilds, a `rule` that was an object, an
    `optimizer` that is not one of torch's own, or the data's new place.
    """
    run = load_run(run.path if isinstance(run, Run) else run)
    rtol = parsing.checked("--rtol", parsing.not_negative, rtol)
    problem = _problem_of(run, problem, {"data": data, "test_data": test_data})

    def plan_for(recorded: dict[str, Any]) -> Plan:
        plan = Plan(problem, None, _options_of(recorded, rule, optimizer))
        if changed := differences(run.config["model"], plan.layout.describe()):
            raise ReplayMismatch(f"the model has changed, first at {changed[0]}")
        return plan

    engine = Replay(run, plan_for)
    try:
        weights = engine.weights()
    except BrokenLedger as error:
        raise ReplayMismatch(f"{run.folder.ledger} has changed: {error}") from None
    last = run.weights_like(weights).items()
    identical = all(weights[name].tobytes() == saved.tobytes() for name, saved in last)
    worst, name = max((_difference(weights[name], saved), name) for name, saved in last)
    ledger_changed = checksum(run.folder.ledger) != run.summary["ledger_checksum"]
    if not ledger_changed and (identical or (rtol and worst <= rtol)):
        return Replayed(weights, run.summary["updates"], identical, worst)
    causes = [f"{run.folder.ledger} has changed since the run"] * ledger_changed
    if identical:
        raise ReplayMismatch(f"{causes[0]}, although the weights still match")
    causes += dict.fromkeys(_other_causes(run, engine))
    start = "" if engine.first_different_job is None else f", starting at job {engine.first_different_job}"
    raise ReplayMismatch(
        f"the weights differ by up to {worst:.3g} (relative, in {name}){start}: "
        + ("; ".join(causes) or f"{_UNKNOWN_CAUSE}{advice_on_hashes()}")
    )


def _problem_of(run: Run, problem: Any, paths: Mapping[str, Any]) -> Any:
    options = run.config["options"]
    if options["algorithm"] == "hogwild":
        raise InputError(
            "a hogwild run cannot be replayed: its workers read and write at once, and no ledger can say "
            "what each one saw. Use --algorithm incon for inconsistent reads that replay"
        )
    if not run.is_whole:
        raise InputError(f"{run.path} has not ended well (its status is {run.status}); finish it with --resume first")
    problem = run.config["problem"] if problem is None else problem
    if problem is None:
        raise InputError(f"{run.path} trained a Python object; pass it, as in psgd.replay(run, problem)")
    given = {name: options[name] for name in PROBLEM_OPTIONS} if isinstance(problem, str) or callable(problem) else {}
    moved = check(paths)
    return load_problem(problem, given | moved | {"seed": options["seed"]})


def _options_of(recorded: dict[str, Any], rule: Any, optimizer: Any) -> Options:
    if rule is None and (is_object(recorded["rule"]) or is_object(recorded["rule_arg"])):
        raise InputError(f"the run's rule was the object {recorded['rule']}; pass one as psgd.replay(..., rule=)")
    changes: dict[str, Any] = {"callback": None, "lr_scheduler": None}
    if recorded["device"] == "cuda":
        import torch

        changes["device"] = "cuda" if torch.cuda.is_available() else "cpu"  # a mismatch then names the GPU
    if rule is not None:
        changes |= {"rule": rule} | ({} if isinstance(rule, str) or callable(rule) else {"rule_arg": None})
    if is_object(recorded["optimizer"]) or recorded["lr_scheduler"]:
        # Any torch optimizer will do here, since it then follows the run's log.
        changes |= {"optimizer": optimizer or "adam", "lr": 1.0}
    return Options(**recorded | changes)


def _difference(found: np.ndarray, saved: np.ndarray) -> float:
    if found.tobytes() == saved.tobytes():
        return 0.0
    found, saved = found.astype(np.float64), saved.astype(np.float64)
    return float(np.nan_to_num(np.abs(found - saved).max() / (np.abs(saved).max() or 1.0), nan=np.inf))


def _other_causes(run: Run, engine: Replay) -> Iterator[str]:
    plan = engine.plan
    if changed := differences(run.config["data"], plan.objective.fingerprint()):
        source = run.config["options"]["data"]
        yield f"the data has changed ({', '.join(changed)}{f' from {source}' if source else ''})"
    libraries, processor = provenance.libraries(plan), provenance.processor(Threads())
    for stage in engine.stages:
        for library in differences(stage["libraries"], libraries):
            yield f"{library} was {stage['libraries'].get(library)} and is {libraries.get(library)}"
        for rank in stage["ranks"]:
            if rank["processor"] != processor:
                yield f"the run used the processor {rank['processor']} and this is {processor}, so try --rtol"
            if rank.get("device", "cpu") != "cpu":
                yield "the run used a GPU, whose arithmetic is not repeatable, so try --rtol"
