"""The overlap rule on a torch optimizer, whose gradient or momentum is prepared before it steps as ever.

What psgd must know of an optimizer is how far a gradient would move a weight, and where its moments are kept.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn, optim

from psgd.core.overlap import LONGEST_STRETCH, Method, Overlap
from psgd.core.rule import Update
from psgd.pytorch.flat_model import Slot
from psgd.pytorch.optimizers import group_places, groups_of, hooks_of

Group = dict[str, Any]
Described = tuple[Method, str | None, str | None]  # with the keys of the state that it needs: momentum, second moment


def _sgd(group: Group, lr: float) -> Described:
    beta, decay, weight = group["momentum"], group["weight_decay"], 1 - group["dampening"]
    if not beta:
        return Method(lr, decay=decay), None, None
    method = Method(lr * weight / (1 - beta), beta, decay, weight=weight, lead=beta if group["nesterov"] else 1.0)
    return method, "momentum_buffer", None


def _adam(group: Group, lr: float, is_decoupled: bool = False) -> Described:
    (beta, kept), decay = group["betas"], group["weight_decay"]
    decay, shrink = (0.0, lr * decay) if group.get("decoupled_weight_decay", is_decoupled) else (decay, 0.0)
    method = Method(lr, beta, decay, shrink, weight=1 - beta, kept=kept, added=1 - kept, eps=group["eps"])
    return method._replace(is_debiased=True), "exp_avg", "max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"


def _rmsprop(group: Group, lr: float) -> Described:
    beta, kept = group["momentum"], group["alpha"]
    method = Method(lr / (1 - beta), beta, group["weight_decay"], sums_scaled=True, kept=kept, added=1 - kept)
    return method._replace(eps=group["eps"]), "momentum_buffer" if beta else None, "square_avg"


def _adagrad(group: Group, lr: float) -> Described:
    method = Method(lr, decay=group["weight_decay"], kept=1.0, added=1.0, eps=group["eps"], lr_decay=group["lr_decay"])
    return method, None, "sum"


_METHODS: dict[type, Callable[[Group, float], Described]] = {
    optim.SGD: _sgd,
    optim.Adam: _adam,
    optim.AdamW: lambda group, lr: _adam(group, lr, is_decoupled=True),
    optim.RMSprop: _rmsprop,
    optim.Adagrad: _adagrad,
}


def can_steer(optimizer: optim.Optimizer, dense: Sequence[nn.Parameter]) -> bool:
    """On these parameters. A subclass or a hook may step otherwise."""
    in_vector = set(map(id, dense))
    return not hooks_of(optimizer) and all(
        type(member) in _METHODS
        and not (
            group["maximize"] or group.get("centered") or max(group.get("momentum", 0), group.get("dampening", 0)) >= 1
        )
        for member, group in groups_of(optimizer)
        if not in_vector.isdisjoint(map(id, group["params"]))
    )


class Steering:
    """The optimizer's moments become views of two flat vectors, so that one pass serves all tensors."""

    def __init__(
        self,
        rule: Overlap,
        optimizer: optim.Optimizer,
        parameters: Sequence[nn.Parameter],
        slots: Sequence[Slot],
        x: np.ndarray,
    ) -> None:
        self._rule, self._optimizer, self._x = rule, optimizer, x
        places = group_places(optimizer)
        self._used = {places[id(parameter)] for parameter in parameters if id(parameter) in places}
        stepped = [
            (parameter, slot) for parameter, slot in zip(parameters, slots, strict=True) if id(parameter) in places
        ]
        self._tensors = np.array(
            [[*rule.edges.searchsorted([s.elements.start, s.elements.stop]), places[id(p)], 0, 1] for p, s in stepped],
            np.int64,
        ).reshape(-1, 5)
        self._moments = (
            np.zeros(x.shape, x.dtype),
            np.zeros(x.shape, x.dtype),
        )  # a page takes memory only once it is written
        flats = list(map(torch.from_numpy, self._moments))
        self._homes = [(p, places[id(p)], [slot.view(flat) for flat in flats]) for p, slot in stepped]

    def prepare(self, gradient: np.ndarray, update: Update) -> None:
        """Just before the optimizer's step."""
        groups = groups_of(self._optimizer)
        described = [
            _METHODS[type(member)](group, float(group["lr"])) if place in self._used else (Method(0.0), None, None)
            for place, (member, group) in enumerate(groups)
        ]
        guard = self._rule.guard(gradient) if any(method.beta for method, _, _ in described) else 1.0
        if not (self._rule.delay and self._homes):
            return
        self._tensors[:, 3:] = [
            self._steps_and_stretch(groups[place][0], parameter, described[place], homes)
            for parameter, place, homes in self._homes
        ]
        methods = np.array([method for method, _, _ in described], np.float64)
        update.share = self._rule.apply(self._x, gradient, self._tensors, methods, guard, self._moments)

    @staticmethod
    def _steps_and_stretch(
        member: optim.Optimizer, parameter: nn.Parameter, described: Described, homes: list[torch.Tensor]
    ) -> tuple[int, int]:
        """-1 steps for a parameter that has no gradient, or no moments yet. The first step of one is taken whole."""
        state, keys = member.state.get(parameter, {}), described[1:]
        if parameter.grad is None or any(key and state.get(key) is None for key in keys):
            return -1, 1
        for key, home in zip(keys, homes, strict=True):
            if key and state[key] is not home:
                if state[key].is_sparse:  # SGD's momentum of a sparse gradient, which cannot be a view
                    return 0, 1
                state[key] = home.copy_(state[key])
        return int(state.get("step", 0)), LONGEST_STRETCH
