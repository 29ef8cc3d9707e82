"""A recorded call as a step forward and a step back. The kernels are autograd's own."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from psgd.pytorch import fast_linear
from psgd.pytorch.faster_kernels import FasterKernels
from psgd.pytorch.stacks.recording import Call
from psgd.pytorch.tensors import backpropagate

_aten = torch.ops.aten


class Step(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    # The grad by the step's input, from that by its output, its input and its output.
    backward: Callable[[Tensor, Tensor, Tensor], Tensor]


class Weights(NamedTuple):
    """A layer's parameters, and where their gradients go."""

    weight: Tensor
    bias: Tensor | None
    weight_grad: Tensor
    bias_grad: Tensor | None
    is_first: bool  # of the layers with parameters, so that nothing needs its input's gradient

    @classmethod
    def of(cls, call: Call, gradients: Mapping[int, Tensor], is_first: bool) -> "Weights":
        weight, bias = call.arguments[:2]
        return cls(
            weight.data, None if bias is None else bias.data, gradients[id(weight)], gradients.get(id(bias)), is_first
        )


def _reshape(call: Call) -> Step:
    before, after = tuple(call.input_shape), tuple(call.output_shape)
    return Step(lambda x: x.reshape(after), lambda grad, x, y: grad.reshape(before))


def _dropout(call: Call) -> Step:
    masks: list[Tensor] = []

    def forward(x: Tensor) -> Tensor:
        ones = torch.ones_like(x)
        with FasterKernels(torch.get_num_threads()):
            masks[:] = [call.on(ones)]
        return x * masks[0]

    return Step(forward, lambda grad, x, y: grad * masks.pop())


def _gelu(call: Call) -> Step:
    return Step(call.on, lambda grad, x, y: _aten.gelu_backward.default(grad, x, **call.keywords))


def _log_softmax(call: Call) -> Step:
    axis = call.arguments[0] if call.arguments else call.keywords.get("dim")
    if not isinstance(axis, int):
        return _through_autograd(call)
    return Step(
        lambda x: x.log_softmax(axis), lambda grad, x, y: torch._log_softmax_backward_data(grad, y, axis, y.dtype)
    )


def _through_autograd(call: Call) -> Step:
    """A graph of this one call."""
    graph: list[Tensor] = []

    def forward(x: Tensor) -> Tensor:
        leaf = x.detach().requires_grad_()
        graph[:] = leaf, call.on(leaf)
        return graph[1].detach()

    def backward(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        backpropagate(graph.pop(), grad)
        return graph.pop().grad  # type: ignore[return-value]

    return Step(forward, backward)


WITHOUT_PARAMETERS: dict[str, Callable[[Call], Step]] = {
    "tanh": lambda call: Step(torch.tanh, lambda grad, x, y: _aten.tanh_backward.default(grad, y)),
    "sigmoid": lambda call: Step(torch.sigmoid, lambda grad, x, y: _aten.sigmoid_backward.default(grad, y)),
    "relu": lambda call: Step(torch.relu, lambda grad, x, y: _aten.threshold_backward.default(grad, y, 0)),
    "silu": lambda call: Step(call.on, lambda grad, x, y: _aten.silu_backward.default(grad, x)),
    "gelu": _gelu,
    "float": _reshape,  # a call that changes the dtype is not recorded
    "log_softmax": _log_softmax,
    **dict.fromkeys(("dropout", "dropout2d"), _dropout),
    **dict.fromkeys(("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"), _reshape),
    **dict.fromkeys(("elu", "leaky_relu", "softmax"), _through_autograd),
    **dict.fromkeys(("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"), _through_autograd),
}


def linear(call: Call, weights: Weights) -> Step:
    weight, bias, weight_grad, bias_grad, is_first = weights
    transposed, product = weight.t(), fast_linear.times_transposed
    is_large = weight.dtype == torch.float32 and fast_linear.pays(call.input_shape.numel(), len(weight))

    def backward(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        if is_large:
            weight_grad.copy_(product(grad.t(), x.t()))
        else:
            torch.mm(grad.t(), x, out=weight_grad)
        if bias_grad is not None:
            torch.sum(grad, 0, out=bias_grad)
        return grad if is_first else product(grad, transposed) if is_large else grad.mm(weight)

    if is_large:
        return Step(lambda x: product(x, weight, bias), backward)
    return Step(
        (lambda x: x.mm(transposed)) if bias is None else (lambda x: torch.addmm(bias, x, transposed)), backward
    )
