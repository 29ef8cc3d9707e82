"""`output.backward(slope)`, without the 10 µs that its argument checks take."""

import functools

import torch

_run_backward = torch.autograd.Variable._execution_engine.run_backward


@functools.cache
def _one(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.ones(shape, dtype=dtype, device=device)


def backpropagate(output: torch.Tensor, slope: torch.Tensor | None = None) -> None:
    slope = _one(output.shape, output.dtype, output.device) if slope is None else slope
    _run_backward((output,), (slope,), False, False, (), True, True)
