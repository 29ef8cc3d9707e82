"""A batch's accuracy, where the loss's arguments are those of a classifier."""

from typing import Any

import torch
from torch import nn

# The score above which each binary loss predicts 1.
_THRESHOLDS = {
    nn.BCELoss: 0.5,
    nn.functional.binary_cross_entropy: 0.5,
    nn.BCEWithLogitsLoss: 0.0,
    nn.functional.binary_cross_entropy_with_logits: 0.0,
}


def hits(loss_fn: Any, output: Any, target: Any) -> torch.Tensor | None:
    """Whether each prediction that counts is right."""
    if not (isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor)):
        return None
    for loss, threshold in _THRESHOLDS.items():
        if loss is loss_fn or loss is type(loss_fn):
            return (output > threshold) == (target > 0.5)
    scores_classes = output.ndim > 1 and output.shape[1] > 1 and output.shape[:1] + output.shape[2:] == target.shape
    if target.is_floating_point() or not scores_classes:
        return None
    return (output.argmax(1) == target)[(target >= 0) & (target != getattr(loss_fn, "ignore_index", -1))]
