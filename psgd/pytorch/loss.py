"""Calling the user's model and loss on a batch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from psgd.errors import InputError
from psgd.options.parsing import checked, not_negative
from psgd.pytorch.binding import CPU
from psgd.pytorch.counting import Count, LossCalls, is_known, known_count
from psgd.pytorch.problem import TorchProblem
from psgd.pytorch.tensors import home_of, to_device


class Loss:
    def __init__(self, problem: TorchProblem, counts_rows: bool) -> None:
        """Under `counts_rows`, every loss is taken for a mean over its batch's rows."""
        self.problem = problem
        self.device = home_of(problem.model)  # until the model is bound
        self._function: Any = problem.loss_fn if problem.compute_loss is None else problem.compute_loss
        self._counts_rows, self._is_known = counts_rows, is_known(problem.loss_fn)
        self._must_watch = not (counts_rows or self._is_known or problem.count)

    def __call__(self, batch: Any) -> torch.Tensor:
        return self.of(*self.arguments(batch))

    def moved(self, batch: Any) -> Any:
        return batch if self.device == CPU else to_device(batch, self.device)

    def of_moved(self, batch: Any) -> torch.Tensor:
        return self.of(*self._arguments(batch))

    def counted(self, batch: Any, rows: int, arguments: tuple[Any, Any]) -> tuple[torch.Tensor, Count]:
        """The loss of the batch's `arguments`, and what it is a mean of."""
        if not self._must_watch:
            return self.of(*arguments), self.count(batch, rows)
        with LossCalls() as calls:
            loss = self.of(*arguments)
        return loss, calls.count_of(loss) or Count(rows, rows)

    def count_after(self, loss: torch.Tensor, calls: Callable[[], LossCalls], batch: Any, rows: int) -> Count:
        """Of a pass that has noted its `calls` itself."""
        return (calls().count_of(loss) or Count(rows, rows)) if self._must_watch else self.count(batch, rows)

    def count(self, batch: Any, rows: int) -> Count:
        """As far as the batch alone tells."""
        if self.problem.count:
            given = self.problem.count(batch)
            is_scalar = isinstance(given, torch.Tensor) and given.numel() == 1
            count = checked("what count= returns", not_negative, given.item() if is_scalar else given)
            return Count(count, count)
        known = known_count(self.problem.loss_fn, batch[-1]) if self._is_known and not self._counts_rows else None
        return known or Count(rows, rows)

    def arguments(self, batch: Any) -> tuple[Any, Any]:
        """(model, batch) for `compute_loss`, and (output, target) for `loss_fn`. Metrics take the same."""
        return self._arguments(self.moved(batch))

    def _arguments(self, batch: Any) -> tuple[Any, Any]:
        model = self.problem.model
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
