"""Small operations on tensors, above all to and from the NumPy arrays that the rest of psgd handles."""

from abc import ABC
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from psgd.core.codecs import bfloat16
from psgd.errors import InputError


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """A view, if the tensor is dense and on the CPU."""
    tensor = tensor.detach().cpu().to_dense()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(bfloat16())
    try:
        return tensor.resolve_conj().numpy()
    except TypeError:
        raise InputError(f"psgd cannot hold a tensor of {tensor.dtype}") from None


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return to_array(torch.empty(0, dtype=dtype)).dtype


def map_leaves(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """`tree` with each `kind` changed, through any nesting of mappings, lists and tuples."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, Mapping):
        return {key: map_leaves(item, kind, change) for key, item in tree.items()}
    if isinstance(tree, deque):
        return deque((map_leaves(item, kind, change) for item in tree), tree.maxlen)
    if isinstance(tree, list | tuple):
        items = [map_leaves(item, kind, change) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    return tree


def to_arrays(tree: Any) -> Any:
    return map_leaves(tree, torch.Tensor, to_array)


def to_tensors(tree: Any) -> Any:
    return map_leaves(tree, np.ndarray, to_tensor)


class _Movable(ABC):  # noqa: B024
    """A tensor, or a part of a batch that moves itself, as a PackedSequence or a tokenizer's output does."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return callable(getattr(kind, "to", None))


def to_device(batch: Any, device: torch.device) -> Any:
    return map_leaves(batch, _Movable, lambda part: part.to(device))


def home_of(model: torch.nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def noted_buffers(model: torch.nn.Module) -> Callable[[], None]:
    """What it returns gives each module back the buffers that it has now, if a pass has assigned others."""
    noted = [(module._buffers, dict(module._buffers)) for module in model.modules()]

    def restore() -> None:
        for own, before in noted:
            own.update(before)

    return restore


def is_finite(tree: Any) -> bool:
    verdicts: list[bool] = []
    map_leaves(tree, torch.Tensor, lambda tensor: verdicts.append(bool(tensor.to_dense().isfinite().all())))
    return all(verdicts)
