"""Calling the user's model and loss on a batch."""

from collections.abc import Mapping
from typing import Any

import torch

from psgd.errors import InputError
from psgd.pytorch.binding import CPU
from psgd.pytorch.problem import TorchProblem
from psgd.pytorch.tensors import to_device


class Loss:
    def __init__(self, problem: TorchProblem) -> None:
        self.problem = problem
        self.device = CPU
        self.needs_training_mode = False  # known from the first evaluation on
        self._function: Any = problem.loss_fn if problem.compute_loss is None else problem.compute_loss

    def __call__(self, batch: Any) -> torch.Tensor:
        return self.of(*self.arguments(batch))

    def arguments(self, batch: Any) -> tuple[Any, Any]:
        """(model, batch) for `compute_loss`, and (output, target) for `loss_fn`. Metrics take the same."""
        model = self.problem.model
        if self.device is not CPU:
            batch = to_device(batch, self.device)
        if self.problem.compute_loss is not None:
            return model, batch
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise InputError(
                f"loss_fn needs batches of (input, target), not a {type(batch).__name__}; "
                "use compute_loss=lambda model, batch: ..."
            )
        if len(batch) == 2 and not isinstance(batch[0], torch.Tensor) and isinstance(batch[0], Mapping):
            return model(**batch[0]), batch[1]
        return model(*batch[:-1]), batch[-1]

    def of(self, first: Any, second: Any) -> torch.Tensor:
        loss = self._function(first, second)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise InputError(f"the loss must be a tensor of one number, the batch's mean, not {found}")
        return loss
