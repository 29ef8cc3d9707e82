"""Dropout, alone and within attention, whose mask comes from NumPy's raw bits.

On the CPU torch draws a mask at several nanoseconds a number, which is a third of a small transformer's step.
These masks are part of what a seed means, so a job has the same ones under autograd, in a graph and in a replay.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from psgd.pytorch import private

_LEAST_NUMBERS = 1 << 13  # below this, seeding a generator costs more than it saves
_MOST_THREADS = 4  # torch draws with all its threads, and this with one
_LEAST_CHANCE = 0.01  # of either fate; a draw has 16 bits, which rounds a chance by up to 8 in a million


# The mode must reach the calls within these. A backward pass repeats those of a checkpointed layer.
_ENTERED = {functional.multi_head_attention_forward, torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_redispatch = getattr(torch.overrides, "redispatch_function", None)


class FastDropout(TorchFunctionMode):
    """`was_used` tells whether it has taken any call from torch."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self.was_used = False
        kernels = {functional.dropout: dropout, functional.scaled_dot_product_attention: attention}
        self._kernels: dict[Any, Any] = kernels if _redispatch and threads <= _MOST_THREADS else {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or any(kind is not Tensor for kind in types):
            return function(*args, **kwargs)  # a subclass, such as one of torch's masks, has a meaning of its own
        if function in _ENTERED and _redispatch:
            with self:
                return _redispatch(function, types, args, kwargs)
        if function in self._kernels and (result := self._kernels[function](*args, **kwargs)) is not None:
            self.was_used = True
            return result
        return function(*args, **kwargs)


def _are_plain(*tensors: Tensor) -> bool:
    """Dense float32 on the CPU, under no transform that needs torch's own kernel."""
    if private.is_transformed() or torch.is_autocast_enabled("cpu") or torch.jit.is_tracing():
        return False
    kinds = {(t.dtype, t.is_cpu, t.layout, t.is_nested) for t in tensors}
    return kinds == {(torch.float32, True, torch.strided, False)} and all(map(private.is_ordinary, tensors))


def _pays(numbers: int, p: float, *tensors: Tensor) -> bool:
    return min(p, 1 - p) >= _LEAST_CHANCE and numbers >= _LEAST_NUMBERS and _are_plain(*tensors)


def _mask(seed: Tensor, numbers: int, p: float) -> Tensor:
    mask = torch.empty(numbers, dtype=torch.float32)
    bits = np.random.SFC64(int(seed)).random_raw(numbers // 4 + 1).view(np.uint16)[:numbers]
    np.multiply(bits >= round(p * 2**16), np.float32(1 / (1 - p)), out=mask.numpy())
    return mask


# As an operator, so that it can stand in a graph.
_operators = torch.library.Library("psgd", "FRAGMENT")
_operators.define("dropout_mask(Tensor seed, SymInt numbers, float p) -> Tensor")
_operators.impl("dropout_mask", _mask, "CPU")
_operators.impl("dropout_mask", lambda seed, numbers, p: seed.new_empty(numbers, dtype=torch.float32), "Meta")


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    if not (training and not isinstance(input, torch.nn.Parameter) and _pays(input.numel(), p, input)):
        return None
    return _dropped(input, p, inplace)


def _dropped(input: Tensor, p: float, inplace: bool = False) -> Tensor:
    # Seeded from torch's generator, so that whatever restores that, as checkpointing does, gets the same mask.
    flat = torch.ops.psgd.dropout_mask.default(torch.empty((), dtype=torch.int64).random_(), input.numel(), float(p))
    mask = flat.as_strided(input.shape, torch.empty_like(input).stride())  # in the input's order, without its gaps
    return input.mul_(mask) if inplace else input * mask


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **further: Any,
) -> Tensor | None:
    """With dropout torch has no fused kernel on the CPU, and computes just this."""
    scale, safe_softmax = further.get("scale"), private.safe_softmax()
    is_usual = (
        dropout_p
        and not isinstance(query, torch.nn.Parameter)
        and not query.is_nested
        and not any(setting for name, setting in further.items() if name != "scale")
        and (attn_mask is None or (not is_causal and _is_plain_mask(attn_mask) and safe_softmax))
    )
    if not (is_usual and _pays(math.prod(query.shape[:-1]) * key.shape[-2], dropout_p, query, key, value)):
        return None
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
    if is_causal:
        scores += torch.full(scores.shape[-2:], -math.inf, dtype=scores.dtype).triu_(1)
    if attn_mask is None:
        return _dropped(scores.softmax(-1), dropout_p) @ value
    scores += torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask
    assert safe_softmax
    return _dropped(safe_softmax(scores, -1), dropout_p) @ value


def _is_plain_mask(mask: Tensor) -> bool:
    return private.is_ordinary(mask) and (mask.dtype == torch.bool or _are_plain(mask))
