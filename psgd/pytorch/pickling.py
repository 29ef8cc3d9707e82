"""How torch objects travel to the ranks that psgd starts.

Torch's own pickling copies a whole storage for each view of it, and into the pickle itself. Here a
storage goes once, as an array, which the ranks then map and share.
"""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parametrize

from psgd.pytorch.optimizers import attributes_of
from psgd.pytorch.tensors import map_leaves

_SHARED_FROM = 1 << 16  # bytes; a smaller storage is copied, so that it can still be resized
# The tensors that were on a GPU when they were sent, by id. A worker puts them on its own.
FROM_A_DEVICE: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


class _Storage:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage, self.tensors, self.address = storage, 0, 0

    def __reduce__(self) -> tuple[Any, ...]:
        as_bytes = torch.empty(0, dtype=torch.uint8).set_(self.storage.cpu())
        self.address = as_bytes.data_ptr()
        return _storage_of, (as_bytes.numpy(),)


def _storage_of(array: np.ndarray) -> torch.UntypedStorage:
    tensor = torch.from_numpy(array)
    return (tensor if len(array) >= _SHARED_FROM else tensor.clone()).untyped_storage()


def _tensor_of(storage: torch.UntypedStorage, dtype: torch.dtype, place: tuple[Any, ...], grad: bool) -> torch.Tensor:
    return torch.empty(0, dtype=dtype).set_(storage, *place).requires_grad_(grad)


def _from_a_device(make: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
    tensor = make(*arguments)
    FROM_A_DEVICE[id(tensor)] = tensor
    return tensor


def is_on_a_device(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def _set_attributes(target: object, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


def _set_hooks(parameter: torch.nn.Parameter, state: tuple[dict[str, Any], list[Any], list[Any]]) -> None:
    """Torch's own pickling drops them, and with them any mask on a gradient."""
    attributes, on_gradient, after_accumulation = state
    _set_attributes(parameter, attributes)
    for hook in on_gradient:
        parameter.register_hook(hook)
    for hook in after_accumulation:
        parameter.register_post_accumulate_grad_hook(hook)


class TorchReducer:
    """Tensors arrive on the CPU, so that the server never touches a GPU."""

    def __init__(self) -> None:
        self._storages: dict[tuple[torch.device, int, int], _Storage] = {}
        self._for_the_server: set[int] = set()

    def unshared_addresses(self) -> set[int]:
        """Of the storages pickled so far that only one tensor uses."""
        return {each.address for each in self._storages.values() if each.tensors == 1}

    def __call__(self, obj: Any) -> Any:
        reduced = self._reduced(obj)
        is_tensor = isinstance(obj, torch.Tensor) and reduced is not NotImplemented
        if is_tensor and is_on_a_device(obj) and id(obj) not in self._for_the_server:
            return _from_a_device, (reduced[0], *reduced[1]), *reduced[2:]
        return reduced

    def _reduced(self, obj: Any) -> Any:
        if isinstance(obj, torch.optim.Optimizer):
            map_leaves(list(obj.state.values()), torch.Tensor, lambda tensor: self._for_the_server.add(id(tensor)))
            return object.__new__, (type(obj),), attributes_of(obj), None, None, _set_attributes
        if isinstance(obj, torch.nn.Module) and parametrize.is_parametrized(obj):  # it refuses to be pickled
            return object.__new__, (type(obj),), vars(obj), None, None, _set_attributes
        if type(obj) is torch.nn.Parameter:
            hooks = [
                list((getattr(obj, kind) or {}).values()) for kind in ("_backward_hooks", "_post_accumulate_grad_hooks")
            ]
            return torch.nn.Parameter, (obj.data, obj.requires_grad), (vars(obj), *hooks), None, None, _set_hooks
        if type(obj) is not torch.Tensor or obj.layout != torch.strided or obj.is_quantized or obj.is_meta:
            return NotImplemented
        if obj.is_conj() or obj.is_neg():  # its storage holds other values
            return NotImplemented
        storage = obj.untyped_storage()
        shared = self._storages.setdefault((storage.device, storage.data_ptr(), storage.nbytes()), _Storage(storage))
        shared.tensors += 1
        place = (obj.storage_offset(), tuple(obj.shape), obj.stride())
        return (
            _tensor_of,
            (shared, obj.dtype, place, obj.requires_grad),
            vars(obj),
            None,
            None,
            _set_attributes,
        )
