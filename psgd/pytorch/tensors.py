"""Small operations on tensors, above all to and from the NumPy arrays that the rest of psgd handles."""

import functools
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from psgd.core.codecs import bfloat16
from psgd.errors import InputError

_run_backward = torch.autograd.Variable._execution_engine.run_backward


def plain_name(name: str) -> str:
    """A tensor's name without the wrappers that torch.compile puts around a module."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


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


def to_device(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):  # a tensor, or a batch class such as a tokenizer's
        return batch.to(device)
    return map_leaves(batch, torch.Tensor, lambda tensor: tensor.to(device))


def is_finite(tree: Any) -> bool:
    verdicts: list[bool] = []
    map_leaves(tree, torch.Tensor, lambda tensor: verdicts.append(bool(tensor.to_dense().isfinite().all())))
    return all(verdicts)


def are_plain(*tensors: Tensor) -> bool:
    """Whether a faster kernel may take them: dense float32 on the CPU, under no transform that needs torch's own."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    if torch.is_autocast_enabled("cpu") or torch.jit.is_tracing() or torch.overrides.has_torch_function(tensors):
        return False
    kinds = {(type(t) in (Tensor, torch.nn.Parameter), t.dtype, t.is_cpu, t.layout, t.is_nested) for t in tensors}
    return kinds == {(True, torch.float32, True, torch.strided, False)}


@functools.cache
def _one(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.ones(shape, dtype=dtype, device=device)


def backpropagate(output: torch.Tensor, grad: torch.Tensor | None = None) -> None:
    """`output.backward(grad)`, without the 10 µs that its argument checks take."""
    grad = _one(output.shape, output.dtype, output.device) if grad is None else grad
    _run_backward((output,), (grad,), False, False, (), True, True)
