"""Short digests of data, to tell whether two processes or two days have the same."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash


def digest(part: Any) -> str:
    """Of arrays, sparse matrices, numbers and text, nested in any way. Other objects count by type."""
    hasher = xxhash.xxh3_64()
    _feed(hasher, part)
    return hasher.hexdigest()


def _feed(hasher: xxhash.xxh3_64, part: Any) -> None:
    if isinstance(part, Mapping):
        _feed(hasher, sorted(part.items(), key=lambda item: str(item[0])))
    elif isinstance(part, list | tuple):
        for item in part:
            _feed(hasher, item)
    elif part is None or isinstance(part, str | bytes | int | float):
        hasher.update(repr(part).encode())
    elif hasattr(part, "tocsr"):
        matrix = part.tocsr()
        _feed(hasher, [matrix.shape, matrix.indptr, matrix.indices, matrix.data])
    elif hasattr(part, "__array__"):
        array = np.asarray(part)
        if array.dtype.hasobject:
            _feed(hasher, array.tolist())
        else:
            hasher.update(f"{array.dtype}{array.shape}".encode())
            hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    else:
        hasher.update(type(part).__name__.encode())


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The names under which the two differ."""
    return [name for name in {**first, **second} if first.get(name) != second.get(name)]
