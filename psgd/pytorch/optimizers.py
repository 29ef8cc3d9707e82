"""Making the torch optimizer that a run asks for: by name, from the user's own, or from a run's record."""

import copy
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from psgd.core.objective import plain_name
from psgd.core.plain_state import restored, restored_attributes, saved_attributes
from psgd.errors import InputError
from psgd.host.allocator import ALIGNMENT
from psgd.options.declared import Options, is_built_optimizer
from psgd.pytorch.combined import Combined, members_of
from psgd.pytorch.tensors import map_leaves, to_array, to_arrays, to_tensor, to_tensors

# Builds an optimizer on the server's parameters, which come in the order of the vector's slots.
Build = Callable[[list[nn.Parameter]], Optimizer]
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_LARGE = 1 << 20  # values; such state is not copied without need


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


def users_own(given: Any, parameters: Sequence[nn.Parameter], scheduler: Any = None) -> Optimizer:
    """`given`, or what it makes of the model's parameters, if a server can run that."""
    try:
        optimizer = given if is_built_optimizer(given) else given(list(parameters))
    except TypeError as error:
        raise InputError(f"optimizer= must be built, or take the parameters as its one argument: {error}") from None
    if not is_built_optimizer(optimizer):
        raise InputError(f"optimizer= returned {type(optimizer).__name__}, not a torch optimizer")
    if isinstance(optimizer, list | tuple):
        return _combined([users_own(member, parameters, scheduler) for member in optimizer])
    if not isinstance(optimizer, Optimizer) or not vars(optimizer).keys() >= set(_HOOKS):
        raise InputError(
            f"{type(optimizer).__name__} wraps an optimizer without calling torch.optim.Optimizer.__init__, so psgd "
            "cannot move it to the server; pass the optimizer within it, or make it a full subclass"
        )
    if "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        raise InputError("optimizer.step was replaced, which the server would miss; use a hook or a subclass")
    if _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        raise InputError("a global optimizer hook does not reach the server; register the hook on the optimizer")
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
        and (scheduler is None or callable(scheduler))
        and not has_stepped
        and any(g["lr"] != g.get("initial_lr", g["lr"]) for g in optimizer.param_groups)
    ):
        raise InputError(
            "a scheduler that psgd cannot step has lowered this optimizer's step size; pass that one as lr_scheduler="
        )
    return optimizer


def _combined(members: list[Optimizer]) -> Optimizer:
    if len(members) == 1:
        return members[0]
    stepped = [id(parameter) for member in members for parameter in _parameters_of(member)]
    if len(set(stepped)) < len(stepped):
        raise InputError("two of the optimizers hold the same parameter; give each to one")
    for member in filter(has_modes, members):
        raise InputError(f"{type(member).__name__} has train() and eval(), so it must be the only optimizer")
    return Combined(members)


def has_modes(optimizer: Optimizer) -> bool:
    """A schedule-free optimizer takes its gradients at one point, and is evaluated at another."""
    return all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))


def is_torchs_own(optimizer: Optimizer) -> bool:
    return all(getattr(torch.optim, kind.__name__, None) is kind for kind in map(type, members_of(optimizer)))


def groups_of(optimizer: Optimizer) -> list[tuple[Optimizer, dict[str, Any]]]:
    """Each with the optimizer that steps it."""
    return [(member, group) for member in members_of(optimizer) for group in member.param_groups]


def group_places(optimizer: Optimizer) -> dict[int, int]:
    """By a parameter's id, the place of its group."""
    return {id(p): place for place, group in enumerate(optimizer.param_groups) for p in group["params"]}


def hooks_of(optimizer: Optimizer) -> list[Callable[..., Any]]:
    return [hook for member in members_of(optimizer) for kind in _HOOKS for hook in getattr(member, kind).values()]


def plain_lr(optimizer: Optimizer, trainable: Sequence[nn.Parameter]) -> float | None:
    """The step size, if the optimizer is x -= lr g on all parameters, which needs no torch."""
    groups = optimizer.param_groups
    if (
        type(optimizer) is not torch.optim.SGD
        or hooks_of(optimizer)
        or len({float(group["lr"]) for group in groups}) > 1
    ):
        return None
    if any(group[key] for group in groups for key in ("momentum", "weight_decay", "maximize")):
        return None
    return float(groups[0]["lr"]) if set(map(id, trainable)) <= set(map(id, _parameters_of(optimizer))) else None


