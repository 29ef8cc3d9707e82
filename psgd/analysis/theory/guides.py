"""What the theory adds to a report's figures. Each is None where the run's problem cannot be rebuilt as it was."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from psgd.analysis.theory.assumptions import of_options
from psgd.analysis.theory.case import case_of_run
from psgd.analysis.theory.claims import CLAIMS
from psgd.analysis.theory.measured import Measured
from psgd.config import Options
from psgd.runs.run import Run
from psgd.runtimes.theorem_steps import analysed_as

_OF_REBUILDING = (Exception, SystemExit)  # it runs the owner's code, which may fail in any way by now


class BoundCurve(NamedTuple):
    label: str
    quantity: str
    versions: np.ndarray  # the evaluated ones after 0
    bounds: np.ndarray
    measured: np.ndarray


def bound_curve(run: Run) -> BoundCurve | None:
    """That of the first theorem which applies to the run and bounds every version."""
    options = Options(**run.config["options"])
    may_apply = analysed_as(options) and options.plain_sgd and not any(of_options(options, run.config["samples"]))
    if not may_apply or len(run.metrics) < 2:
        return None
    with suppress(*_OF_REBUILDING), case_of_run(run, {}) as case:
        for claim in () if case.kinks else CLAIMS.values():  # a kink is found sooner than the constants are
            if claim.curve and claim.quantity and not claim.failures(case):
                label = f"{claim.title}: bound on {claim.quantity}" + " (estimated)" * claim.is_estimated(case)
                measured = Measured(case)
                bounds = claim.curve(case, measured.versions)
                return BoundCurve(label, claim.quantity, measured.versions, bounds, measured.series[claim.quantity])
    return None


def exact_curvature(run: Run) -> float | None:
    """The problem's largest curvature, unless it could only be estimated."""
    with suppress(*_OF_REBUILDING), case_of_run(run, {}) as case:
        return case.constants["smoothness"] if case.constants.is_exact("smoothness") else None
    return None
