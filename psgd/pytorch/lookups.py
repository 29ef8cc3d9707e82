"""A worker's way to the rows of a table, which it does not have.

During psgd's passes, each table's weight is of a subclass that sees every use of it. A lookup fetches its rows and
works on that copy. Any other use of the values fetches the whole table, which is right, though slow.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from psgd.core.layout import TableRows, Vector
from psgd.core.tables import distinct_ids, kernels, merged
from psgd.errors import InputError
from psgd.pytorch.tensors import map_leaves

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad", "is_leaf", "is_cuda", "is_sparse")
_METHODS = (
    "size", "dim", "numel", "__len__", "is_floating_point", "element_size", "get_device",
    "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros",
)  # fmt: skip
_WITHOUT_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(torch.Tensor, name) for name in _METHODS),
    torch.Tensor.grad.__set__,  # type: ignore[union-attr]
}
_LIKE_THE_SECOND = (torch.Tensor.type_as, torch.Tensor.to)


class _Table(nn.Parameter):
    places: ClassVar[dict[int, tuple["Lookups", int]]] = {}  # by a weight's id

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in (functional.embedding, functional.embedding_bag) and type(arguments[1]) is cls:
            lookups, table = cls.places[id(arguments[1])]
            return lookups.look_up(table, function, arguments[0], keywords)
        needs_values = type(arguments[0]) is cls if function in _LIKE_THE_SECOND else function not in _WITHOUT_VALUES

        def replaced(weight: "_Table") -> torch.Tensor:
            lookups, table = cls.places[id(weight)]
            return lookups.whole(table) if needs_values else lookups.likenesses[table]

        return function(*map_leaves(arguments, cls, replaced), **map_leaves(keywords, cls, replaced))


class _Source(NamedTuple):
    """Where in a batch a lookup's ids lay."""

    table: int
    tensor: int  # its place among the batch's
    view: tuple[Any, ...] | None  # for `as_strided`; None for all of it


class _Copy(NamedTuple):
    table: int
    ids: np.ndarray  # distinct
    places: np.ndarray | None  # of the leaf's rows among the ids; None if it has one row for each
    padding: int | None  # an id that gets no gradient
    leaf: torch.Tensor


