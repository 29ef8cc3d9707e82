"""Training a model on from where the last call left it must not show it the same batches again."""

import weakref

from torch import nn

from psgd.core.fingerprint import digest
from psgd.pytorch.tensors import to_arrays

_last_runs: weakref.WeakKeyDictionary[nn.Module, tuple[int, str]] = weakref.WeakKeyDictionary()


def remember(model: nn.Module, seed: int) -> None:
    _last_runs[model] = seed, _weights_digest(model)


def next_seed(model: nn.Module) -> int | None:
    """None unless the model still holds the weights that psgd gave it."""
    seed, weights = _last_runs.get(model, (0, None))
    return seed + 1 if weights and weights == _weights_digest(model) else None


def _weights_digest(model: nn.Module) -> str:
    return digest(to_arrays(list(model.parameters())))
