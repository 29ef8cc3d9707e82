"""Finding the operations that keep a torch problem from being smooth, whether they are layers or functions."""

from typing import Any

import numpy as np
from torch.overrides import TorchFunctionMode

from psgd.core.objective import Objective
from psgd.core.worker import trial_worker

_KINKED = (
    "relu", "leaky_relu", "prelu", "rrelu", "selu", "hardtanh", "hardswish", "hardsigmoid", "hardshrink",
    "softshrink", "threshold", "max_pool", "adaptive_max_pool", "max", "min", "amax", "amin", "abs", "clamp", "clip",
    "l1_loss", "hinge_embedding_loss", "multi_margin_loss", "margin_ranking_loss", "triplet_margin_loss",
)  # fmt: skip


class _Listener(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.heard: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name, outputs = getattr(function, "__name__", ""), result if isinstance(result, tuple) else (result,)
        if name.strip("_").startswith(_KINKED) and any(getattr(output, "grad_fn", None) for output in outputs):
            self.heard.add(name.strip("_"))
        return result


def kinks(objective: Objective, batch_size: int) -> list[str]:
    """Those that one batch's loss passes through on its way from the parameters."""
    with (
        trial_worker(objective, np.arange(min(batch_size, objective.data.samples)), 0) as worker,
        _Listener() as listener,
    ):
        worker.training_metrics()
    return sorted(listener.heard)