class Lookups:
    """Each fetch waits for the server. So a job's first also asks for the ids that lie where the last job's did."""

    def __init__(self, weights: Sequence[nn.Parameter], read: Vector, device: torch.device) -> None:
        self._weights, self._read, self._device = weights, read, device
        self._is_on_cpu = device.type == "cpu"
        self._sources: dict[_Source, None] = {}
        self.read_whole: set[int] = set()  # the tables that have been
        self.bypassed: set[int] = set()  # those that got a gradient unseen, as from C++
        self.likenesses = [w.new_zeros((), device=device).expand(w.shape).requires_grad_() for w in weights]
        merged([TableRows(0, np.zeros(0, np.int64), np.zeros((0, 1), read.layout.dtype))])  # its kernels load now
        self.begin(None)

    def __enter__(self) -> None:
        for table, weight in enumerate(self._weights):
            _Table.places[id(weight)], weight.__class__ = (self, table), _Table

    def __exit__(self, *error: object) -> None:
        for weight in self._weights:
            weight.__class__ = nn.Parameter
            _, table = _Table.places.pop(id(weight))
            if weight.grad is not None:
                weight.grad = None
                self.bypassed.add(table)
        self.begin(None)
        for table in self.bypassed:
            name = self._read.layout.tables[table].name
            raise InputError(f"the table {name} is used in code that psgd cannot follow; give it sparse=False")

    def begin(self, batch: Any) -> None:
        """Before a pass."""
        self._batch = batch
        self._tensors: list[torch.Tensor] | None = None  # the batch's, from the first lookup on
        self._ahead: list[tuple[_Source, np.ndarray, Any]] = []  # with the ids, and what `_rows` returns for them
        self._wholes: dict[int, torch.Tensor] = {}
        self._copies: list[_Copy] = []

    def look_up(self, table: int, function: Any, ids: torch.Tensor, keywords: dict[str, Any]) -> torch.Tensor:
        if ids.is_floating_point() or ids.is_nested or ids.dtype == torch.bool:
            raise InputError(f"the table {self._read.layout.tables[table].name} takes a plain tensor of whole numbers")
        flat = _flat(ids)
        found, places, rows = self._rows(table, ids, flat)
        padding = keywords["padding_idx"]
        padding = padding and padding % self._read.layout.tables[table].shape[0]
        if function is functional.embedding and keywords["max_norm"] is None:
            output = rows.take(places, 0).reshape(*ids.shape, rows.shape[1])
            # The output itself is the leaf, which spares autograd a scatter. Its copy may be changed in place.
            return self._leaf(table, found, places, padding, output).clone()
        at = np.flatnonzero(found == padding).tolist() if padding is not None else []
        keywords = keywords | {"sparse": False, "padding_idx": at[0] if at else None}
        within = torch.from_numpy(places.reshape(ids.shape)).to(ids)
        return function(within, self._leaf(table, found, None, padding, rows), **keywords)

    def whole(self, table: int) -> torch.Tensor:
        self.read_whole.add(table)
        if table not in self._wholes:
            ids = np.arange(self._read.layout.tables[table].shape[0])
            self._wholes[table] = self._leaf(table, ids, None, None, self._read.fetch([(table, ids)])[0])
        return self._wholes[table]

    def gradients(self) -> list[TableRows]:
        """After the backward pass."""
        parts = []
        for table, ids, places, padding, leaf in self._copies:
            if (gradient := leaf.grad) is not None:
                values = np.ascontiguousarray(gradient.numpy(force=True)).reshape(-1, gradient.shape[-1])
                values = values if places is None else kernels().summed(places, values, len(ids))
                if padding is not None:
                    ids, values = ids[ids != padding], values[ids != padding]
                parts.append(TableRows(table, ids, values))
        self._copies = []
        return parts if len({part.table for part in parts}) == len(parts) else merged(parts)

    def _leaf(
        self, table: int, ids: np.ndarray, places: np.ndarray | None, padding: int | None, rows: np.ndarray
    ) -> torch.Tensor:
        leaf = torch.from_numpy(rows) if self._is_on_cpu else torch.from_numpy(rows).to(self._device)
        if torch.is_grad_enabled():
            self._copies.append(_Copy(table, ids, places, padding, leaf))
        return leaf.requires_grad_(not torch.is_inference_mode_enabled())

    def _rows(self, table: int, ids: torch.Tensor, flat: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct ids, each id's place among them, and their rows."""
        if self._tensors is None:
            self._fetch_ahead()
        for at, (source, expected, answer) in enumerate(self._ahead):
            if source.table == table and expected.tobytes() == flat.tobytes():
                self._sources[self._ahead.pop(at)[0]] = None
                return answer
        self._note_source(table, ids)
        found, places = distinct_ids(self._read.layout, table, flat)
        return found, places, self._read.fetch([(table, found)])[0]

    def _fetch_ahead(self) -> None:
        self._tensors = []
        if self._batch is None:
            return
        map_leaves(self._batch, torch.Tensor, self._tensors.append)
        sources, self._sources, expected = self._sources, {}, []
        for source in sources:
            with suppress(IndexError, RuntimeError, InputError):  # this batch is of another make
                tensor = self._tensors[source.tensor]
                ids = tensor if source.view is None else tensor.as_strided(*source.view)
                flat = _flat(ids)
                expected.append((source, flat, *distinct_ids(self._read.layout, source.table, flat)))
        answers = self._read.fetch([(source.table, found) for source, _, found, _ in expected]) if expected else []
        self._ahead = [(*each[:2], (*each[2:], rows)) for each, rows in zip(expected, answers, strict=True)]

    def _note_source(self, table: int, ids: torch.Tensor) -> None:
        for place, tensor in enumerate(self._tensors or ()):
            if tensor is ids:
                self._sources[_Source(table, place, None)] = None
            elif tensor is ids._base:
                self._sources[_Source(table, place, (ids.shape, ids.stride(), ids.storage_offset()))] = None


def _flat(ids: torch.Tensor) -> np.ndarray:
    return np.array(ids.numpy(force=True), np.int64, order="C").reshape(-1)
