"""What users' Datasets hold in memory, to tell when it has changed. Fetching every sample would take too long."""

import copy
import marshal
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from psgd.core.fingerprint import differences, digest
from psgd.pytorch.tensors import to_arrays

_FEW = 8  # items in a list that may be one of data sets, transforms or columns
_SMALL = 1000  # items in a container that is compared whole after each callback
_MOST_OBJECTS = 10_000  # that are digested of a list, where Python must visit each


class Contents:
    def __init__(self, datasets: Mapping[str, Any]) -> None:
        self._datasets = {name: dataset for name, dataset in datasets.items() if dataset is not None}
        self._caches: set[str] = set()  # the attributes that fetching changes
        self._has_fetched = False

    def owners(self) -> Iterator[tuple[str, Any]]:
        """The data sets, and the data sets and transforms within them, by dotted name."""
        found = list(self._datasets.items())
        for name, owner in found:
            yield name, owner
            for inner, part in _parts(name, owner):
                is_owner = isinstance(part, Dataset) or (callable(part) and not isinstance(part, type))
                if is_owner and all(part is not known for _, known in found) and len(found) < _SMALL:
                    found.append((inner, part))

    def attributes(self) -> dict[str, Any]:
        """Cheap to take: a number or a small container by its value, and anything else by its identity."""
        tokens = {name: _token(part) for owner in self.owners() for name, part in _parts(*owner)}
        return {name: token for name, token in tokens.items() if name not in self._caches}

    def stored_rows(self) -> dict[str, str]:
        """A digest of each array or list that is as long as its data set."""
        digests = {f"{name}.samples": _list_digest(data) for name, data in self._datasets.items() if type(data) is list}
        for owner_name, owner in self.owners():
            for name, part in _parts(owner_name, owner) if isinstance(owner, Sized) else ():
                is_public = not name.rpartition(".")[2].startswith("_")
                if is_public and name not in self._caches and (found := _row_digest(part, len(owner))):
                    digests[name] = found
        return digests

    @contextmanager
    def noting_caches(self) -> Iterator[None]:
        """Around some fetches. Only the first can still find an array that they fill."""
        before = self.attributes() | self._array_digests()
        yield
        self._caches.update(differences(before, self.attributes() | self._array_digests()))
        self._has_fetched = True

    def _array_digests(self) -> dict[str, str]:
        parts = () if self._has_fetched else (pair for owner in self.owners() for pair in _parts(*owner))
        return {name: digest(to_arrays(part)) for name, part in parts if _is_array(part)}


def copied_apart(part: Any, depth: int = 8) -> Any:
    """A data set or a DataLoader whose attributes can change without the original's. Its bulk is not copied."""
    if depth and isinstance(part, Dataset | DataLoader):
        part = copy.copy(part)
        attributes = getattr(part, "__dict__", {})
        attributes.update({name: copied_apart(inner, depth - 1) for name, inner in attributes.items()})
    elif depth and type(part) in (list, dict) and len(part) <= _MOST_OBJECTS:
        part = copy.copy(part)
        for key in range(len(part)) if isinstance(part, list) else part:
            part[key] = copied_apart(part[key], depth - 1 if isinstance(part[key], Dataset) else 0)
    return part


def _parts(name: str, owner: Any) -> Iterator[tuple[str, Any]]:
    for attribute, part in getattr(owner, "__dict__", {}).items():
        yield f"{name}.{attribute}", part
        if isinstance(part, list | tuple) and len(part) <= _FEW:
            yield from ((f"{name}.{attribute}[{place}]", item) for place, item in enumerate(part))


def _is_array(part: Any) -> bool:
    is_numeric = isinstance(part, np.ndarray) and part.dtype.kind in "biuf" and not isinstance(part, np.memmap)
    return (is_numeric or isinstance(part, torch.Tensor)) and part.ndim > 0


def _token(part: Any, depth: int = 2) -> Any:
    if isinstance(part, int | float | str):
        return repr(part)
    if not isinstance(part, list | tuple | set | dict):
        return id(part)
    if len(part) > _SMALL or not depth:
        return id(part), len(part)
    return [_token(item, depth - 1) for item in ([*part, *part.values()] if isinstance(part, dict) else part)]


def _row_digest(part: Any, rows: int) -> str | None:
    """Text is left out, since it may be a path, which changes when the data moves."""
    if _is_array(part) and len(part) >= rows:
        return digest(to_arrays(part))
    if type(part) is list and len(part) >= rows > 0 and all(row is not None for row in part):
        if isinstance(part[0], tuple) and any(isinstance(item, str) for item in part[0]):
            part = [[item for item in row if not isinstance(item, str)] for row in part]
        if isinstance(part[0], int | float | list | tuple):
            return _list_digest(part)
    return None


def _list_digest(items: list[Any]) -> str:
    try:
        return digest(np.frombuffer(marshal.dumps(items, 2), np.uint8))  # that version never refers back to an object
    except ValueError:
        return digest(to_arrays(items[:: len(items) // _MOST_OBJECTS + 1]))
