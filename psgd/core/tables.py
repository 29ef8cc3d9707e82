"""Sparse tables, which lie on the server alone. A worker asks for some rows as of its read, and returns their gradient.

The server keeps the values that updates replace for as long as some read may ask for them. So a read of a table is
as consistent as a copy would be, and costs nothing until it is used.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from psgd.core.layout import Layout, TableRows, Wanted
from psgd.errors import InputError

_LEAST_HISTORY = 4  # updates that fit between two clear-outs


@functools.cache
def kernels() -> Any:
    from psgd.core import table_kernels  # it loads Numba, which a run without tables can do without

    return table_kernels


def distinct_ids(layout: Layout, table: int, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those in order of first appearance, and each id's place among them."""
    found, places, least, greatest = kernels().distinct(ids)
    name, (rows, *_), _ = layout.tables[table]
    if least < 0 or greatest >= rows:
        raise InputError(f"the id {least or greatest} is out of range for the table {name}, which has {rows:,} rows")
    return found, places


def merged(parts: Iterable[TableRows]) -> list[TableRows]:
    """Their sum, with each table once and each of its rows once."""
    by_table: dict[int, list[TableRows]] = {}
    for part in parts:
        by_table.setdefault(part.table, []).append(part)
    sums = []
    for table, own in sorted(by_table.items()):
        _, ids, values = own[0]
        if len(own) > 1:
            ids, values = np.concatenate([part.ids for part in own]), np.concatenate([part.values for part in own])
        found, places, _, _ = kernels().distinct(ids)
        sums.append(TableRows(table, found, kernels().summed(places, values, len(found))))
    return sums


def stand_in_rows(layout: Layout, wanted: Wanted) -> list[np.ndarray]:
    """For a trial job, where there is no server to ask. Every process makes the same."""
    return [
        np.cos(ids[:, None] + np.arange(layout.tables[table].width) ** 2.0).astype(layout.dtype) / 8
        for table, ids in wanted
    ]


class RowMethod(NamedTuple):
    """An optimizer that moves only the rows that have a gradient, for one step. Without moments it is plain SGD.

    v ← kept v + added g²,   m ← β m + (1 − β) g,   x ← x − lr m / (√v + eps)
    """

    lr: float
    beta: float = 0.0
    kept: float = 0.0
    added: float = 0.0
    eps: float = 0.0
    momentum: np.ndarray | None = None
    squares: np.ndarray | None = None


class _Table:
    def __init__(self, array: np.ndarray) -> None:
        self.rows = array.reshape(len(array), math.prod(array.shape[1:]))
        self.latest = np.zeros(len(array), np.int32)
        self.entries, self.old, self.length = (
            np.zeros((1, 4), np.int64),
            np.zeros((1, self.rows.shape[1]), array.dtype),
            1,
        )

    def make_room(self, count: int, versions: Iterable[int]) -> None:
        self.length = kernels().forget(
            self.latest, self.entries, self.old, self.length, np.array(sorted(versions), int)
        )
        if (size := 2 * self.length + _LEAST_HISTORY * count) > len(self.old):
            self.entries, self.old = (np.resize(part, (2 * size, part.shape[1])) for part in (self.entries, self.old))


class Tables:
    """Only a version that is in `held` can be read once it is past."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self.arrays, self._tables = list(arrays), list(map(_Table, arrays))
        self.held: dict[Hashable, int] = {}  # by who holds it
        # The kernels are loaded now, before the clock starts.
        (nothing,) = merged([TableRows(0, np.zeros(0, np.int64), self._tables[0].rows[:0])])
        self.step(nothing, RowMethod(0.0), 0, 0)
        self.fetch(0, [(0, nothing.ids)])
        self._tables[0].make_room(0, ())

    def fetch(self, version: int, wanted: Wanted) -> list[np.ndarray]:
        gather, tables = kernels().gather, self._tables
        return [gather((t := tables[table]).rows, t.latest, t.entries, t.old, ids, version) for table, ids in wanted]

    def as_of(self, version: int) -> list[np.ndarray]:
        """Copies of the whole tables."""
        rows = self.fetch(version, [(table, np.arange(len(array))) for table, array in enumerate(self.arrays)])
        return [own.reshape(array.shape) for own, array in zip(rows, self.arrays, strict=True)]

    def step(self, gradient: TableRows, method: RowMethod, version: int, read_version: int) -> tuple[float, float]:
        """See `table_kernels.step`."""
        own, count = self._tables[gradient.table], len(gradient.ids)
        if own.length + count > len(own.old):
            own.make_room(count, self.held.values())
        moments = (own.old if moment is None else moment for moment in method[5:])
        length, own.length = own.length, own.length + count
        history = own.latest, own.entries, own.old, length
        return kernels().step(own.rows, *history, *gradient[1:], version, read_version, *moments, method[:5])
