"""Shuffling momentum gradient as a torch optimizer."""

from collections.abc import Callable
from typing import Any

import torch

from psgd.core.smg import smg_step
from psgd.errors import InputError
from psgd.options import parsing


class SMG(torch.optim.Optimizer):
    """x ← x − lr (β v + (1 − β) g), where v is the mean gradient of the last epoch.

    Call `end_epoch()` after each pass over the data, or give `steps_per_epoch`. Where batches differ in size,
    pass each one's to `step(samples=...)`, so that the mean is over samples.
    """

    def __init__(self, params: Any, lr: float, beta: float = 0.5, steps_per_epoch: int | None = None) -> None:
        try:
            settings = {"lr": parsing.not_negative(lr), "beta": parsing.fraction(beta)}
            settings["steps_per_epoch"] = None if steps_per_epoch is None else parsing.whole(1)(steps_per_epoch)
        except parsing.Expected as expected:
            raise InputError(f"SMG({lr=}, {beta=}, {steps_per_epoch=}): expected {expected}") from None
        super().__init__(params, settings | {"steps": 0, "seen": 0})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, *, samples: int = 1) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            group["steps"] += 1
            group["seen"] += samples
            for x in group["params"]:
                if x.grad is None and x not in self.state:
                    continue  # frozen, or never used so far
                state = self.state[x]
                if not state:
                    state.update(u=torch.zeros_like(x), v=torch.zeros_like(x))
                g = 0.0 if x.grad is None else x.grad.to_dense()
                moved, state["u"] = smg_step(
                    x, state["u"], state["v"], g, group["lr"], group["beta"], samples / group["seen"]
                )
                x.copy_(moved)
            if group["steps"] == group["steps_per_epoch"]:
                self._end_epoch_of(group)
        return loss

    def end_epoch(self) -> None:
        """This epoch's mean gradient becomes the momentum. A second call in a row does nothing."""
        for group in self.param_groups:
            if group["steps"]:
                self._end_epoch_of(group)

    def _end_epoch_of(self, group: dict[str, Any]) -> None:
        group["steps"] = group["seen"] = 0
        for x in group["params"]:
            if x in self.state:
                self.state[x].update(v=self.state[x]["u"], u=torch.zeros_like(x))
