"""Making the torch optimizer that a run asks for: by name, from the user's own, or from a run's record."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from psgd.config import Options
from psgd.errors import InputError

# Builds an optimizer on the server's parameters, which come in the order of the vector's slots.
Build = Callable[[list[nn.Parameter]], Optimizer]


def by_name(options: Options) -> Build:
    name, momentum = options.optimizer, options.momentum
    settings: dict[str, Any] = {"lr": options.lr}
    if options.weight_decay is not None:
        settings["weight_decay"] = options.weight_decay
    if name in ("adam", "adamw"):
        settings |= {"fused": True, "betas": (0.9 if momentum is None else momentum, 0.999)}
    elif name == "nesterov":
        settings |= {"nesterov": True, "momentum": momentum or 0.9}
    elif momentum and name == "adagrad":
        raise InputError("adagrad has no momentum; leave --momentum out")
    elif momentum:
        settings["momentum"] = momentum
    classes = {"adam": "Adam", "adamw": "AdamW", "adagrad": "Adagrad", "rmsprop": "RMSprop"}
    return lambda parameters: getattr(torch.optim, classes.get(name, "SGD"))(parameters, **settings)


def users_own(given: Any, parameters: Sequence[nn.Parameter]) -> Optimizer:
    """`given`, or what it makes of the model's parameters, if a server can run that."""
    optimizer = given if hasattr(given, "param_groups") else given(list(parameters))
    if not hasattr(optimizer, "param_groups"):
        raise InputError(f"optimizer= returned {type(optimizer).__name__}, not a torch optimizer")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InputError(
            f"{type(optimizer).__name__} evaluates the loss again within a step, which a parameter server "
            "cannot do; use an optimizer that needs gradients alone, such as SGD or Adam"
        )
    known = set(map(id, parameters))
    if any(id(parameter) not in known for parameter in _parameters_of(optimizer)):
        raise InputError(
            "the optimizer holds a parameter that is not the model's; build it on this model, and make "
            "whatever else is trained, such as a loss with weights, a submodule of the model"
        )
    has_scheduler, has_stepped = "step" in vars(optimizer), optimizer.state or hasattr(optimizer, "_opt_called")
    if (
        has_scheduler
        and not has_stepped
        and any(g["lr"] != g.get("initial_lr", g["lr"]) for g in optimizer.param_groups)
    ):
        raise InputError(
            "a scheduler that psgd cannot step has lowered this optimizer's step size; build none yourself, "
            "and pass lr_scheduler=lambda optimizer: ... instead"
        )
    return optimizer


def is_torchs_own(kind: type) -> bool:
    return getattr(torch.optim, kind.__name__, None) is kind


def plain_lr(optimizer: Optimizer, trainable: Sequence[nn.Parameter]) -> float | None:
    """The step size, if the optimizer is x -= lr g on all parameters, which needs no torch."""
    groups = optimizer.param_groups
    hooks = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    if type(optimizer) is not torch.optim.SGD or any(hooks) or len({float(group["lr"]) for group in groups}) > 1:
        return None
    if any(group[key] for group in groups for key in ("momentum", "weight_decay", "maximize")):
        return None
    return float(groups[0]["lr"]) if set(map(id, trainable)) <= set(map(id, _parameters_of(optimizer))) else None


def attributes_of(optimizer: Optimizer) -> dict[str, Any]:
    """All that makes it up. Its own pickling forgets a subclass's attributes, and `step` is a scheduler's patch."""
    return {name: value for name, value in vars(optimizer).items() if name != "step"}


def moved(optimizer: Optimizer, trainable: Sequence[nn.Parameter]) -> Build:
    """A copy that steps the server's parameters in place of the model's."""

    def build(parameters: list[nn.Parameter]) -> Optimizer:
        swaps: dict[int, Any] = {id(p): nn.Parameter(p.detach(), False) for p in _parameters_of(optimizer)}
        swaps |= {id(old): new for old, new in zip(trainable, parameters, strict=True)}
        clone = object.__new__(type(optimizer))
        vars(clone).update(copy.deepcopy(attributes_of(optimizer), swaps))
        return clone

    return build


def from_record(record: dict[str, Any], names: Sequence[str]) -> Build | None:
    """The optimizer that `TorchOptimizer` described, if it is one of torch's own."""
    module, _, name = record["optimizer"].rpartition(".")
    kind = getattr(torch.optim, name, None)
    if not (f"{module}.".startswith("torch.optim.") and isinstance(kind, type) and issubclass(kind, Optimizer)):
        return None

    def build(parameters: list[nn.Parameter]) -> Optimizer:
        by_name = dict(zip(names, parameters, strict=True))
        groups = [
            # A frozen parameter has no name, but keeps its place in the optimizer's state.
            settings | {"params": [by_name[name] if name else nn.Parameter(torch.zeros(())) for name in members]}
            for settings, members in zip(record["groups"], record["parameters"], strict=True)
        ]
        return kind(groups)  # type: ignore[call-arg]

    return build


def _parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
