"""The overlap rule on a torch optimizer. That steps as ever, and its step and its momentum are then corrected.

So its second moment sees each gradient unscaled, and none of its arithmetic is written again here. What psgd must
know of an optimizer is how far a gradient moves a weight, and where the momentum is kept.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn, optim

from psgd.core.overlap import Overlap, kernels
from psgd.core.rule import Update
from psgd.pytorch.flat_model import Slot
from psgd.pytorch.optimizers import hooks_of

Group = dict[str, Any]


class Step(NamedTuple):
    """Over the life of the momentum, a gradient g moves its weight by w = lr g / (√squares root_scale + eps)."""

    beta: float
    lr: float
    made: float = 1.0  # the part of w that the step has made at once
    momentum: torch.Tensor | None = None
    weight: float = 1.0  # of g in the momentum
    squares: torch.Tensor | None = None
    root_scale: float = 1.0
    eps: float = 0.0
    is_scaled: bool = False  # whether the momentum sums g after its division


def _sgd(group: Group, state: Group, lr: float) -> Step:
    beta, weight = group["momentum"], 1 - group["dampening"] * bool(group["momentum"])
    made = 1 - beta ** (2 if group["nesterov"] else 1)
    return Step(beta, lr * weight / (1 - beta), made, state.get("momentum_buffer"), weight)


def _adam(group: Group, state: Group, lr: float) -> Step:
    (beta, second), steps = map(float, group["betas"]), float(state["step"])
    squares, root_scale = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"], (1 - second**steps) ** -0.5
    return Step(beta, lr, (1 - beta) / (1 - beta**steps), state["exp_avg"], 1 - beta, squares, root_scale, group["eps"])


def _rmsprop(group: Group, state: Group, lr: float) -> Step:
    beta, squares = group["momentum"], state["square_avg"]
    if group["centered"]:
        squares = squares.addcmul(state["grad_avg"], state["grad_avg"], value=-1)
    return Step(beta, lr / (1 - beta), 1 - beta, state.get("momentum_buffer"), 1.0, squares, 1.0, group["eps"], True)


def _adagrad(group: Group, state: Group, lr: float) -> Step:
    return Step(0.0, lr / (1 + (float(state["step"]) - 1) * group["lr_decay"]), squares=state["sum"], eps=group["eps"])


_STEPS: dict[type, Callable[[Group, Group, float], Step]] = {
    optim.SGD: _sgd,
    optim.Adam: _adam,
    optim.AdamW: _adam,
    optim.RMSprop: _rmsprop,
    optim.Adagrad: _adagrad,
}


def can_steer(optimizer: optim.Optimizer, slots: Sequence[Slot]) -> bool:
    """A subclass or a hook may step otherwise, and the momentum of a sparse gradient is sparse."""
    if (
        type(optimizer) not in _STEPS
        or hooks_of(optimizer)
        or any(group["maximize"] for group in optimizer.param_groups)
    ):
        return False
    momentum = max(group.get("momentum", 0) for group in optimizer.param_groups)
    return momentum < 1 and not (momentum and any(slot.row_marks for slot in slots))


class _Tensor(NamedTuple):
    parameter: nn.Parameter
    place: int  # of its group
    elements: slice
    edges: np.ndarray  # of its rows, within it
    overlaps: np.ndarray


class Steering:
    def __init__(
        self,
        rule: Overlap,
        optimizer: optim.Optimizer,
        parameters: Sequence[nn.Parameter],
        slots: Sequence[Slot],
        x: np.ndarray,
    ) -> None:
        self._rule, self._optimizer, self._x, self._describe = rule, optimizer, x, _STEPS[type(optimizer)]
        places = {id(p): place for place, group in enumerate(optimizer.param_groups) for p in group["params"]}
        self._tensors = []
        for parameter, slot in zip(parameters, slots, strict=True):
            first, last = rule.edges.searchsorted([slot.elements.start, slot.elements.stop])
            if id(parameter) in places and last > first:
                edges = rule.edges[first : last + 1] - slot.elements.start
                self._tensors.append(
                    _Tensor(parameter, places[id(parameter)], slot.elements, edges, np.zeros(last - first))
                )
        self._none, self._scratch = x[:0], np.empty((2, np.diff(rule.edges).max()), x.dtype)
        if rule.expects_delays:  # loaded now, before the clock starts
            none, edges = self._none, rule.edges[:1]
            kernels().measure(none, none, none, edges, 0.0, np.zeros(0))
            kernels().correct((none,) * 4, edges, np.zeros(0), (0.0,) * 12, self._scratch)

    def step(self, gradient: np.ndarray, update: Update) -> None:
        rule, x, groups, states = self._rule, self._x, self._optimizer.param_groups, self._optimizer.state
        if not rule.expects_delays and not rule.delay:
            self._optimizer.step()
            return
        measure, correct, square = kernels().measure, kernels().correct, 0.0
        tensors = [tensor for tensor in self._tensors if tensor.parameter.grad is not None]
        decays = [self._decays(group) for group in groups]
        for _, place, span, edges, overlaps in tensors:
            square += measure(x[span], rule.read[span], gradient[span], edges, decays[place][0], overlaps)
        guard = rule.guard(square)
        self._optimizer.step()
        if not rule.delay:
            return
        done = promised = 0.0
        for parameter, place, span, edges, overlaps in tensors:
            step = self._describe(groups[place], states.get(parameter, {}), float(groups[place]["lr"]))
            vectors = (x[span], gradient[span], self._flat(step.momentum), self._flat(step.squares))
            numbers = (step.lr, step.root_scale, step.eps, step.made, step.weight, step.is_scaled, *decays[place])
            limits = (step.beta**rule.delay, *rule.limits(step.beta, guard))
            tensors_done, tensors_promised = correct(
                vectors, edges, overlaps, tuple(map(float, numbers + limits)), self._scratch
            )
            done, promised = done + tensors_done, promised + tensors_promised
        update.share = done / promised if promised > 0 else 1.0

    def _decays(self, group: Group) -> tuple[float, float]:
        """The weight decay that is part of the gradient, and the part of each weight that AdamW takes off."""
        if type(self._optimizer) is optim.AdamW or group.get("decoupled_weight_decay"):
            return 0.0, float(group["lr"]) * group["weight_decay"]
        return float(group["weight_decay"]), 0.0

    def _flat(self, state: torch.Tensor | None) -> np.ndarray:
        """In the order of its memory, which is its parameter's."""
        return self._none if state is None else state.numpy().ravel("K")
