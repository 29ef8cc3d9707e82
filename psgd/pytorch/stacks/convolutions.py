"""A convolution as a step, alone or with the max-pooling that follows it. Both run channels-last."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from psgd.pytorch.stacks.recording import Call
from psgd.pytorch.stacks.steps import Step, Weights

LEAST_PRODUCTS = 1 << 21  # multiplications in a layer; below this, loading the kernel takes longer than it saves
_LARGEST_IMAGE = 1 << 18  # numbers; the kernel reads an image once for each filter, so it must stay in the cache
_LAST = torch.channels_last
_backward = torch.ops.aten.convolution_backward.default


class _Geometry(NamedTuple):
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


def _pair(setting: Any) -> tuple[int, int]:
    """Torch also takes a list of one, and NumPy's integers, which could overflow in the kernel's offsets."""
    down, across = np.broadcast_to(setting, 2)
    return int(down), int(across)


def _geometry(
    weight: Tensor, bias: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> _Geometry:
    if isinstance(padding, str):
        reaches = zip(weight.shape[2:], _pair(dilation), strict=True)
        padding = [(size - 1) * gap // 2 for size, gap in reaches] if padding == "same" else 0
    return _Geometry(_pair(stride), _pair(padding), _pair(dilation), groups)


def is_evenly_padded(call: Call) -> bool:
    """`padding="same"` pads one side more than the other when a filter's size is even."""
    is_same = any(isinstance(value, str) and value == "same" for value in (*call.arguments, *call.keywords.values()))
    return not is_same or all(size % 2 for size in call.arguments[0].shape[2:])


def convolution(call: Call, weights: Weights) -> Step:
    weight, bias, weight_grad, bias_grad, is_first = weights
    stride, padding, dilation, groups = geometry = _geometry(*call.arguments, **call.keywords)
    settings = ([len(weight)], stride, padding, dilation, False, [0, 0], groups, [not is_first, True, bias is not None])

    def backward(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        input_grad, weight_slope, bias_slope = _backward(grad, x, weight.to(memory_format=_LAST), *settings)
        weight_grad.copy_(weight_slope)
        if bias_grad is not None:
            bias_grad.copy_(bias_slope)
        return input_grad

    return Step(lambda x: torch.conv2d(x, weight.to(memory_format=_LAST), bias, *geometry), backward)


def pooling_pays(call: Call, pooling: Call) -> bool:
    """The kernel has one thread, so torch's own overtakes it with more."""
    geometry, weight = _geometry(*call.arguments, **call.keywords), call.arguments[0]
    return (
        (geometry.dilation, geometry.groups, weight.dtype, torch.get_num_threads()) == ((1, 1), 1, torch.float32, 1)
        and 3 * pooling.output_shape.numel() <= call.output_shape.numel()
        and call.input_shape[1:].numel() <= _LARGEST_IMAGE
        and call.output_shape.numel() * weight.shape[1:].numel() >= LEAST_PRODUCTS
        # A dilated window can lie wholly in the padding, and torch then names a winner outside the image.
        and bool(pooling.on(torch.zeros(1, *call.output_shape[2:])).isfinite().all())
    )


def pooled_convolution(call: Call, pooling: Call, weights: Weights) -> Step:
    from psgd.pytorch.stacks.winners import WinnersGradient  # Numba takes half a second to load

    geometry, convolve = _geometry(*call.arguments, **call.keywords), convolution(call, weights).forward
    gradient = WinnersGradient(weights, call.input_shape, call.output_shape, geometry.stride, geometry.padding)
    keywords = pooling.keywords | {"return_indices": True}
    winners: list[Tensor] = []

    def forward(x: Tensor) -> Tensor:
        pooled, *winners[:] = functional.max_pool2d(convolve(x), *pooling.arguments, **keywords)
        return pooled

    return Step(forward, lambda grad, x, y: gradient(grad, x, winners.pop()))
