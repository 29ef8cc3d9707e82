"""Short digests of data, to tell whether two processes or two days have the same."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash


def digest(part: Any) -> str:
    """Of arrays, sparse matrices, numbers and text, nested in any way. Other objects count by their attributes."""
    hasher = xxhash.xxh3_64()
    _feed(hasher, part)
    return hasher.hexdigest()


def _feed(hasher: xxhash.xxh3_64, part: Any, objects_left: int = 3) -> None:
    if isinstance(part, Mapping):
        _feed(hasher, sorted(part.items(), key=lambda item: str(item[0])), objects_left)
    elif isinstance(part, list | tuple):
        for item in part:
            _feed(hasher, item, objects_left)
    elif part is None or isinstance(part, str | bytes | int | float) or hasattr(part, "__fspath__"):
        hasher.update(repr(part).encode())
    elif hasattr(part, "tocsr"):
        matrix = part.tocsr()
        _feed(hasher, [matrix.shape, matrix.indptr, matrix.indices, matrix.data])
    elif hasattr(part, "to_dense"):  # a tensor, in any dtype and on any device
        _feed(hasher, part.detach().cpu().to_dense().tolist())
    elif hasattr(part, "__array__") or hasattr(part, "__array_interface__"):
        array = np.asarray(part)
        if array.dtype.hasobject:
            _feed(hasher, array.tolist(), objects_left)
        else:
            hasher.update(f"{array.dtype}{array.shape}".encode())
            hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    else:
        hasher.update(type(part).__name__.encode())
        if objects_left and not callable(part):  # the limit ends cycles
            names = [*getattr(part, "__dict__", ()), *getattr(part, "__slots__", ())]
            _feed(hasher, {name: getattr(part, name, None) for name in names}, objects_left - 1)


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The names under which the two differ."""
    return [name for name in {**first, **second} if first.get(name) != second.get(name)]


def data_changes(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """A dotted name is a data set's attribute, which counts only where both found it to be no cache."""
    return [name for name in differences(first, second) if "." not in name or (name in first and name in second)]
