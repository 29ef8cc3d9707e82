"""One seeded job at the first weights, to tell whether two processes, or two days, compute the same function.

It sees whatever a job depends on: the loss, the layers, the collate_fn, a global variable, Python's string hashes.
"""

import math
import os
from typing import Any

import numpy as np

from psgd.assembly.spec import Spec
from psgd.core.fingerprint import digest
from psgd.core.layout import Vector
from psgd.core.sampling import evaluation_rows
from psgd.core.worker import trial_worker
from psgd.host import provenance
from psgd.host.threads import Threads

Probe = dict[str, Any]  # as config.json has it

_LARGE_MODEL = 5_000_000  # weights; such a one gets few rows and more threads
_MOST_ROWS = 256
_SAME_MACHINE, _OTHER_MACHINE = 1e-4, 5e-2  # relative differences that rounding may cause
_AT_ONCE = 1 << 12


def take_probe(spec: Spec, stream: int = 0) -> Probe | None:
    """At the problem's present weights. None if the job fails here, which a worker will then report."""
    objective, seed = spec.objective, spec.options.seed
    is_large = sum(array.size for array in objective.state.weights_for_workers().values()) > _LARGE_MODEL
    rows = evaluation_rows(objective.data.samples, min(spec.options.batch_size, 2 if is_large else _MOST_ROWS), seed)
    with Threads().restored() as threads:
        threads.use(4 if is_large else 1)
        try:
            with trial_worker(objective, rows, seed) as worker:
                _, loss = worker.compute(stream, 0, 0)
        except Exception:
            return None
        metrics = {"loss": loss, **_sketch(worker.result)}
    libraries = provenance.versions(["numpy", *["torch"] * bool(objective.settings)])
    machine = [provenance.processor_model(), libraries["numpy"], objective.settings]
    machine += [libraries["torch"]] if objective.settings else []
    return metrics | {"machine": digest(machine)} if math.isfinite(loss) else None


def computes_otherwise(spec: Spec, expected: Probe | None) -> str | None:
    """How this process's probe differs from that one, where that proves another function."""
    return None if expected is None else difference_between(spec, take_probe(spec), expected)


def difference_between(spec: Spec, found: Probe | None, expected: Probe | None) -> str | None:
    """As `computes_otherwise`, where this process has just `found` its own."""
    if expected is None or found is None:
        return None
    is_same_machine = found["machine"] == expected["machine"]
    if _agree(found, expected, _SAME_MACHINE if is_same_machine else _OTHER_MACHINE):
        return None
    # A generator of the user's own never repeats itself, and another machine may draw other numbers from a seed.
    if not _agree(take_probe(spec, stream=0 if is_same_machine else 1), found, _SAME_MACHINE):
        return None
    if not math.isclose(found["loss"], expected["loss"], rel_tol=_SAME_MACHINE):
        return f"a trial batch has the loss {found['loss']:.6g} in place of {expected['loss']:.6g}"
    return "a trial batch has another gradient"


def advice_on_hashes() -> str:
    if os.environ.get("PYTHONHASHSEED", "random").isdecimal():
        return ""
    return ". If your code uses hash() or the order of a set of strings, start Python with PYTHONHASHSEED=0"


def _agree(found: Probe | None, expected: Probe, tolerance: float) -> bool:
    scales = {"loss": abs(expected["loss"]), "grad_norm": expected["grad_norm"], "projection": expected["grad_norm"]}
    return bool(found and all(abs(found[name] - expected[name]) <= tolerance * size for name, size in scales.items()))


def _sketch(result: Vector) -> dict[str, float]:
    """Its norm, and its product with a fixed vector that has no period, so that moved entries show."""
    squares = projection = 0.0
    parts = [rows.values.reshape(-1) for rows in result.rows]
    gradient = np.concatenate([result.parameters, *parts]) if parts else result.parameters
    for start in range(0, len(gradient), _AT_ONCE):
        part = gradient[start : start + _AT_ONCE].astype(np.float64)
        squares += float(part @ part)
        projection += float(part @ _WAVE[: len(part)]) * math.cos(start)
    return {"grad_norm": math.sqrt(squares), "projection": projection}


_WAVE = np.cos(np.arange(_AT_ONCE) ** 2.0)
