"""Which sparse embeddings can be tables, and the steps of torch's optimizers on a table's rows."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn, optim

from psgd.core.objective import Objective
from psgd.core.tables import RowMethod
from psgd.core.worker import trial_worker
from psgd.errors import InputError
from psgd.options.declared import Options
from psgd.options.resolution import obstacle_to_tables
from psgd.pytorch import optimizers
from psgd.pytorch.flat_model import sparse_weights, vector_dtype
from psgd.pytorch.private import has_compiled_parts, has_gradient_hooks

Group = dict[str, Any]
_TRIAL_ROWS = 32
_MOVES_OTHER_ROWS = (
    "only SGD, Adagrad and SparseAdam, without momentum, weight decay or hooks, leave the other rows alone"
)


def _sgd(weight: nn.Parameter, group: Group, lr: float, state: dict[str, Any]) -> RowMethod:
    return RowMethod(lr)


def _adagrad(weight: nn.Parameter, group: Group, lr: float, state: dict[str, Any]) -> RowMethod:
    steps = state["step"].numpy()  # a tensor's own arithmetic would take as long as the step
    lr, steps[...] = lr / (1 + float(steps) * group["lr_decay"]), steps + 1
    return RowMethod(lr, 0.0, 1.0, 1.0, float(group["eps"]), None, state["sum"].numpy())


def _sparse_adam(weight: nn.Parameter, group: Group, lr: float, state: dict[str, Any]) -> RowMethod:
    if not state:
        state["step"] = 0
        for key in ("exp_avg", "exp_avg_sq"):  # NumPy's zeros take no memory until they are written
            state[key] = torch.from_numpy(np.zeros(weight.shape, weight.detach().numpy().dtype))
    state["step"] = steps = int(state["step"]) + 1
    beta, kept = map(float, group["betas"])
    lr *= math.sqrt(1 - kept**steps) / (1 - beta**steps)
    return RowMethod(
        lr, beta, kept, 1 - kept, float(group["eps"]), state["exp_avg"].numpy(), state["exp_avg_sq"].numpy()
    )


# Each also counts the step in the state, as the optimizer would.
ROW_METHODS = {optim.SGD: _sgd, optim.Adagrad: _adagrad, optim.SparseAdam: _sparse_adam}


def moves_other_rows(group: Group) -> bool:
    return bool(group.get("momentum") or group.get("weight_decay") or group.get("maximize"))


def find_tables(
    model: nn.Module, options: Options, optimizer: Any, objective_with: Callable[[Collection[str]], Objective]
) -> tuple[list[str], dict[str, str]]:
    """The tables' names, and for each other sparse embedding the reason."""
    reasons = _obstacles(model, options, optimizer)
    if tables := [name for name, reason in reasons.items() if not reason]:
        lookups, error = _trial(objective_with(tables), options)
        reasons |= {tables[table]: "the model also reads it whole" for table in lookups.read_whole}
        reasons |= {tables[table]: "it is used in code that psgd cannot follow" for table in lookups.bypassed}
        if error and not isinstance(error, InputError) and not _trial(objective_with(()), options)[1]:
            reasons |= dict.fromkeys(tables, f"the model fails on a copy of some rows ({type(error).__name__})")
    return [name for name, why in reasons.items() if not why], {name: why for name, why in reasons.items() if why}


def _trial(objective: Objective, options: Options) -> tuple[Any, Exception | None]:
    """The engine's `Lookups` after one job. An error that is the model's own will come up again in the run."""
    rows = np.arange(min(_TRIAL_ROWS, options.batch_size, objective.data.samples))
    with trial_worker(objective, rows, options.seed) as worker:
        lookups = worker.engine.lookups  # type: ignore[attr-defined]
        try:
            worker.compute(0, 0, 0)
        except Exception as error:
            return lookups, error
    return lookups, None


def _obstacles(model: nn.Module, options: Options, optimizer: Any) -> dict[str, str]:
    """For each sparse embedding the first that holds, or an empty text."""
    if not (weights := sparse_weights(model)):
        return {}
    dtype, saved = vector_dtype(model), model.state_dict().keys()
    is_compiled, by_options = has_compiled_parts(model), obstacle_to_tables(options)
    stand_in = nn.Parameter(torch.zeros(1))  # for all parameters, which a named optimizer treats alike
    optimizer = optimizer or optimizers.by_name(options)([stand_in])
    has_hooks, stepped_whole = optimizers.hooks_of(optimizer), _stepped_whole(optimizer, options)

    def obstacle(name: str, weight: nn.Parameter) -> str:
        if type(weight) is not nn.Parameter or weight.dtype != dtype or not weight.numel() or len(name.split()) > 1:
            return f"a table must be a plain parameter of {dtype}"
        if has_gradient_hooks(weight):
            return "its gradient has a hook"
        if is_compiled:
            return "the model is compiled"
        if name not in saved:
            return "state_dict() does not have it under that name"
        if has_hooks or {id(weight), id(stand_in)} & stepped_whole:
            return _MOVES_OTHER_ROWS
        return by_options

    return {name: obstacle(name, weight) for name, weight in weights.items()}


def _stepped_whole(optimizer: optim.Optimizer, options: Options) -> set[int]:
    """The ids of the parameters whose step may move a row that has no gradient."""
    groups = zip(optimizers.groups_of(optimizer), _scheduled(optimizer, options), strict=True)
    return {
        id(parameter)
        for (member, group), as_scheduled in groups
        if type(member) not in ROW_METHODS or moves_other_rows(as_scheduled)
        for parameter in group["params"]
    }


def _scheduled(optimizer: optim.Optimizer, options: Options) -> list[Group]:
    """Copies of its groups, as any scheduler sets them at first. A cyclic one turns momentum on."""
    stand_in = optim.Optimizer([{**group, "params": []} for group in optimizer.param_groups], dict(optimizer.defaults))
    if callable(options.lr_scheduler):
        with suppress(Exception):  # the server will meet it again, and report it
            options.lr_scheduler(stand_in)
    return stand_in.param_groups
