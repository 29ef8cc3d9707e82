"""Whether a model's convolutions can run channels-last, which is much faster on most processors."""

import math

import numpy as np

from psgd.core.layout import Vector
from psgd.core.sampling import Sampler
from psgd.core.worker import Worker
from psgd.pytorch.flat_model import convolution_weights
from psgd.pytorch.objective import TorchObjective
from psgd.pytorch.problem import TorchProblem

_TRIAL_ROWS = 2


def choose_memory_format(problem: TorchProblem) -> str:
    """By a trial and not by timing, so that one problem always gets one answer."""
    contiguous = TorchObjective(problem, _TRIAL_ROWS, False, "cpu")
    if not convolution_weights(problem.model):
        return "contiguous"
    try:
        found, expected = _trial(TorchObjective(problem, _TRIAL_ROWS, True, "cpu")), _trial(contiguous)
    except Exception:  # .view() after a convolution; any other fault comes up again on a worker
        return "contiguous"
    return "channels_last" if math.isclose(found, expected, rel_tol=1e-2) else "contiguous"


def _trial(objective: TorchObjective) -> float:
    """Run a job, and return a loss in eval mode, where dropout's masks cannot differ with the format."""
    rows = np.arange(min(_TRIAL_ROWS, objective.samples))
    worker = Worker(objective, Sampler([rows], _TRIAL_ROWS, "ig", 0), rows, 0)
    read = Vector(objective.layout)
    objective.pack(read)
    with worker.working(read, Vector(objective.layout)):
        worker.compute(0, 0, 0)
        return worker.training_figures()["loss"]
