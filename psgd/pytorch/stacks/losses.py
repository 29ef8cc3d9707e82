"""One of torch's own losses, with its slope by the model's output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from psgd.pytorch.backward import backpropagate
from psgd.pytorch.stacks.inspection import is_altered

_aten = torch.ops.aten
_MEAN = 1  # aten's code for that reduction
_IGNORED_LABEL = -100  # torch's default


def is_stock(loss_fn: Any) -> bool:
    if isinstance(loss_fn, nn.Module) and is_altered(loss_fn):
        return False
    is_torchs = getattr(loss_fn, "__module__", None) in ("torch.nn.modules.loss", "torch.nn.functional")
    return is_torchs and getattr(loss_fn, "reduction", None) != "none"


def with_slope(loss_fn: Any, dtype: torch.dtype) -> Callable[[Tensor, Tensor], tuple[Tensor, Any]]:
    """The commonest two, with their default settings, need no graph."""
    one = torch.ones((), dtype=dtype)

    def any_loss(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Any]:
        outputs = outputs.detach().requires_grad_()
        loss = loss_fn(outputs, targets)
        backpropagate(loss)
        return loss, outputs.grad

    def squared_error(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Any]:
        if outputs.shape != targets.shape or targets.dtype != dtype:
            return any_loss(outputs, targets)
        loss = torch._C._nn.mse_loss(outputs, targets, _MEAN)  # type: ignore[arg-type]
        return loss, _aten.mse_loss_backward.default(one, outputs, targets, _MEAN)

    def cross_entropy(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Any]:
        if outputs.ndim != 2 or targets.shape != outputs.shape[:1] or targets.dtype != torch.int64:
            return any_loss(outputs, targets)
        logs = outputs.log_softmax(1)
        loss, count = _aten.nll_loss_forward.default(logs, targets, None, _MEAN, _IGNORED_LABEL)
        slope = _aten.nll_loss_backward.default(one, logs, targets, None, _MEAN, _IGNORED_LABEL, count)
        return loss, torch._log_softmax_backward_data(slope, logs, 1, dtype)

    if _is_default(loss_fn, nn.MSELoss, functional.mse_loss):
        return squared_error
    return cross_entropy if _is_default(loss_fn, nn.CrossEntropyLoss, functional.cross_entropy) else any_loss


def _is_default(loss_fn: Any, kind: Any, function: Any) -> bool:
    if type(loss_fn) is not kind or getattr(loss_fn, "weight", None) is not None:
        return loss_fn is function
    return all(getattr(loss_fn, setting) == getattr(kind(), setting) for setting in kind.__constants__)