def attributes_of(optimizer: Optimizer) -> dict[str, Any]:
    """All that makes it up. Its own pickling forgets a subclass's attributes, and `step` is a scheduler's patch."""
    return {name: value for name, value in vars(optimizer).items() if name != "step"}


def moved(
    optimizer: Optimizer,
    trainable: Sequence[nn.Parameter],
    for_server: Mapping[int, Callable[[np.ndarray], np.ndarray]],
) -> Build:
    """A copy that steps the server's parameters in place of the model's.

    By a parameter's place, `for_server` may say what becomes of state that has its shape. Any other is copied.
    """
    if isinstance(optimizer, Combined):
        return lambda parameters: Combined([moved(m, trainable, for_server)(parameters) for m in optimizer.members])

    def build(parameters: list[nn.Parameter]) -> Optimizer:
        swaps: dict[int, Any] = {id(p): nn.Parameter(p.detach(), False) for p in _parameters_of(optimizer)}
        on_a_gpu: list[torch.Tensor] = []
        map_leaves([optimizer.param_groups, [*optimizer.state.values()]], torch.Tensor, on_a_gpu.append)
        swaps |= {id(each): each.cpu() for each in on_a_gpu if each.is_cuda and id(each) not in swaps}
        swaps |= {id(old): new for old, new in zip(trainable, parameters, strict=True)}
        for place, move in for_server.items():
            state: list[torch.Tensor] = []
            map_leaves(optimizer.state.get(trainable[place], {}), torch.Tensor, state.append)
            swaps |= {
                id(part): to_tensor(move(to_array(part))) for part in state if part.shape == trainable[place].shape
            }
        clone = object.__new__(type(optimizer))
        swaps |= {id(hook): hook for hook in hooks_of(optimizer)} | {id(optimizer): clone}
        try:
            # This also makes `step` call its hooks, in a process that has built no optimizer of that class.
            Optimizer.__setstate__(clone, copy.deepcopy(attributes_of(optimizer), swaps))
        except (TypeError, RuntimeError) as error:
            raise InputError(f"{type(optimizer).__name__} cannot be copied to the server: {error}") from None
        for group in (clone.defaults, *clone.param_groups):
            if group.get("capturable"):  # that is for CUDA graphs, and fails on the server's CPU
                group["capturable"] = False
        return clone

    return build


def moved_scheduler(scheduler: Any, optimizer: Optimizer) -> Callable[[Optimizer], Any]:
    """From the server's copy of the optimizer to a copy of the scheduler that drives it."""

    def build(clone: Optimizer) -> Any:
        for member in members_of(clone):
            torch.optim.lr_scheduler.ConstantLR(member, 1.0)  # it marks `step`, as the scheduler's copy expects
        return copy.deepcopy(scheduler, dict(zip(map(id, members_of(optimizer)), members_of(clone), strict=True)))

    return build


def from_record(record: dict[str, Any], names: Sequence[str]) -> Build | None:
    """The optimizer that `TorchOptimizer` described, if it is one of torch's own and had no hooks."""
    if "members" in record:
        ends = list(itertools.accumulate(count for _, count in record["members"]))
        parts = [
            record | {"optimizer": kind} | {key: record[key][end - count : end] for key in ("groups", "parameters")}
            for (kind, count), end in zip(record["members"], ends, strict=True)
        ]
        builds: list[Any] = [from_record({k: v for k, v in part.items() if k != "members"}, names) for part in parts]
        return (lambda parameters: Combined([build(parameters) for build in builds])) if all(builds) else None
    module, _, name = record["optimizer"].rpartition(".")
    kind = getattr(torch.optim, name, None)
    if record.get("hooks"):
        return None
    if not (f"{module}.".startswith("torch.optim.") and isinstance(kind, type) and issubclass(kind, Optimizer)):
        return None

    def build(parameters: list[nn.Parameter]) -> Optimizer:
        by_name = dict(zip(names, parameters, strict=True))
        groups = [
            # A frozen parameter has no name, but keeps its place in the optimizer's state.
            from_json(settings)
            | {"params": [by_name[plain_name(name)] if name else nn.Parameter(torch.zeros(())) for name in members]}
            for settings, members in zip(record["groups"], record["parameters"], strict=True)
        ]
        return kind(groups)  # type: ignore[call-arg]

    return build


