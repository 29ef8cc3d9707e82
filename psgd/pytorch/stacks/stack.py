"""Running a model's recorded calls forward and back, straight into the result."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from psgd.pytorch.stacks import convolutions, losses, steps
from psgd.pytorch.stacks.inspection import Inspection
from psgd.pytorch.stacks.recording import QUERIES, Call, record
from psgd.pytorch.stacks.steps import Step, Weights

_WITH_PARAMETERS = {"linear": steps.linear, "conv2d": convolutions.convolution}
_FUNCTIONS = {*QUERIES, *_WITH_PARAMETERS, *steps.WITHOUT_PARAMETERS}
_MOST_SHAPES = 256  # whose steps are kept


class LayerStack:
    """Build it with `layer_stack`, once the model's parameters are bound, and use it in training mode."""

    def __init__(self, model: nn.Module, loss_fn: Any, gradients: Mapping[int, Tensor], may_drop_out: bool) -> None:
        self.may_drop_out = may_drop_out
        self._model, self._gradients = model, gradients
        self._loss_and_grad = losses.with_grad(loss_fn, next(iter(gradients.values())).dtype)
        self._steps: dict[object, list[Step] | None] = {}

    def steps_for(self, batch: Any) -> list[Step] | None:
        """None if this batch is left to autograd. That never depends on earlier batches, or a replay would differ."""
        if not (isinstance(batch, (list, tuple)) and len(batch) == 2 and type(batch[0]) is type(batch[1]) is Tensor):
            return None
        inputs = batch[0]
        if inputs.layout != torch.strided or inputs.requires_grad or inputs.is_nested:
            return None
        key = (inputs.shape, inputs.dtype, torch.get_num_threads())
        if key not in self._steps:
            if len(self._steps) == _MOST_SHAPES:
                self._steps.clear()
            calls = record(self._model, inputs)
            self._steps[key] = list(self._as_steps(_pooling_first(calls))) if calls and self._knows(calls) else None
        return self._steps[key]

    def gradient(self, steps: list[Step], inputs: Tensor, targets: Tensor) -> float:
        """Write the gradient, and return the loss."""
        values = [inputs]
        for forward, _ in steps:
            values.append(forward(values[-1]))
        loss, grad = self._loss_and_grad(values[-1], targets)
        for _, backward in reversed(steps):
            output = values.pop()
            grad = backward(grad, values[-1], output)
        return loss.item()

    def _knows(self, calls: list[Call]) -> bool:
        used = [id(tensor) for call in calls for tensor in call.tensors]
        return all(map(_has_step, calls)) and sorted(used) == sorted(self._gradients)  # none frozen, tied or unused

    def _as_steps(self, calls: list[Call]) -> Iterator[Step]:
        is_first = True
        while calls:
            call = calls.pop(0)
            if call.name not in _WITH_PARAMETERS:
                step = steps.WITHOUT_PARAMETERS[call.name](call)
                yield step._replace(backward=lambda grad, x, y: grad) if is_first else step
                continue
            weights, is_first = Weights.of(call, self._gradients, is_first), False
            is_pooled = call.name == "conv2d" and calls and calls[0].name == "max_pool2d"
            if is_pooled and convolutions.pooling_pays(call, calls[0]):
                yield convolutions.pooled_convolution(call, calls.pop(0), weights)
            else:
                yield _WITH_PARAMETERS[call.name](call, weights)


def layer_stack(model: nn.Module, loss_fn: Any, gradients: Mapping[int, Tensor]) -> LayerStack | None:
    """None unless a recording can stand in for the model. `gradients` are by each trainable parameter's id."""
    for parameter in model.parameters():
        is_watched = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
        if is_watched or id(parameter) not in gradients or parameter.dtype != gradients[id(parameter)].dtype:
            return None
    if not losses.is_stock(loss_fn) or not (inspection := Inspection(model, _FUNCTIONS)).is_repeatable:
        return None
    return LayerStack(model, loss_fn, gradients, inspection.may_drop_out)


def _has_step(call: Call) -> bool:
    if call.name == "linear":  # torch would broadcast a bias of another shape
        is_per_output = all(bias.shape == call.output_shape[1:] for bias in call.tensors[1:])
        return len(call.input_shape) == 2 == len(call.arguments) and is_per_output
    if call.name == "conv2d":
        return len(call.input_shape) == 4 and len(call.arguments) >= 2 and convolutions.is_evenly_padded(call)
    return call.name in steps.WITHOUT_PARAMETERS and not call.tensors


def _pooling_first(calls: list[Call]) -> list[Call]:
    """Max-pooling and ReLU commute. This order leaves the ReLU less to do, and the pooling next to its convolution."""
    for before, after in itertools.pairwise(range(len(calls))):
        if (calls[before].name, calls[after].name) == ("relu", "max_pool2d"):
            calls[before], calls[after] = calls[after], calls[before]
    return calls
