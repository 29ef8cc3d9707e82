"""Large dense layers through oneDNN, on processors where torch's own product is slow.

Torch multiplies matrices with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which torch
already uses for convolutions, is twice as fast there.
"""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from psgd.pytorch.tensors import are_plain

LEAST_PRODUCTS = 1 << 22  # multiplications in a layer; below this the detour costs more than it saves


@functools.cache
def pays_here() -> bool:
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return False
    processors = Path("/proc/cpuinfo")
    return torch.backends.mkl.is_available() and processors.exists() and "AuthenticAMD" in processors.read_text()


def pays(inputs: int, outputs: int) -> bool:
    """For a layer that takes so many numbers in a batch, and gives so many for each row."""
    return inputs * outputs >= LEAST_PRODUCTS and pays_here() and bool(torch.backends.mkldnn.enabled)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    is_large = type(input) is Tensor and input.numel() * len(weight) >= LEAST_PRODUCTS
    if not (is_large and _fit(input, weight, bias) and pays(input.numel(), len(weight))):
        return None
    rows = input.reshape(-1, input.shape[-1]).contiguous()
    return _Linear.apply(rows, weight, bias).view(*input.shape[:-1], len(weight))


def times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")


def _fit(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    parameters = (weight,) if bias is None else (weight, bias)
    if not are_plain(input, *parameters) or not all(parameter.is_contiguous() for parameter in parameters):
        return False
    return weight.shape[1:] == input.shape[-1:] and (bias is None or bias.shape == weight.shape[:1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        _, weight_grad, _ = context.needs_input_grad
        context.save_for_backward(rows if weight_grad else None, weight)
        return times_transposed(rows, weight, bias)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (rows_grad, weight_grad, bias_grad) = context.saved_tensors, context.needs_input_grad
        # Only the stock product can be differentiated in its turn.
        product = functional.linear if torch.is_grad_enabled() else times_transposed
        return (
            product(grad, weight.t()) if rows_grad else None,
            product(grad.t(), rows.t()) if weight_grad else None,
            grad.sum(0) if bias_grad else None,
        )