def described(optimizer: Optimizer) -> dict[str, Any]:
    """Its class, as `from_record` reads it."""
    names = [f"{kind.__module__}.{kind.__name__}" for kind in map(type, members_of(optimizer))]
    counts = [len(member.param_groups) for member in members_of(optimizer)]
    return {"optimizer": " and ".join(names)} | (
        {"members": list(zip(names, counts, strict=True))} if names[1:] else {}
    )


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Each group's, as JSON. A tensor keeps its dtype, in which the optimizer calculates with it."""
    return [
        {key: _as_json(value) for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]


def _as_json(setting: Any) -> Any:
    if setting is None or type(setting) in (float, bool):
        return setting
    setting = map_leaves(setting, np.generic, lambda number: number.item())
    return map_leaves(setting, torch.Tensor, lambda t: {"tensor": t.tolist(), "dtype": to_array(t).dtype.name})


def from_json(setting: Any) -> Any:
    if isinstance(setting, list):
        return list(map(from_json, setting))
    if not isinstance(setting, dict):
        return setting
    if setting.keys() == {"tensor", "dtype"}:
        return torch.tensor(setting["tensor"], dtype=getattr(torch, setting["dtype"]))
    return {key: from_json(item) for key, item in setting.items()}


def saved_state(optimizer: Optimizer) -> dict[str, Any]:
    if isinstance(optimizer, Combined):
        return {"members": list(map(saved_state, optimizer.members))}
    return {"optimizer": to_arrays(optimizer.state_dict()), "attributes": saved_attributes(_undeclared(optimizer))}


def load_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """The state takes the dtype and strides of this optimizer's parameters, as a fused step expects."""
    if isinstance(optimizer, Combined):
        for member, own in zip(optimizer.members, saved["members"], strict=True):
            load_state(member, own)
        return
    state = to_tensors(saved["optimizer"])
    own_groups = optimizer.state_dict()["param_groups"]
    kept = [{key: group[key] for key in group.keys() & {"capturable"}} for group in own_groups]
    groups = restored(own_groups, state["param_groups"])
    with _casting_state():
        optimizer.load_state_dict(state | {"param_groups": [a | b for a, b in zip(groups, kept, strict=False)]})
    _undo_lossy_casts(optimizer, state)
    fit_state(optimizer)
    attributes = restored_attributes(optimizer, _undeclared(optimizer), saved.get("attributes", {}))
    vars(optimizer).update(to_tensors(attributes))


def _casting_state() -> AbstractContextManager[None]:
    """Torch casts loaded state to its parameter's dtype, but is about to do so only on request."""
    request = getattr(torch.optim, "preserve_state_dtype_on_load", None)
    return request(False) if request else nullcontext()


def _undo_lossy_casts(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Whole numbers, masks, and scalars such as NAdam's product of momenta, have a dtype of their own."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    for key, parameter in zip(keys, _parameters_of(optimizer), strict=False):
        loaded = optimizer.state.get(parameter, {})
        for name, value in saved.get("state", {}).get(key, {}).items():
            is_cast = name != "step" and isinstance(value, torch.Tensor) and isinstance(loaded.get(name), torch.Tensor)
            if is_cast and (not value.is_floating_point() or value.ndim == 0 < parameter.ndim):
                loaded[name] = value.to(loaded[name].device)


def fit_state(optimizer: Optimizer) -> None:
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if isinstance(parameter, torch.Tensor) else ():
            is_like_it = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if is_like_it and value.numel() >= _LARGE and _fits(value, parameter):
                continue
            if is_like_it and (value.ndim or value.dtype.itemsize == 2):  # a scalar in full precision may count steps
                dtype = None if value.is_floating_point() else value.dtype
                state[key] = torch.empty_like(parameter, dtype=dtype).copy_(value.to_dense())
            elif isinstance(value, torch.Tensor) and value.ndim and value.dtype in (torch.float16, torch.bfloat16):
                state[key] = value.to(parameter.dtype)  # such as Adafactor's factors


def _fits(value: torch.Tensor, parameter: torch.Tensor) -> bool:
    is_alike = value.layout == torch.strided and value.data_ptr() % ALIGNMENT == 0 and value.device == parameter.device
    return is_alike and (value.stride(), value.dtype) == (parameter.stride(), parameter.dtype)


def _undeclared(optimizer: Optimizer) -> dict[str, Any]:
    """What an optimizer of the user's keeps beside its `state_dict`."""
    if is_torchs_own(optimizer):
        return {}
    usual = {*vars(Optimizer([torch.zeros(())], {})), "step"}
    own = {name: value for name, value in vars(optimizer).items() if name not in usual}
    return map_leaves(
        own, torch.Tensor, lambda tensor: tensor if isinstance(tensor, nn.Parameter) else to_array(tensor)
    )


def _parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
