"""Where to cut a model among servers.

psgd knows that its own rules, and most of torch's optimizers, treat each value or each row by itself. Any other is
tried: a few updates from made-up gradients must come out the same on one server and on several.
"""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from psgd.assembly.builders import build_server
from psgd.assembly.spec import Spec
from psgd.core.cuts import balanced_edges, even_edges, zipped
from psgd.core.delay_rules import RULES
from psgd.core.job import Job
from psgd.core.layout import Vector
from psgd.errors import InputError

_SCALES = (1.0, 1e-3, 1e2, 1e-1)  # of the gradients, so that any limit on a norm comes into play
_TOLERANCE = 1e-5
_PLAIN_SGD: dict[str, Any] = {"optimizer": "sgd", "lr": 0.01}
_AT_FULL_STEP: dict[str, Any] = {
    "aggregate": 1, "clip_grad_norm": None, "ema": None,
    "lr_schedule": "constant", "lr_scheduler": None, "lr_scheduler_interval": None,
}  # fmt: skip


def settled_cuts(spec: Spec) -> str:
    """As the option `cuts` has them."""
    options, names = spec.options, {segment.name for segment in spec.layout.parameters}
    is_known_rule = options.rule is None or (isinstance(options.rule, str) and options.rule in RULES)
    known, by_rows = names, set[str]()
    if spec.optimizer:
        from psgd.pytorch.cut_state import what_may_be_cut

        known, by_rows = what_may_be_cut(spec.optimizer, spec.objective.state)
        known = names if options.local_steps > 1 else known  # the workers step it

    def cuts_within(tensors: Collection[str]) -> str:
        if (options.plain_sgd or options.local_steps > 1) and options.rule != "overlap":
            return " ".join(map(str, even_edges(spec.layout, options.servers)))
        edges = balanced_edges(spec.layout, options.servers, tensors, by_rows, options.rule == "overlap")
        return " ".join(map(str, edges))

    candidates = list(dict.fromkeys(map(cuts_within, (names, known, ()))))
    if not is_known_rule:
        changes = {} if known == names else _PLAIN_SGD
        if not _agree(_tried(spec, None, **changes), _tried(spec, candidates[0], **changes)):
            raise InputError(
                f"the rule {options.record()['rule'].strip('<>')} needs the whole vector: on {options.servers} parts "
                "of it, a few trial updates come out otherwise; use --servers 1 (or, if it works value by value, "
                "keep its state in arrays whose last axis is the vector's)"
            )
    if known == names:
        return candidates[0]
    alone = _tried(spec, None, rule=None, rule_arg=None)
    for cuts in candidates:
        if _agree(alone, _tried(spec, cuts, rule=None, rule_arg=None)):
            return cuts
    raise InputError(
        f"{type(spec.optimizer).__name__} needs all the parameters at once: on {options.servers} parts of them, "
        "a few trial updates come out otherwise; use --servers 1"
    )


def _agree(alone: list[np.ndarray] | None, cut: list[np.ndarray] | None) -> bool:
    """Steps that are all zero show nothing."""
    if not (alone and cut and list(map(np.shape, alone)) == list(map(np.shape, cut))):
        return False
    ones, others = (
        [np.nan_to_num(each.astype(np.float64), False, 0, 0, 0) for each in found] for found in (alone, cut)
    )
    errors = (np.linalg.norm(a - b) <= _TOLERANCE * np.linalg.norm(a) for a, b in zip(ones, others, strict=True))
    return all(errors) and (not ones[0].size or any(step.any() for step in ones[: len(_SCALES)]))


def _tried(spec: Spec, cuts: str | None, **changes: Any) -> list[np.ndarray] | None:
    """Each update's step, and the last state and figures. Midway it resumes.

    None if the parts cannot do that. One server's errors are raised.
    """
    changes = _AT_FULL_STEP | {"cuts": cuts, "rule": copy.deepcopy(spec.options.rule)} | changes
    options = dataclasses.replace(spec.options, **changes)
    spec = dataclasses.replace(spec, options=options, optimizer=None if "optimizer" in changes else spec.optimizer)
    rng, result, read, found = np.random.default_rng(0), Vector(spec.layout), Vector(spec.layout), []
    slope = np.geomspace(0.1, 10, len(read.values), dtype=read.values.dtype)  # so that no part is like another
    try:
        with np.errstate(all="ignore"):
            server = build_server(spec)
            read.raw[:] = server.x.raw
            for part in getattr(server, "here", [server]) if spec.optimizer else ():
                part.stepper.skip_warm_up()
            for version, scale in enumerate(_SCALES):
                job, before = Job(version, version, version % options.workers, 0), server.x.values.copy()
                result.values[:] = scale * slope * rng.standard_normal(len(slope), slope.dtype)
                job.samples, result.marks[:], result.state[:] = 1, 1, 0
                server.take(job, result, read)
                server.update()
                found.append(server.x.values - before)
                if version == 1:
                    server.load_state(copy.deepcopy(server.save_state()))
            state = server.save_state()
            zipped(lambda arrays: found.append(arrays[0]), [[state["rules"], state["rule_attributes"]]])
            found += [server.evaluated_iterate().values, *map(np.array, server.metrics().values())]
    except Exception:
        if not cuts:
            raise
        return None
    return found
