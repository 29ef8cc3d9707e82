"""`psgd.replay`: recompute a run, compare its weights, and name the cause of any difference."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from psgd.assembly.probing import advice_on_hashes
from psgd.assembly.settling import changes_since, make_spec, problem_of_run, shards_of
from psgd.assembly.spec import Spec
from psgd.core.fingerprint import differences
from psgd.core.objective import Weights
from psgd.errors import InputError, ReplayMismatch
from psgd.host import provenance
from psgd.host.threads import Threads
from psgd.options import parsing
from psgd.options.declared import Options, is_object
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
    _refuse_what_cannot_replay(run, problem, rule)
    problem = problem_of_run(
        run, run.config["problem"] if problem is None else problem, {"data": data, "test_data": test_data}
    )
    shards = shards_of(problem, Options(**run.config["options"]))
    shards = shards and shards.survey_all()
    specs = [
        make_spec(problem, None, _options_of(stage["options"], rule, optimizer), stage.get("settings"), shards)
        for stage in run.stages
    ]
    if changed := changes_since(run.config, specs[-1], "model"):
        raise ReplayMismatch(f"the model has changed, first at {changed[0]}")
    engine = Replay(run, specs)
    try:
        weights = engine.weights()
    except BrokenLedger as error:
        raise ReplayMismatch(f"{run.folder.ledger} has changed: {error}") from None
    pairs = [(name, weights[name], saved) for name, saved in run.weights_like(weights).items()]
    pairs += [
        (f"the average of {name}", own, run.ema_weights.get(name, own * np.nan))
        for name, own in engine.averaged.items()
    ]
    identical = all(own.tobytes() == saved.tobytes() for _, own, saved in pairs)
    worst, name = max((_difference(own, saved), name) for name, own, saved in pairs)
    ledger_changed = checksum(run.folder.ledger) != run.summary["ledger_checksum"]
    if not ledger_changed and (identical or (rtol and worst <= rtol)):
        return Replayed(weights, run.summary["updates"], identical, worst)
    causes = [f"{run.folder.ledger} has changed since the run"] * ledger_changed
    if identical:
        raise ReplayMismatch(f"{causes[0]}, although the weights still match")
    causes += dict.fromkeys(_other_causes(run, specs[-1])) | engine.obstacles
    start = "" if engine.first_different_job is None else f", starting at job {engine.first_different_job}"
    raise ReplayMismatch(
        f"the weights differ by up to {worst:.3g} (relative, in {name}){start}: "
        + ("; ".join(causes) or f"{_UNKNOWN_CAUSE}{advice_on_hashes()}")
    )


def _refuse_what_cannot_replay(run: Run, problem: Any, rule: Any) -> None:
    options = Options(**run.config["options"])
    if options.row.read == "shared":
        raise InputError(
            f"a {options.algorithm} run cannot be replayed: its workers read and write at once, and no ledger can say "
            "what each one saw. Use --algorithm incon for inconsistent reads that replay"
        )
    if not run.is_whole:
        raise InputError(f"{run.path} has not ended well (its status is {run.status}); finish it with --resume first")
    if problem is None and run.config["problem"] is None:
        raise InputError(f"{run.path} trained a Python object; pass it, as in psgd.replay(run, problem)")
    if rule is None and (is_object(options.rule) or is_object(options.rule_arg)):
        raise InputError(f"the run's rule was the object {options.rule}; pass one as psgd.replay(..., rule=)")


def _options_of(recorded: dict[str, Any], rule: Any, optimizer: Any) -> Options:
    """With the objects that the caller has given again."""
    given: dict[str, Any] = {}
    if rule is not None:
        given |= {"rule": rule} | ({} if isinstance(rule, str) or callable(rule) else {"rule_arg": None})
    if optimizer is not None and is_object(recorded["optimizer"]):
        given["optimizer"] = optimizer
    if recorded["device"] == "cuda":
        import torch

        given["device"] = "cuda" if torch.cuda.is_available() else "cpu"  # a mismatch then names the GPU
    return Options(**recorded | given)


def _difference(found: np.ndarray, saved: np.ndarray) -> float:
    if found.tobytes() == saved.tobytes():
        return 0.0
    found, saved = found.astype(np.float64), saved.astype(np.float64)
    return float(np.nan_to_num(np.abs(found - saved).max() / (np.abs(saved).max() or 1.0), nan=np.inf))


def _other_causes(run: Run, spec: Spec) -> Iterator[str]:
    if changed := changes_since(run.config, spec, "data"):
        source = run.config["options"]["data"]
        yield f"the data has changed ({', '.join(changed)}{f' from {source}' if source else ''})"
    libraries, processor = spec.libraries(), provenance.processor(Threads())
    for stage in run.stages:
        for library in differences(stage["libraries"], libraries):
            yield f"{library} was {stage['libraries'].get(library)} and is {libraries.get(library)}"
        for rank in stage["ranks"]:
            if rank["processor"] != processor:
                yield f"the run used the processor {rank['processor']} and this is {processor}, so try --rtol"
            if rank.get("device", "cpu") != "cpu":
                yield "the run used a GPU, whose arithmetic is not repeatable, so try --rtol"
