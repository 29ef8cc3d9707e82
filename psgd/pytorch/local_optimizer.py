"""A torch optimizer under `--local-steps`: the workers step it, and the server keeps its scheduler."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from psgd.core.local_steps import SETTINGS_PER_TENSOR, LocalRule
from psgd.core.rule import Rule, Update
from psgd.errors import InputError
from psgd.pytorch import optimizers
from psgd.pytorch.combined import members_of
from psgd.pytorch.optimizer_rule import TorchOptimizer

# What a scheduler may change: each setting, with the number of places that it takes in a read.
_TRAVELLING = {"lr": 1, "momentum": 1, "weight_decay": 1, "betas": 2}
_MOMENTA_IN_A_JOB = 8  # lifetimes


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

    _largest_beta = 1.0

    def shorten_momentum(self, steps: int) -> None:
        """Adam's starts anew in each job, and a long one would make the job's first gradients count the most."""
        self._largest_beta = max(0.0, 1 - _MOMENTA_IN_A_JOB / steps)

    def initial_state(self, x: np.ndarray) -> dict[str, np.ndarray]:
        self._make_scheduler = self._interval = None
        state = super().initial_state(x)
        self._change = None  # a replay's log only describes the optimizer here
        is_torchs = optimizers.is_torchs_own(self.optimizer)
        self._as_given = None if is_torchs else copy.deepcopy(optimizers.saved_state(self.optimizer))
        return state

    def begin_job(self, settings: np.ndarray) -> None:
        if self._as_given:
            optimizers.load_state(self.optimizer, copy.deepcopy(self._as_given))
        else:
            for member in members_of(self.optimizer):
                _forget_steps(member)
        for group, key, numbers in self._places(settings):
            group[key] = tuple(numbers.tolist()) if len(numbers) > 1 else numbers.item()
        for member, group in optimizers.groups_of(self.optimizer):
            if type(member) in (torch.optim.Adam, torch.optim.AdamW):
                group["betas"] = min(group["betas"][0], self._largest_beta), group["betas"][1]


def _forget_steps(optimizer: torch.optim.Optimizer) -> None:
    if not isinstance(optimizer, torch.optim.Adagrad):  # which makes its state only when it is built
        return optimizer.state.clear()
    for group in optimizer.param_groups:
        for state in filter(None, map(optimizer.state.get, group["params"])):
            state["step"].zero_()
            state["sum"].fill_(group["initial_accumulator_value"])
