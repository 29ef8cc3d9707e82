"""What the theory adds to a report's figures. Each is None where the run's problem cannot be rebuilt as it was."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from psgd.analysis.theory.assumptions import of_options
from psgd.analysis.theory.case import Case, case_of_run
from psgd.analysis.theory.claims import CLAIMS
from psgd.analysis.theory.measured import Measured
from psgd.assembly.theorem_steps import analysed_as
from psgd.errors import InputError
from psgd.options.declared import Options
from psgd.runs.run import Run

# Building one may download its data, and to no end: none is smooth or has a known curvature.
_IMAGE_NETWORKS = ("lenet", "lenet-300-100", "cifar10-full")


class Rebuilder:
    """Rebuilds runs' problems for one report, and keeps a line for each thing that had to be left out.

    `problems` has the caller's own problem by run folder. If the caller `insists` on them, a failure is raised.
    """

    def __init__(self, problems: Mapping[Path, Any] | None = None, insists: bool = False) -> None:
        self._problems, self._insists = problems or {}, insists
        self.left_out: list[str] = []

    def derive[Guide](self, what: str, run: Run, guide: Callable[[Case], Guide | None]) -> Guide | None:
        problem = self._problems.get(run.path)
        if (run.config["problem"] if problem is None else problem) in _IMAGE_NETWORKS:
            return None
        try:
            with case_of_run(run, {"problem": problem}) as case:
                return guide(case)
        except (Exception, SystemExit) as error:  # the owner's code and data may fail in any way by now
            if self._insists and problem is not None:
                raise
            cause = " ".join(str(error).splitlines()) if isinstance(error, InputError) else repr(error)
            if (line := f"The report leaves out {what}: {cause}") not in self.left_out:
                self.left_out.append(line)
            return None


class BoundCurve(NamedTuple):
    label: str
    quantity: str
    versions: np.ndarray  # the evaluated ones after 0
    bounds: np.ndarray
    measured: np.ndarray


def bound_curve(run: Run, rebuilder: Rebuilder | None = None) -> BoundCurve | None:
    """That of the first theorem which applies to the run and bounds every version."""
    options = Options(**run.config["options"])
    may_apply = analysed_as(options) and options.plain_sgd and not any(of_options(options, run.config["samples"]))
    if not may_apply or len(run.metrics) < 2 or not run.summary.get("updates"):
        return None
    return (rebuilder or Rebuilder()).derive("any theorem's bound", run, _first_bound)


def exact_curvature(run: Run, rebuilder: Rebuilder | None = None) -> float | None:
    """The problem's largest curvature, unless it could only be estimated."""
    return (rebuilder or Rebuilder()).derive("any stability limit", run, _curvature)


def _first_bound(case: Case) -> BoundCurve | None:
    for claim in () if case.kinks else CLAIMS.values():  # a kink is found sooner than the constants are
        if claim.curve and claim.quantity and not claim.failures(case):
            label = f"{claim.title}: bound on {claim.quantity}" + " (estimated)" * claim.is_estimated(case)
            measured = Measured(case)
            bounds = claim.curve(case, measured.versions)
            return BoundCurve(label, claim.quantity, measured.versions, bounds, measured.series[claim.quantity])
    return None


def _curvature(case: Case) -> float | None:
    return case.constants["smoothness"] if case.constants.is_exact("smoothness") else None
