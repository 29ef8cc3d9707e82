"""Whether a model's convolutions can run channels-last, which is much faster on most processors."""

import dataclasses
import math

import numpy as np

from psgd.core.layout import Vector
from psgd.core.sampling import Sampler
from psgd.core.worker import Worker
from psgd.options.declared import Options
from psgd.pytorch.flat_model import convolution_weights
from psgd.pytorch.objective import TorchObjective
from psgd.pytorch.optimizers import is_torchs_own, users_own
from psgd.pytorch.problem import TorchProblem

_TRIAL_ROWS = 2


def suits_channels_last(problem: TorchProblem, options: Options) -> bool:
    """By a trial and not by timing, so that one problem always gets one answer."""
    if not convolution_weights(problem.model):
        return False
    optimizer, trial = options.optimizer, dataclasses.replace(options, batch_size=_TRIAL_ROWS)
    if not isinstance(optimizer, str) and not is_torchs_own(
        type(users_own(optimizer, list(problem.model.parameters())))
    ):
        return False  # it may call .view() on a weight
    try:
        found, expected = (_trial(TorchObjective(problem, trial, last, False)) for last in (True, False))
    except Exception:  # .view() after a convolution; any other fault comes up again on a worker
        return False
    return math.isclose(found, expected, rel_tol=1e-2)


def _trial(objective: TorchObjective) -> float:
    """Run a job, and return a loss in eval mode, where dropout's masks cannot differ with the format."""
    objective.takes_shortcuts = False  # it is the model's own code that is on trial
    rows = np.arange(min(_TRIAL_ROWS, objective.samples))
    worker = Worker(objective, Sampler([rows], _TRIAL_ROWS, "ig", 0), rows, 0)
    read = Vector(objective.layout)
    objective.pack(read)
    with objective.traceless(), worker.working(read, Vector(objective.layout)):
        worker.compute(0, 0, 0)
        return worker.training_figures()["loss"]
