"""Dropout whose mask comes from NumPy's raw bits.

On the CPU torch draws a mask at several nanoseconds a number, which is a third of a small transformer's step.
"""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from psgd.pytorch.plain_tensors import are_plain

LEAST_NUMBERS = 1 << 13  # below this, seeding a generator costs more than it saves
_MOST_THREADS = 4  # torch draws with all its threads, and this with one
_stock_dropout = functional.dropout


@functools.wraps(_stock_dropout)
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    is_large = training and type(input) is Tensor and input.numel() >= LEAST_NUMBERS
    if not (is_large and 0 < p < 1 and are_plain(input) and torch.get_num_threads() <= _MOST_THREADS):
        return _stock_dropout(input, p, training, inplace)
    # Seeded from torch's generator, so that whatever restores that, as checkpointing does, gets the same mask.
    generator = np.random.SFC64(int(torch.empty((), dtype=torch.int64).random_()))
    mask = torch.empty_like(input)  # in the input's own order, and without its gaps
    numbers = mask.as_strided((mask.numel(),), (1,)).numpy()
    bits = generator.random_raw((len(numbers) + 1) // 2).view(np.uint32)[: len(numbers)]
    np.multiply(bits >= int(p * 2**32), np.float32(1 / (1 - p)), out=numbers)
    return input.mul_(mask) if inplace else input * mask
