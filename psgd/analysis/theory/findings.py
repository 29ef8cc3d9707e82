"""`psgd.theory`: a case's constants, admissible steps and verdicts, as one dict."""

import math
import os
from collections.abc import Iterator
from typing import Any

from psgd.analysis.sweeps.folder import SweepFolder
from psgd.analysis.theory.case import Case, case_of_problem, case_of_run
from psgd.analysis.theory.claims import CLAIMS, Claim
from psgd.analysis.theory.measured import Measured
from psgd.assembly.theorem_steps import ONE_COORDINATE, analysed_as
from psgd.errors import InputError
from psgd.problems import BUILT_IN
from psgd.runs.run import Run, load_run
from psgd.theorems import asynchronous, smg
from psgd.theorems.constants import MEANINGS


def theory(problem_or_run: Any, /, **options: Any) -> dict[str, Any]:
    """A problem's constants, the admissible steps, and each theorem's bound or the assumptions that fail.

    A problem takes the options of `psgd.train`. A run, or its folder, also gets the measured quantities and the
    fitted rates; it takes only `problem`, `data` and `test_data`, for what its folder cannot rebuild.
    No code that the folder names is run, so a problem that is not built in must be given.
    The result is what `psgd theory --json` prints, with None for any number that is unknown or not finite.
    """
    if not _is_run(problem_or_run):
        if "problem" in options:
            raise InputError("--problem names a run's problem, and no run was given; leave it out")
        return _findings(case_of_problem(problem_or_run, options))
    with case_of_run(_loaded(problem_or_run), options) as case:
        return _findings(case)


def _is_run(subject: Any) -> bool:
    if not isinstance(subject, str):
        return isinstance(subject, Run | os.PathLike)
    is_path = os.sep in subject and ":" not in subject and not subject.endswith(".py")
    return subject not in BUILT_IN and (is_path or os.path.isdir(subject))


def _loaded(run: Run | str | os.PathLike[str]) -> Run:
    if isinstance(run, Run):
        return run
    if (sweep := SweepFolder(run)).index.is_file():
        raise InputError(f"{run} is a sweep; give one of its runs, which are in {sweep.cells}")
    return load_run(run)


def _findings(case: Case) -> dict[str, Any]:
    measured = Measured(case) if case.run else None
    theorems = {name: _verdict(claim, case, measured) for name, claim in CLAIMS.items()}
    holding = {name: CLAIMS[name] for name, verdict in theorems.items() if verdict["applies"]}
    findings = {
        "problem": case.name,
        "run": case.run and str(case.run.path),
        "setting": _setting(case),
        "constants": {name: _constant(case, name) for name in MEANINGS},
        "largest_lr": _largest_lrs(case),
        "linear_speedup": _linear_speedup(case),
        "theorems": theorems,
        "measured": {quantity: measured.last(quantity) for quantity in measured.series} if measured else {},
        "rates": measured.rates(holding) if measured else {},
        "notes": [*_notes(case), *(measured.notes() if measured else ())],
    }
    return _finite(findings)


def _setting(case: Case) -> dict[str, Any]:
    options = case.options
    return {
        **{name: getattr(options, name) for name in ("algorithm", "sampling", "batch_size", "aggregate", "beta")},
        "samples": case.spec.objective.data.samples,
        "dimension": case.spec.layout.dimension,
        "updates": case.updates,
        "max_delay": case.max_delay,
        "lr": options.lr,
        "lr_schedule": options.record()["lr_schedule"],
    }


def _constant(case: Case, name: str) -> dict[str, Any]:
    value = case.constants[name]
    return {"value": value, "estimated": value is not None and not case.constants.is_exact(name)}


def _largest_lrs(case: Case) -> dict[str, float | None]:
    setting = case.asynchronous
    under_delay = {
        "async_theorem1": setting.samples_per_update * asynchronous.theorem1_cap(setting),
        "async_theorem3": setting.samples_per_update * asynchronous.theorem3_cap(setting),
        "stability": asynchronous.stability_limit(setting.smoothness, setting.max_delay),
    }
    shuffling = {"smg_cap": smg.cap(case.smg), "smg_theorem4": smg.theorem4_cap(case.smg)}
    return {**(dict.fromkeys(under_delay) if case.max_delay is None else under_delay), **shuffling}


def _linear_speedup(case: Case) -> dict[str, Any] | None:
    """By the corollary for the case's kind of read."""
    if case.options.shuffling_momentum or case.updates is None:
        return None
    if analysed_as(case.options) == ONE_COORDINATE:
        name, largest, step = "async_corollary4", asynchronous.corollary4_largest_delay, asynchronous.corollary4_step
    else:
        name, largest, step = "async_corollary2", asynchronous.corollary2_largest_delay, asynchronous.corollary2_step
    setting = case.asynchronous
    lr = None if case.max_delay is None else setting.samples_per_update * step(setting, case.updates)
    return {"theorem": name, "largest_delay": largest(setting, case.updates), "lr": lr}


def _verdict(claim: Claim, case: Case, measured: Measured | None) -> dict[str, Any]:
    failures = claim.failures(case)
    return {
        "title": claim.title,
        "says": claim.says,
        "applies": not failures,
        "fails": failures,
        "quantity": claim.quantity,
        "bound": None if failures else claim.final_bound(case),
        "estimated": claim.is_estimated(case),
        "measured": measured and measured.last(claim.quantity),
    }


def _notes(case: Case) -> Iterator[str]:
    if any(_constant(case, name)["estimated"] for name in MEANINGS):
        yield "Estimates come from a part of the rows near the first weights, and so does all that rests on them."
    yield "The caps are sufficient conditions, and are never enforced. Steps far above them often work."


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value
