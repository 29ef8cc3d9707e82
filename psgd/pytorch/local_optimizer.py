"""A torch optimizer under `--local-steps`: the workers step it, and the server keeps its scheduler."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import optim

from psgd.core.local_steps import SETTINGS_PER_TENSOR, LocalRule
from psgd.core.rule import Rule, Update
from psgd.errors import InputError
from psgd.pytorch import optimizers
from psgd.pytorch.combined import members_of
from psgd.pytorch.optimizer_rule import TorchOptimizer

# What a scheduler may change: each setting, with the number of places that it takes in a read.
_TRAVELLING = {"lr": 1, "momentum": 1, "weight_decay": 1, "betas": 2}


class _InJobs(TorchOptimizer):
    def initial_state(self, x: np.ndarray) -> dict[str, np.ndarray]:
        state = super().initial_state(x)
        if self.hooked or self._has_modes:
            trouble = "has hooks" if self.hooked else "keeps weights of its own, to evaluate"
            raise InputError(
                f"--local-steps starts the optimizer afresh for each job, but this {type(self.optimizer).__name__} "
                f"{trouble}; leave --local-steps out"
            )
        return state

    def _trained_groups(self) -> list[dict[str, Any]]:
        trained = set(map(id, self._parameters))
        return [group for group in self.optimizer.param_groups if not trained.isdisjoint(map(id, group["params"]))]

    def _places(self, settings: np.ndarray) -> Iterator[tuple[dict[str, Any], str, np.ndarray]]:
        """Each group's settings that travel, with their places among a read's."""
        for group, numbers in zip(self._trained_groups(), settings.reshape(-1, SETTINGS_PER_TENSOR), strict=False):
            start = 0
            for key, size in _TRAVELLING.items():
                if group.get(key) is not None and np.size(group[key]) == size:
                    yield group, key, numbers[start : start + size]
                start += size


class SchedulerKeeper(_InJobs):
    """On the server, where `rule` applies each displacement and the optimizer never steps."""

    rule: Rule
    _observations_lag = 1  # the present version's settings are out already

    def step(self, x: np.ndarray, gradient: np.ndarray, update: Update) -> None:
        self.rule.step(x, gradient, update)
        self._version = update.version + 1
        self._step_scheduler("update")

    def evaluated_weights(self) -> np.ndarray | None:
        return self.rule.evaluated_weights()

    def publish(self, settings: np.ndarray) -> None:
        self._follow_until(self._version)
        for group, key, numbers in self._places(settings):
            numbers[:] = group[key]

    def _log_changes(self, version: int) -> None:
        known = len(self.log)
        super()._log_changes(version)
        for entry in self.log[known:]:
            for key in {key for group in entry["groups"] for key in group} - _TRAVELLING.keys():
                raise InputError(f"under --local-steps a scheduler may change {', '.join(_TRAVELLING)}, but not {key}")


class JobOptimizer(_InJobs, LocalRule):
    """On a worker. Torch's own optimizers start each job without state, and others as they were given."""

    makes_up_for_restarts = False

    def initial_state(self, x: np.ndarray) -> dict[str, np.ndarray]:
        self._make_scheduler = self._interval = None
        state = super().initial_state(x)
        self._change = None  # a replay's log only describes the optimizer here
        is_torchs = optimizers.is_torchs_own(self.optimizer)
        self._as_given = None if is_torchs else copy.deepcopy(optimizers.saved_state(self.optimizer))
        return state

    def begin_job(self, settings: np.ndarray, steps: range) -> None:
        if self._as_given:
            optimizers.load_state(self.optimizer, copy.deepcopy(self._as_given))
        else:
            for member in members_of(self.optimizer):
                _forget_steps(member)
        for group, key, numbers in self._places(settings):
            group[key] = tuple(numbers.tolist()) if len(numbers) > 1 else numbers.item()
        self._steps, self._taken = steps, 0
        self._groups = [(member, group, dict(group)) for member, group in optimizers.groups_of(self.optimizer)]

    def step(self, x: np.ndarray, gradient: np.ndarray, update: Update) -> None:
        self._taken += 1
        for member, group, given in self._groups if self.makes_up_for_restarts else ():
            group.update(_after_restart(type(member), given, self._steps, self._taken))
        super().step(x, gradient, update)


def _after_restart(kind: type, group: dict[str, Any], steps: range, step: int) -> dict[str, Any]:
    """Settings under which the job's `step`, counted from 1, is more like a plain loop's, whose state is older."""
    if kind in (optim.Adam, optim.AdamW):  # a long momentum would make the job's first gradients count the most
        return {"betas": (max(0.0, min(group["betas"][0], 1 - 8 / len(steps))), group["betas"][1])}
    if kind is optim.SGD and 0 < (beta := group["momentum"]) < 1:  # a shorter one of the same final speed gets there
        faster = max(1.0, min(2.5, min(4 / len(steps), 0.5) / (1 - beta)))
        return {"momentum": 1 - faster * (1 - beta), "lr": faster * group["lr"]}
    # These two would divide by too small a sum of squares.
    if kind is optim.RMSprop and (alpha := group["alpha"]) < 1:
        return {"lr": group["lr"] * math.sqrt((1 - alpha**step) / (1 - alpha ** (steps.start + step)))}
    return {"lr": group["lr"] * math.sqrt(step / (steps.start + step))} if kind is optim.Adagrad else {}


def _forget_steps(optimizer: optim.Optimizer) -> None:
    if not isinstance(optimizer, optim.Adagrad):  # which makes its state only when it is built
        return optimizer.state.clear()
    for group in optimizer.param_groups:
        for state in filter(None, map(optimizer.state.get, group["params"])):
            state["step"].zero_()
            state["sum"].fill_(group["initial_accumulator_value"])
