"""From row numbers to a batch, for tensors and map-style Datasets."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from psgd.core.fingerprint import digest
from psgd.errors import InputError
from psgd.pytorch.seeding import seeded
from psgd.pytorch.tensors import to_array, to_arrays, to_tensor

_FINGERPRINT_SAMPLES = 16
_SMALL_ROW = 1 << 12  # bytes
_MOST_PARTS = 8  # a longer list holds samples


def checked_data(name: str, data: Any, needs_parts: bool) -> Any:
    """`needs_parts` says that a batch must be (input, target), and so cannot be one stack of samples."""
    if isinstance(data, str) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise InputError(
            f"{name} must be a Dataset, a DataLoader, or a tuple or dict of tensors, not {type(data).__name__}"
        )
    if isinstance(data, list) and 0 < len(data) <= _MOST_PARTS and all(map(_is_column, data)):
        are_as_long, are_alike = (len(set(map(figure, data))) == 1 for figure in (len, np.shape))
        if needs_parts or (are_as_long and not are_alike):
            data = tuple(data)
        elif are_as_long:
            raise InputError(
                f"{name} is a list of {len(data)} like arrays, which may be the parts of the data or {len(data)} "
                "samples; pass a tuple for parts, or one stacked tensor for samples"
            )
    columns = _columns(data)
    if columns is None and isinstance(data, Mapping):
        raise InputError(f"{name} is a dict, so each of its values must be a tensor or an array")
    lengths = [len(data)] if columns is None else [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise InputError(f"the parts of {name} differ in length: {lengths}")
    if not lengths[0]:
        raise InputError(f"{name} is empty")
    return data


def _is_column(part: Any) -> bool:
    return isinstance(part, torch.Tensor | np.ndarray) and part.ndim > 0


def _indexes_as(data: Any, kind: Any) -> bool:
    """A subclass with its own __getitem__ may transform its samples, so no shortcut applies to it."""
    return type(data).__getitem__ is kind.__getitem__


def _columns(data: Any) -> list[Any] | None:
    """The tensors or arrays of data that is nothing more than those."""
    if _indexes_as(data, TensorDataset):
        return list(data.tensors)
    if _is_column(data):
        return [data]
    parts = list(data.values()) if isinstance(data, Mapping) else list(data) if isinstance(data, tuple) else []
    return parts if parts and all(map(_is_column, parts)) else None


class Batches:
    """Gathers whole batches from tensors, and otherwise fetches samples and collates them like a DataLoader."""

    def __init__(self, data: Any, collate_fn: Callable[[list[Any]], Any] | None, float_dtype: torch.dtype) -> None:
        self._subset: np.ndarray | None = None
        while _indexes_as(data, Subset):
            indices = np.asarray(data.indices, np.int64) % len(data.dataset)
            self._subset, data = indices if self._subset is None else indices[self._subset], data.dataset
        self._data, self._collate = data, collate_fn
        columns = _columns(data)
        self._columns = columns and [_as_tensor(column) for column in columns]
        self._gathers = list(map(_gather_from, self._columns or ()))
        # NumPy's default types are seldom the ones that a model and a loss take.
        casts = {"float64": float_dtype, "int32": torch.int64}
        self._casts = [
            (place, casts[column.dtype.name])
            for place, column in enumerate(columns or [])
            if isinstance(column, np.ndarray) and column.dtype.name in casts
        ]
        self.dataset = None if columns else data
        self._keys = list(data) if columns and isinstance(data, Mapping) else None
        self._bare, self._named = _is_column(data), getattr(data, "_make", None)
        self.is_plain = bool(columns) and collate_fn is None  # none of the user's code makes a batch
        self.samples = len(self._subset if self._subset is not None else columns[0] if columns else data)

    def __getitem__(self, rows: np.ndarray) -> Any:
        rows = rows if self._subset is None else self._subset[rows]
        if self._columns is None:
            return (self._collate or default_collate)(fetched(self._data, rows.tolist()))
        parts = [gather(rows) for gather in self._gathers]
        for place, dtype in self._casts:
            parts[place] = parts[place].to(dtype)
        if self._collate:
            return self._collate([self._shaped(sample) for sample in zip(*parts, strict=True)])
        return self._shaped(parts)

    def fingerprint(self) -> str:
        if self._columns is not None:
            return digest([self._subset, *map(to_array, self._columns)])
        rows = np.unique(np.linspace(0, self.samples - 1, _FINGERPRINT_SAMPLES).astype(np.int64))
        rows = rows if self._subset is None else self._subset[rows]
        return digest([self.samples, self._subset, repeatable_digest(lambda: fetched(self._data, rows.tolist()))])

    def labels(self) -> np.ndarray:
        targets = getattr(self._data, "targets", None)
        if targets is None and self._columns is not None:
            targets = _label_of(self._shaped(self._columns))
        elif targets is None:
            targets = [_label_of(self._data[row]) for row in range(len(self._data))]
        try:
            labels = np.asarray(to_arrays(targets)).reshape(len(targets))
        except (TypeError, ValueError):
            raise InputError("a partition by label needs one label for each sample") from None
        return labels if self._subset is None else labels[self._subset]

    def _shaped(self, parts: Any) -> Any:
        if self._keys:
            return dict(zip(self._keys, parts, strict=True))
        return parts[0] if self._bare else self._named(parts) if self._named else parts


def repeatable_digest(fetch: Callable[[], Any]) -> str | None:
    """A Dataset with a generator of its own never repeats a sample, which is no sign of other data."""
    digests = set()
    for _ in range(2):
        with seeded(0):
            digests.add(digest(to_arrays(fetch())))
    return digests.pop() if len(digests) == 1 else None


def fetched(dataset: Any, keys: list[Any]) -> list[Any]:
    return dataset.__getitems__(keys) if getattr(dataset, "__getitems__", None) else [dataset[key] for key in keys]


def _gather_from(column: torch.Tensor) -> Callable[[np.ndarray], torch.Tensor]:
    """NumPy takes a third of the time for small rows, and torch has threads for large ones."""
    if column.layout == torch.strided and column.is_contiguous() and column[:1].nbytes <= _SMALL_ROW:
        with suppress(TypeError, RuntimeError):  # NumPy lacks some dtypes
            array = column.numpy()
            return lambda rows: torch.from_numpy(array.take(rows, 0))
    return lambda rows: column.index_select(0, torch.from_numpy(rows.copy()))


def _as_tensor(column: torch.Tensor | np.ndarray) -> torch.Tensor:
    if isinstance(column, torch.Tensor):
        return column.detach().cpu()
    if column.dtype.kind in "OSU":
        raise InputError(f"an array of {column.dtype} cannot become a tensor; use a Dataset and a collate_fn")
    with warnings.catch_warnings(action="ignore"):  # that the array is read-only; it is only read
        return to_tensor(column.copy() if min(column.strides) < 0 else column)


def _label_of(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        return next((sample[key] for key in ("label", "labels", "target") if key in sample), None)
    return sample[-1] if isinstance(sample, list | tuple) else None
