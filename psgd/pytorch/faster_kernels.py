"""Faster kernels for three of torch's functions, through its own seam for that: a torch function mode."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from psgd.pytorch import fast_dropout, fast_linear

# The mode must reach the calls within these. A backward pass repeats those of a checkpointed layer.
_ENTERED = {
    functional.multi_head_attention_forward,
    torch.autograd.grad,
    torch.autograd.backward,
    torch.Tensor.backward,
}
_redispatch = getattr(torch.overrides, "redispatch_function", None)
IS_AVAILABLE = _redispatch is not None


class FasterKernels(TorchFunctionMode):
    """Each kernel returns None for a call that it leaves to torch. `was_used` tells whether any took one."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self.was_used = False
        self._kernels: dict[Any, Any] = {functional.linear: fast_linear.linear} if fast_linear.pays_here() else {}
        if threads <= fast_dropout.MOST_THREADS:
            self._kernels[functional.dropout] = fast_dropout.dropout
            self._kernels[functional.scaled_dot_product_attention] = fast_dropout.attention

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or any(kind is not torch.Tensor for kind in types):
            return function(*args, **kwargs)  # a subclass, such as one of torch's masks, has a meaning of its own
        if function in _ENTERED and _redispatch:
            with self:
                return _redispatch(function, types, args, kwargs)
        if function in self._kernels and (result := self._kernels[function](*args, **kwargs)) is not None:
            self.was_used = True
            return result
        return function(*args, **kwargs)
