"""`loss.backward()` for a loss of one number, without the 10 µs that its argument checks take."""

import functools

import torch

_run_backward = torch.autograd.Variable._execution_engine.run_backward


@functools.cache
def _one(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.ones(shape, dtype=dtype, device=device)


def backpropagate(loss: torch.Tensor) -> None:
    _run_backward((loss,), (_one(loss.shape, loss.dtype, loss.device),), False, False, (), True, True)
