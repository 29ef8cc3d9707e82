"""The gradient of a plain stack of dense layers, without autograd's graph.

In a small net, building and walking that graph takes longer than the arithmetic. A Sequential of stock layers
has no code of the user's, so its backward pass is known: these are autograd's own kernels, called in its order,
and they write straight into the result.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from psgd.pytorch.backward import backpropagate

_aten = torch.ops.aten
_MEAN = 1  # aten's code for that reduction
# The slope by a layer's input, from that by its output, its input and its output.
Backward = Callable[[Tensor, Tensor, Tensor], Tensor]

_ACTIVATIONS: dict[type, tuple[Callable[[Tensor], Tensor], Backward]] = {
    nn.Tanh: (torch.tanh, lambda slope, x, y: _aten.tanh_backward.default(slope, y)),
    nn.Sigmoid: (torch.sigmoid, lambda slope, x, y: _aten.sigmoid_backward.default(slope, y)),
    nn.ReLU: (torch.relu, lambda slope, x, y: _aten.threshold_backward.default(slope, y, 0)),
    nn.SiLU: (nn.functional.silu, lambda slope, x, y: _aten.silu_backward.default(slope, x)),
}


class LayerStack:
    """Build it with `layer_stack`, once the model's parameters are bound."""

    def __init__(self, layers: Sequence[nn.Module], loss_fn: Any, gradients: dict[int, Tensor], flatten: bool) -> None:
        self._flatten, self._loss_fn = flatten, loss_fn
        self._one = torch.ones((), dtype=next(iter(gradients.values())).dtype)
        self._is_squared_error = type(loss_fn) is nn.MSELoss and loss_fn.reduction == "mean"
        self._steps = [
            _linear(layer, gradients, is_first=layer is layers[0])
            if isinstance(layer, nn.Linear)
            else _ACTIVATIONS[type(layer)]
            for layer in layers
        ]

    def takes(self, batch: Any) -> bool:
        is_pair = isinstance(batch, list | tuple) and len(batch) == 2 and type(batch[0]) is type(batch[1]) is Tensor
        return is_pair and batch[0].layout == torch.strided and (batch[0].ndim == 2 or self._flatten)

    def gradient(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Write the gradient, and return the loss."""
        values = [inputs.detach().flatten(1) if self._flatten or inputs.requires_grad else inputs]
        for forward, _ in self._steps:
            values.append(forward(values[-1]))
        loss, slope = self._loss_and_slope(values[-1], targets)
        for _, backward in reversed(self._steps):
            output = values.pop()
            slope = backward(slope, values[-1], output)
        return loss

    def _loss_and_slope(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Any]:
        if self._is_squared_error and outputs.shape == targets.shape and outputs.dtype == targets.dtype:
            loss = torch._C._nn.mse_loss(outputs, targets, _MEAN)  # type: ignore[arg-type]
            return loss, _aten.mse_loss_backward.default(self._one, outputs, targets, _MEAN)
        outputs = outputs.detach().requires_grad_()
        loss = self._loss_fn(outputs, targets)
        backpropagate(loss)
        return loss, outputs.grad


def _linear(layer: nn.Linear, gradients: dict[int, Tensor], is_first: bool) -> tuple[Callable[..., Tensor], Backward]:
    weight, bias = layer.weight.data, None if layer.bias is None else layer.bias.data
    transposed, by_weight, by_bias = weight.t(), gradients[id(layer.weight)], gradients.get(id(layer.bias))

    def backward(slope: Tensor, x: Tensor, y: Tensor) -> Tensor:
        torch.mm(slope.t(), x, out=by_weight)
        if by_bias is not None:
            torch.sum(slope, 0, out=by_bias)
        return slope if is_first else slope.mm(weight)

    return (lambda x: x.mm(transposed)) if bias is None else (lambda x: torch.addmm(bias, x, transposed)), backward


def layer_stack(model: nn.Module, loss_fn: Any, gradients: dict[int, Tensor]) -> LayerStack | None:
    """None unless the model and the loss are all torch's own code. `gradients` are by each parameter's id."""
    stock_loss = getattr(loss_fn, "__module__", None) in ("torch.nn.modules.loss", "torch.nn.functional")
    watchable = [*model.modules(), *[loss_fn] * isinstance(loss_fn, nn.Module)]
    stock_loss = stock_loss and getattr(loss_fn, "reduction", None) != "none"
    if not stock_loss or any(map(_is_altered, watchable)) or module_hooks._has_any_global_hook():
        return None
    layers = list(_layers(model))
    flatten = bool(layers) and type(layers[0]) is nn.Flatten and (layers[0].start_dim, layers[0].end_dim) == (1, -1)
    layers = layers[flatten:]
    if not all(type(layer) in (nn.Linear, *_ACTIVATIONS) for layer in layers) or type(layers[0]) is not nn.Linear:
        return None
    used = [parameter for layer in layers for parameter in layer.parameters()]
    if sorted(map(id, used)) != sorted(gradients):  # frozen, tied or unused
        return None
    if any(p.dtype != gradients[id(p)].dtype or p._backward_hooks or p._post_accumulate_grad_hooks for p in used):
        return None
    return LayerStack(layers, loss_fn, gradients, flatten)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for layer in module:
            yield from _layers(layer)
    else:
        yield module


def _is_altered(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return any(hooks) or "forward" in vars(module)
