"""An evaluation's figures beyond the training loss: those on the test data, and the user's own."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import nn

from psgd.core.figures import checked_figures
from psgd.pytorch.accuracy import hits
from psgd.pytorch.batches import Batches
from psgd.pytorch.loss import Loss
from psgd.pytorch.tensors import to_arrays


@torch.no_grad()
def figures(loss: Loss, train: Batches, rows: np.ndarray, test: Batches | None, batch_size: int) -> dict[str, float]:
    """Without test data, the metrics are taken on these rows of the training data."""
    problem, found = loss.problem, {}
    with problem.model.register_forward_hook(_make_contiguous):
        if test is not None:
            means = _means(loss, test, np.arange(test.samples), batch_size)
            found = {f"test_{name}": mean for name, mean in means.items()}
        elif problem.metrics:
            means = _means(loss, train, rows, batch_size)
            found = {name: means[name] for name in problem.metrics}
        own = problem.evaluate(problem.model) if problem.evaluate else {}
    return found | checked_figures("evaluate()", to_arrays(own))


def _means(loss: Loss, batches: Batches, rows: np.ndarray, batch_size: int) -> dict[str, float]:
    metrics = loss.problem.metrics
    totals: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))  # a sum and its weight
    for start in range(0, len(rows), batch_size):
        part = rows[start : start + batch_size]
        arguments = loss.arguments(batches[part])
        if not loss.needs_training_mode:
            totals["loss"] += len(part) * loss.of(*arguments).item(), len(part)
        if "accuracy" not in metrics and (right := hits(loss.problem.loss_fn, *arguments)) is not None:
            totals["accuracy"] += right.sum().item(), right.numel()
        for name, metric in metrics.items():
            totals[name] += len(part) * float(metric(*arguments)), len(part)
    return {name: total / max(1, weight) for name, (total, weight) in totals.items()}


def _make_contiguous(model: nn.Module, inputs: Any, output: Any) -> Any:
    """A metric may call .view() on an output that channels-last convolutions made."""
    return output.contiguous() if isinstance(output, torch.Tensor) and output.ndim == 4 else None
