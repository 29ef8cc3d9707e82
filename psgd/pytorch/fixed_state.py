"""State that never leaves a worker, and that training must therefore leave as it is."""

import time
from typing import Any

from torch import nn

from psgd.core.fingerprint import differences, digest
from psgd.core.objective import plain_name
from psgd.errors import InputError
from psgd.host.chore import Chore
from psgd.pytorch.tensors import to_arrays

_CHECKED_JOBS = 3  # at the start, by when a moving average of the weights has begun to move
_SHARE_OF_TIME = 0.01


class FixedState:
    """Frozen parameters, and what `get_extra_state` returns.

    A write through `.data` shows only in the values. So those are compared after the first jobs, then as often
    as takes a hundredth of the time, and before each evaluation.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._jobs, self._checks = model, 0, Chore(_SHARE_OF_TIME)
        self._trained = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
        self._with_extra_state = [
            (name, module)
            for name, module in model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        ]
        self._digests: dict[str, str] = {}

    def note(self) -> None:
        """Take the present values as the right ones. A layer may rewrite its weight as it changes mode."""
        self._digests = self._present()

    def after_job(self) -> None:
        if self._digests:
            self._jobs += 1
            if self._jobs <= _CHECKED_JOBS or self._checks.is_due():
                self.check()

    def check(self) -> None:
        began = time.perf_counter()
        if self._digests and (changed := differences(self._digests, self._present())):
            raise InputError(
                f"the forward pass changes {changed[0]}, which stays on each worker; "
                "register it as a buffer, so that it reaches the server"
            )
        self._checks.took(time.perf_counter() - began)

    def _present(self) -> dict[str, str]:
        parts: dict[str, Any] = {
            f"the frozen parameter {plain_name(name)}": parameter
            for name, parameter in self._model.named_parameters()
            if id(parameter) not in self._trained
        }
        for name, module in self._with_extra_state:
            parts[f"the extra state of {plain_name(name) or 'the model'}"] = module.get_extra_state()
        return {name: digest(to_arrays(part)) for name, part in parts.items()}
