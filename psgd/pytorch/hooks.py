"""An optimizer's hooks on the server. They may reach the model, and anything else, by a closure."""

import io
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import cloudpickle
import torch
from torch import nn

from psgd.core.fingerprint import digest
from psgd.errors import InputError
from psgd.host.chore import Chore
from psgd.pytorch.optimizers import hooks_of
from psgd.pytorch.tensors import to_array

_SHARE_OF_TIME = 0.01


class Hooked:
    """Such an optimizer steps the model's own parameters, which are views of the iterate meanwhile."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameters: Sequence[nn.Parameter], model: Any) -> None:
        self.parameters, self._hooks = list(parameters), hooks_of(optimizer)
        self._model, self._parameters_and_optimizer = model, {id(part) for part in (optimizer, *parameters)}
        self._steps, self._checks = 0, Chore(_SHARE_OF_TIME)
        self._reach: str | None = None

    @contextmanager
    def bound_to(self, homes: Sequence[torch.Tensor]) -> Iterator[None]:
        own = [(parameter.data, parameter.grad) for parameter in self.parameters]
        try:
            for parameter, home in zip(self.parameters, homes, strict=True):
                parameter.grad, parameter.data = None, home
            yield
        finally:
            for parameter, (data, grad) in zip(self.parameters, own, strict=True):
                parameter.grad = None
                parameter.data, parameter.grad = data, grad

    def forbid_other_effects(self) -> None:
        """On a rank that psgd started, whose objects are copies of the user's."""
        self._reach = self._digest_of_reach()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a step. Steps 1, 2, 4 and so on are checked, and further ones for a hundredth of the time."""
        self._steps, began = self._steps + 1, time.perf_counter()
        if self._steps.bit_count() > 1 and not self._checks.is_due():
            yield
            return
        before = self._digest(self._model, self._parameters_and_optimizer)
        cost = 3 * (time.perf_counter() - began)
        yield
        if before != self._digest(self._model, self._parameters_and_optimizer):
            raise InputError(
                "a hook of the optimizer changes the model beyond its trained parameters, which no worker would see; "
                "make that change in forward(), to a buffer"
            )
        self.check()
        self._checks.took(cost)

    def check(self) -> None:
        if self._reach and self._reach != self._digest_of_reach():
            self._reach = None  # so that the run can still be saved
            raise InputError(
                "a hook of the optimizer changes an object of your script, such as an average or a list, and only the "
                "server's copy would see that; use callback=, or start the script with mpiexec, whose rank 0 serves"
            )

    def _digest_of_reach(self) -> str | None:
        """Of all that the hooks hold or close over, apart from what training itself changes."""
        parts = [self._model, *self._model.modules(), *self._model.buffers()] if self._model is not None else []
        return self._digest(self._hooks, self._parameters_and_optimizer | set(map(id, parts)))

    @staticmethod
    def _digest(root: Any, left_out: set[int]) -> str:
        pickled = io.BytesIO()

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, part: Any) -> str | None:
                if id(part) in left_out:
                    return "left out"
                return digest(to_array(part)) if isinstance(part, torch.Tensor) else None

        with suppress(Exception):  # what comes before a part that cannot be pickled still counts
            Pickler(pickled).dump(root)
        return digest(pickled.getvalue())
