"""A recorded call as a step forward and a step back. The kernels are autograd's own."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from psgd.pytorch import fast_linear
from psgd.pytorch.backward import backpropagate
from psgd.pytorch.stacks.recording import Call

_aten = torch.ops.aten


class Step(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    # The slope by the step's input, from that by its output, its input and its output.
    backward: Callable[[Tensor, Tensor, Tensor], Tensor]


class Weights(NamedTuple):
    """A layer's parameters, and where their gradients go."""

    weight: Tensor
    bias: Tensor | None
    by_weight: Tensor
    by_bias: Tensor | None
    is_first: bool  # of the layers with parameters, so that nothing needs the slope by its input

    @classmethod
    def of(cls, call: Call, gradients: Mapping[int, Tensor], is_first: bool) -> "Weights":
        weight, bias = call.arguments[:2]
        return cls(
            weight.data, None if bias is None else bias.data, gradients[id(weight)], gradients.get(id(bias)), is_first
        )


_ACTIVATIONS = {
    "tanh": Step(torch.tanh, lambda slope, x, y: _aten.tanh_backward.default(slope, y)),
    "sigmoid": Step(torch.sigmoid, lambda slope, x, y: _aten.sigmoid_backward.default(slope, y)),
    "relu": Step(torch.relu, lambda slope, x, y: _aten.threshold_backward.default(slope, y, 0)),
    "silu": Step(torch._C._nn.silu, lambda slope, x, y: _aten.silu_backward.default(slope, x)),
}
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous")
_LEFT_TO_AUTOGRAD = (
    "gelu", "elu", "leaky_relu", "softmax", "log_softmax", "dropout", "dropout2d",
    "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d",
)  # fmt: skip
WITHOUT_PARAMETERS = (*_ACTIVATIONS, *_RESHAPES, *_LEFT_TO_AUTOGRAD)


def without_parameters(call: Call) -> Step:
    if call.name in _RESHAPES:
        before, after = tuple(call.input_shape), tuple(call.output_shape)
        return Step(lambda x: x.reshape(after), lambda slope, x, y: slope.reshape(before))
    return _ACTIVATIONS.get(call.name) or _through_autograd(call)


def _through_autograd(call: Call) -> Step:
    """A graph of this one call."""
    function, arguments, keywords = call.function, call.arguments, call.keywords
    graph: list[Tensor] = []

    def forward(x: Tensor) -> Tensor:
        leaf = x.detach().requires_grad_()
        graph[:] = leaf, function(leaf, *arguments, **keywords)
        return graph[1].detach()

    def backward(slope: Tensor, x: Tensor, y: Tensor) -> Tensor:
        backpropagate(graph.pop(), slope)
        return graph.pop().grad  # type: ignore[return-value]

    return Step(forward, backward)


def linear(call: Call, weights: Weights) -> Step:
    weight, bias, by_weight, by_bias, is_first = weights
    transposed, product = weight.t(), fast_linear.times_transposed
    is_large = weight.dtype == torch.float32 and fast_linear.pays(call.input_shape.numel(), len(weight))

    def backward(slope: Tensor, x: Tensor, y: Tensor) -> Tensor:
        if is_large:
            by_weight.copy_(product(slope.t(), x.t()))
        else:
            torch.mm(slope.t(), x, out=by_weight)
        if by_bias is not None:
            torch.sum(slope, 0, out=by_bias)
        return slope if is_first else product(slope, transposed) if is_large else slope.mm(weight)

    if is_large:
        return Step(lambda x: product(x, weight, bias), backward)
    return Step(
        (lambda x: x.mm(transposed)) if bias is None else (lambda x: torch.addmm(bias, x, transposed)), backward
    )
