"""Between tensors and NumPy arrays, which is all that the rest of psgd handles."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from psgd.core.wire import bfloat16


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """A view, if the tensor is dense and on the CPU."""
    tensor = tensor.detach().cpu().to_dense()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(bfloat16())
    return tensor.numpy()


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
    if isinstance(tree, list | tuple):
        items = [map_leaves(item, kind, change) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    return tree


def to_arrays(tree: Any) -> Any:
    return map_leaves(tree, torch.Tensor, to_array)


def to_tensors(tree: Any) -> Any:
    return map_leaves(tree, np.ndarray, to_tensor)


def to_device(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):  # a tensor, or a batch class such as a tokenizer's
        return batch.to(device)
    return map_leaves(batch, torch.Tensor, lambda tensor: tensor.to(device))
