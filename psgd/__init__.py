"""Asynchronous SGD on MPI, under a guaranteed delay bound.

Names are imported on first use, so that `import psgd` starts neither MPI nor torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from psgd.errors import Diverged, InputError, Interrupted, PsgdError, ReplayMismatch, RunFailed
from psgd.version import VERSION

if TYPE_CHECKING:
    from psgd.analysis.reports.reporting import report
    from psgd.analysis.sweeps.results import Sweep, load_sweep
    from psgd.analysis.sweeps.running import sweep
    from psgd.analysis.theory import theory
    from psgd.core.problem import Problem
    from psgd.core.rule import Arrival, Rule, Update
    from psgd.pytorch.problem import TorchProblem
    from psgd.runs.run import Run, load_run
    from psgd.training.replaying import replay
    from psgd.training.train import train

__version__ = VERSION
__all__ = [
    "Arrival", "Diverged", "InputError", "Interrupted", "Problem", "PsgdError", "ReplayMismatch", "Rule",
    "Run", "RunFailed", "Sweep", "TorchProblem", "Update", "load_run", "load_sweep", "replay", "report", "sweep",
    "theory", "train",
]  # fmt: skip

_HOMES = {
    "Arrival": "core.rule",
    "Problem": "core.problem",
    "Rule": "core.rule",
    "Run": "runs.run",
    "Sweep": "analysis.sweeps.results",
    "TorchProblem": "pytorch.problem",
    "Update": "core.rule",
    "load_run": "runs.run",
    "load_sweep": "analysis.sweeps.results",
    "replay": "training.replaying",
    "report": "analysis.reports.reporting",
    "sweep": "analysis.sweeps.running",
    "theory": "analysis.theory",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name == "optim":
        return importlib.import_module("psgd.optim")
    if name not in _HOMES:
        raise AttributeError(f"module 'psgd' has no attribute {name!r}")
    return getattr(importlib.import_module(f"psgd.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
