"""Dropout, alone and within attention, whose mask comes from NumPy's raw bits.

On the CPU torch draws a mask at several nanoseconds a number, which is a third of a small transformer's step.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psgd.pytorch.tensors import are_plain

_LEAST_NUMBERS = 1 << 13  # below this, seeding a generator costs more than it saves
MOST_THREADS = 4  # torch draws with all its threads, and this with one
_LEAST_CHANCE = 0.01  # of either fate; a draw has 16 bits, which rounds a chance by up to 8 in a million


def _pays(numbers: int, p: float, *tensors: Tensor) -> bool:
    is_large = numbers >= _LEAST_NUMBERS and min(p, 1 - p) >= _LEAST_CHANCE
    return is_large and are_plain(*tensors)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    if not (training and type(input) is Tensor and _pays(input.numel(), p, input)):
        return None
    return _dropped(input, p, inplace)


def _dropped(input: Tensor, p: float, inplace: bool = False) -> Tensor:
    # Seeded from torch's generator, so that whatever restores that, as checkpointing does, gets the same mask.
    generator = np.random.SFC64(int(torch.empty((), dtype=torch.int64).random_()))
    mask = torch.empty_like(input)  # in the input's own order, and without its gaps
    numbers = mask.as_strided((mask.numel(),), (1,)).numpy()
    bits = generator.random_raw(len(numbers) // 4 + 1).view(np.uint16)[: len(numbers)]
    np.multiply(bits >= round(float(p) * 2**16), np.float32(1 / (1 - p)), out=numbers)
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
    scale = further.get("scale")
    is_usual = (
        type(query) is Tensor
        and dropout_p
        and not query.is_nested
        and not any(setting for name, setting in further.items() if name != "scale")
        and (attn_mask is None or (not is_causal and _is_plain_mask(attn_mask)))
    )
    if not (is_usual and _pays(math.prod(query.shape[:-1]) * key.shape[-2], dropout_p, query, key, value)):
        return None
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
    if is_causal:
        scores += torch.full(scores.shape[-2:], -math.inf, dtype=scores.dtype).triu_(1)
    if attn_mask is None:
        return _dropped(scores.softmax(-1), dropout_p) @ value
    scores += torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask
    # A query that may see no key gets zeros, where the plain softmax would give NaN.
    return _dropped(torch.ops.aten._safe_softmax.default(scores, -1), dropout_p) @ value


def _is_plain_mask(mask: Tensor) -> bool:
    return type(mask) is Tensor and (mask.dtype == torch.bool or are_plain(mask))
