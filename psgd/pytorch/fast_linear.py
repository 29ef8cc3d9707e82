"""Large dense layers through oneDNN, on processors where torch's own product is slow.

Torch multiplies matrices with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which torch
already uses for convolutions, is twice as fast there.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

LEAST_PRODUCTS = 1 << 22  # multiplications in a layer; below this the detour costs more than it saves
_stock_linear = functional.linear


@functools.cache
def pays_here() -> bool:
    if not (hasattr(torch.cpu, "get_capabilities") and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    processor = torch.cpu.get_capabilities()
    return torch.backends.mkl.is_available() and "AMD" in processor["cpu_name"] and bool(processor.get("avx512_f"))


@contextmanager
def fast_linear() -> Iterator[None]:
    """`nn.Linear` and attention both call `functional.linear`, so the model itself stays as it is."""
    before = functional.linear
    if before is _stock_linear and pays_here():
        functional.linear = _linear
    try:
        yield
    finally:
        functional.linear = before


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if type(input) is not Tensor or input.numel() * len(weight) < LEAST_PRODUCTS or not _is_plain(input, weight, bias):
        return _stock_linear(input, weight, bias)
    rows = input.reshape(-1, input.shape[-1]).contiguous()
    return _Linear.apply(rows, weight, bias).view(*input.shape[:-1], len(weight))


def _is_plain(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Dense float32 on the CPU, and no transform that would have to see the stock operator."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    if torch.is_autocast_enabled("cpu") or torch.jit.is_tracing() or not torch.backends.mkldnn.enabled:
        return False
    tensors = (input, weight) if bias is None else (input, weight, bias)
    kinds = {(type(t) in (Tensor, torch.nn.Parameter), t.dtype, t.is_cpu, t.layout, t.is_nested) for t in tensors}
    if kinds != {(True, torch.float32, True, torch.strided, False)}:
        return False
    fits = weight.shape[1:] == input.shape[-1:] and (bias is None or bias.shape == weight.shape[:1])
    return fits and all(tensor.is_contiguous() for tensor in tensors[1:])


def _times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled():  # a backward pass that will be differentiated in its turn
        return _stock_linear(left, right, bias)
    return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        _, by_weight, _ = context.needs_input_grad
        context.save_for_backward(rows if by_weight else None, weight)
        return _times_transposed(rows, weight, bias)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (by_rows, by_weight, by_bias) = context.saved_tensors, context.needs_input_grad
        return (
            _times_transposed(slope, weight.t()) if by_rows else None,
            _times_transposed(slope.t(), rows.t()) if by_weight else None,
            slope.sum(0) if by_bias else None,
        )
