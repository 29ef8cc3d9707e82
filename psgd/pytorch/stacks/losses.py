"""One of torch's own losses, with the gradient of the model's output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from psgd.pytorch.stacks.inspection import is_altered
from psgd.pytorch.tensors import backpropagate

_aten = torch.ops.aten
_MEAN = 1  # aten's code for that reduction
_IGNORED_LABEL = -100  # torch's default


def is_stock(loss_fn: Any) -> bool:
    if isinstance(loss_fn, nn.Module) and is_altered(loss_fn):
        return False
    is_torchs = getattr(loss_fn, "__module__", None) in ("torch.nn.modules.loss", "torch.nn.functional")
    return is_torchs and getattr(loss_fn, "reduction", None) != "none"


def with_grad(loss_fn: Any, dtype: torch.dtype) -> Callable[[Tensor, Tensor], tuple[Tensor, Any]]:
    """The commonest three, with their default settings, need no graph."""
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

    def likelihood(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Any]:
        if not _are_labels(outputs, targets):
            return any_loss(outputs, targets)
        loss, count = _aten.nll_loss_forward.default(outputs, targets, None, _MEAN, _IGNORED_LABEL)
        return loss, _aten.nll_loss_backward.default(one, outputs, targets, None, _MEAN, _IGNORED_LABEL, count)

    def cross_entropy(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Any]:
        if not _are_labels(outputs, targets):
            return any_loss(outputs, targets)
        logs = outputs.log_softmax(1)
        loss, grad = likelihood(logs, targets)
        return loss, torch._log_softmax_backward_data(grad, logs, 1, dtype)

    direct = {
        (nn.MSELoss, functional.mse_loss): squared_error,
        (nn.NLLLoss, functional.nll_loss): likelihood,
        (nn.CrossEntropyLoss, functional.cross_entropy): cross_entropy,
    }
    return next((way for forms, way in direct.items() if _is_default(loss_fn, *forms)), any_loss)


def _are_labels(outputs: Tensor, targets: Tensor) -> bool:
    return outputs.ndim == 2 and targets.shape == outputs.shape[:1] and targets.dtype == torch.int64


def _is_default(loss_fn: Any, kind: Any, function: Any) -> bool:
    if type(loss_fn) is not kind or getattr(loss_fn, "weight", None) is not None:
        return loss_fn is function
    return all(getattr(loss_fn, setting) == getattr(kind(), setting) for setting in kind.__constants__)
