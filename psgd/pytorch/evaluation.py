"""Evaluating any model that trains, within the memory of a job.

Eval mode is tried first for each batch. Whatever the model cannot do there is done as a job would do it.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from psgd.core.metrics import checked_metrics
from psgd.core.sampling import Rows, numbers_of
from psgd.pytorch.binding import Binding
from psgd.pytorch.counting import Count
from psgd.pytorch.data import Part, batch_of
from psgd.pytorch.loss import Loss
from psgd.pytorch.tensors import to_arrays

Job = Callable[[Any, int], tuple[float, Count]]  # from a batch and its rows; it leaves the gradient in the result

_MEMORY_MARGIN = 1.25
# The score above which each binary loss predicts 1.
_THRESHOLDS = {
    nn.BCELoss: 0.5,
    nn.functional.binary_cross_entropy: 0.5,
    nn.BCEWithLogitsLoss: 0.0,
    nn.functional.binary_cross_entropy_with_logits: 0.0,
}


class Evaluation:
    """One evaluation, of a model in eval mode. Within `training()` the model has the modes of its jobs."""

    def __init__(
        self, loss: Loss, binding: Binding, job: Job, training: Callable[[], AbstractContextManager[None]], size: int
    ) -> None:
        self._loss, self._binding, self._job, self._training, self._size = loss, binding, job, training, size
        self._has_eval_loss = False
        self._backward_fits: bool | None = None

    def gradient(self, data: Part, rows: Rows) -> tuple[float, Count]:
        """The loss of these rows, with their gradient in the result."""
        if self._backward_fits is None:
            self._backward_fits = self._fits_in_a_jobs_memory(batch_of(data, rows))
        if self._backward_fits:
            with suppress(Exception):  # a fault that is not eval mode's comes up again just below
                return self._in_eval_mode(self._job, data, rows)
        with self._training():
            trained = self._on_batch(self._job, data, rows)
        with suppress(Exception):
            return self._in_eval_mode(lambda batch, rows: self._forward(batch, rows)[:2], data, rows)
        return trained

    def metrics(
        self, train: Part, rows: np.ndarray, test: Part | None, test_rows: np.ndarray | None
    ) -> dict[str, float]:
        """Without test data, the metrics are taken on these rows of the training data."""
        problem, found = self._loss.problem, {}
        with problem.model.register_forward_hook(_make_contiguous):
            if test is not None:
                found = {f"test_{name}": mean for name, mean in self._means(test, test_rows).items()}
            elif problem.metrics:
                found = {name: mean for name, mean in self._means(train, rows).items() if name in problem.metrics}
            own = _with_grad_if_needed(functools.partial(problem.evaluate, problem.model)) if problem.evaluate else {}
        return found | checked_metrics("evaluate()", to_arrays(own))

    def _in_eval_mode(self, step: Job, data: Part, rows: Rows) -> tuple[float, Count]:
        found = self._on_batch(step, data, rows)
        self._has_eval_loss = True
        return found

    def _on_batch(self, step: Job, data: Part, rows: Rows) -> tuple[float, Count]:
        """A model may take full batches only, as under drop_last. It then gets a short one's rows repeated."""
        self._binding.undo_pass()
        short = self._numbers_if_short(data, rows)
        with suppress(*() if short is None else (Exception,)):
            return step(batch_of(data, rows), len(rows))
        assert short is not None
        self._binding.undo_pass()
        value, count = step(data[np.resize(short, self._size)], self._size)
        return value, Count(*(figure * len(rows) / self._size for figure in count))

    def _numbers_if_short(self, data: Part, rows: Rows) -> np.ndarray | None:
        return numbers_of(rows) if len(rows) < self._size and data.has_rows else None

    def _forward(self, batch: Any, rows: int) -> tuple[float, Count, tuple[Any, Any]]:
        def forward() -> tuple[float, Count, tuple[Any, Any]]:
            arguments = self._loss.arguments(batch)
            loss, count = self._loss.counted(batch, rows, arguments)
            return loss.item() if count.weight else 0.0, count, arguments

        return _with_grad_if_needed(forward)

    def _means(self, data: Part, rows: np.ndarray | None) -> dict[str, float]:
        totals: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))  # a sum and its weight
        for batch in data.split(rows, self._size):
            for (means, count), times in self._terms(data, batch):
                for name, (mean, share) in means.items():
                    if weight := times * (count.weight if name == "loss" else count.terms * share):
                        totals[name] += mean * weight, weight
        return {name: total / weight for name, (total, weight) in totals.items()}

    def _terms(self, data: Part, rows: Rows) -> list[tuple[Any, float]]:
        """A short batch that the model cannot take is filled with its first row, whose part is then taken off."""
        self._binding.undo_pass()
        short, missing = self._numbers_if_short(data, rows), self._size - len(rows)
        with suppress(*() if short is None else (Exception,)):
            return [(self._batch_means(batch_of(data, rows), len(rows)), 1.0)]
        assert short is not None
        filled, filling = np.append(short, [short[0]] * missing), np.full(self._size, short[0])
        parts = ((filled, 1.0), (filling, -missing / self._size))
        return [(self._batch_means(data[part], self._size), times) for part, times in parts]

    def _batch_means(self, batch: Any, rows: int) -> tuple[dict[str, tuple[float, float]], Count]:
        """Each figure's mean, and its number of terms as a share of the loss's."""
        problem, means = self._loss.problem, {}
        arguments: Any = None
        if self._has_eval_loss:
            loss, count, arguments = self._forward(batch, rows)
            means["loss"] = loss, 1.0
        else:  # the loss needs what only training mode gives, as a detector's does
            count = self._loss.count(batch, rows)
            with suppress(*() if problem.metrics else (Exception,)):
                arguments = _with_grad_if_needed(lambda: self._loss.arguments(batch))
        if arguments is None or not count.terms:
            return means, count
        if (right := _hits(problem.loss_fn, *arguments)) is not None:
            means["accuracy"] = right.sum().item() / max(1, right.numel()), right.numel() / count.terms
        own = {name: _with_grad_if_needed(functools.partial(of, *arguments)) for name, of in problem.metrics.items()}
        return means | {name: (mean, 1.0) for name, mean in checked_metrics("metrics", to_arrays(own)).items()}, count

    def _fits_in_a_jobs_memory(self, batch: Any) -> bool:
        """Not if the model saves memory in training mode only, as by checkpointing or a sampled softmax."""
        with suppress(Exception), torch.random.fork_rng(devices=[]):
            evaluating = self._saved_bytes(batch)
            with self._training():
                return evaluating <= _MEMORY_MARGIN * self._saved_bytes(batch)
        return True

    def _saved_bytes(self, batch: Any) -> int:
        """What a forward pass would keep for its backward pass. Nothing is kept."""
        sizes: list[int] = []
        self._binding.undo_pass()
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.nbytes), _not_kept):
            self._loss(batch)
        return sum(sizes)


def _not_kept(packed: None) -> torch.Tensor:
    raise RuntimeError("this pass only measures memory")


def _with_grad_if_needed[Value](step: Callable[[], Value]) -> Value:
    """A loss or a model may differentiate by its input."""
    with suppress(Exception), torch.no_grad():
        return step()
    return step()


def _hits(loss_fn: Any, output: Any, target: Any) -> torch.Tensor | None:
    """Whether each prediction that counts is right, where the loss's arguments are those of a classifier."""
    if not (isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor)):
        return None
    for loss, threshold in _THRESHOLDS.items():
        if loss is loss_fn or loss is type(loss_fn):
            return (output > threshold) == (target > 0.5)
    scores_classes = output.ndim > 1 and output.shape[1] > 1 and output.shape[:1] + output.shape[2:] == target.shape
    if target.is_floating_point() or not scores_classes:
        return None
    return (output.argmax(1) == target)[(target >= 0) & (target != getattr(loss_fn, "ignore_index", -1))]


def _make_contiguous(model: nn.Module, inputs: Any, output: Any) -> Any:
    """A metric may call .view() on an output that channels-last convolutions made."""
    return output.contiguous() if isinstance(output, torch.Tensor) and output.ndim == 4 else None
