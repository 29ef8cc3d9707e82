"""How a model is cut among several servers.

Each has one run of the flat vector, and so at most one piece of each tensor. Server s of S has every S-th row of each
table from row s on, which also spreads the popular rows. The buffers are server 0's.
"""

import copy
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from psgd.core.blas import LANES, add_scaled_in_part
from psgd.core.layout import Layout, Segment, TableRows, Vector, Wanted

_FINENESS = 8  # a cut is moved by at most half of this fraction of a part


def balanced_edges(
    layout: Layout, servers: int, may_cut: Collection[str], by_rows: Collection[str], prefers_rows: bool
) -> list[int]:
    """Where each part but the first starts. Of the tensors that `may_cut` names, those `by_rows` keep rows whole."""
    starts = [0, *itertools.accumulate(segment.size for segment in layout.parameters)]
    coarsest, edges = layout.dimension / servers / _FINENESS, []
    for server in range(1, servers):
        if not layout.dimension:
            return [0] * (servers - 1)
        ideal = layout.dimension * server // servers
        place = int(np.searchsorted(starts, ideal, "right")) - 1
        name, shape, _ = segment = layout.parameters[place]
        row = math.prod(shape[1:])
        if name not in may_cut:
            step = segment.size
        elif (both := math.lcm(row, LANES)) <= coarsest:
            step = both
        else:
            step = row if name in by_rows or (prefers_rows and 1 < row <= coarsest) else LANES
        edges.append(starts[place] + min(segment.size, round((ideal - starts[place]) / step) * step))
    return sorted(edges)


def even_edges(layout: Layout, servers: int) -> list[int]:
    """For a step that knows no tensors."""
    return [layout.dimension * server // servers // LANES * LANES for server in range(1, servers)]


class StateCuts(ABC):
    """Between the state of a rule on one server, and its parts on several."""

    @abstractmethod
    def joined_state(self, states: Sequence[Any]) -> Any: ...

    @abstractmethod
    def state_of(self, state: Any, part: int) -> Any: ...


class Cuts(StateCuts):
    def __init__(self, layout: Layout, edges: Sequence[int]) -> None:
        self.whole, self.servers = layout, len(edges) + 1
        self.spans = list(itertools.starmap(slice, itertools.pairwise([0, *edges, layout.dimension])))
        starts = [0, *itertools.accumulate(segment.size for segment in layout.parameters)]
        # By part and tensor, the piece among the tensor's values, in the order that they lie in the vector.
        self.pieces = [
            [
                slice(*(min(max(edge, a), b) - a for edge in (span.start, span.stop)))
                for a, b in itertools.pairwise(starts)
            ]
            for span in self.spans
        ]
        self.layouts = list(map(self._layout_of, range(self.servers)))

    def cut(self, vector: Vector, part: int, own: Vector) -> None:
        """Copy a read or an iterate."""
        own.values[:] = vector.values[self.spans[part]]
        rest = own.raw[own.layout.rest_of_read]
        rest[:] = vector.raw[self.whole.rest_of_read][: len(rest)]

    def cut_result(self, result: Vector, part: int, own: Vector) -> None:
        own.values[:] = result.values[self.spans[part]]
        own.raw[own.layout.rest_of_result] = self.rest_of_result(result, part)
        own.rows = self.rows_of(result.rows, part)

    def rest_of_result(self, result: Vector, part: int) -> np.ndarray:
        """Every part gets all the marks, and the count."""
        rest = self.layouts[part].rest_of_result
        return result.raw[len(result.raw) - (rest.stop - rest.start) :]

    def joined(self, raws: Sequence[np.ndarray], whole: Vector | None = None) -> Vector:
        """From the bytes of each part's read or iterate."""
        whole = whole or Vector(self.whole)
        for raw, layout, span in zip(raws, self.layouts, self.spans, strict=True):
            whole.values[span] = raw[layout.value_region].view(layout.dtype)
        whole.raw[self.whole.rest_of_read] = raws[0][self.layouts[0].rest_of_read]
        return whole

    def adder(self, part: int) -> Callable[[np.ndarray, float, np.ndarray], None]:
        """`add_scaled`, with the bits that it would give in the whole vector."""
        span, last = self.spans[part], self.whole.dimension // LANES * LANES
        return functools.partial(add_scaled_in_part, tail=max(0, span.stop - max(span.start, last)))

    def table_of(self, table: np.ndarray, part: int) -> np.ndarray:
        return table[part :: self.servers]

    def joined_table(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        whole = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
        for part, own in enumerate(parts):
            whole[part :: self.servers] = own
        return whole

    def rows_of(self, rows: Sequence[TableRows], part: int) -> list[TableRows]:
        """A table stays among them even with no row, so that every server counts the same steps."""
        chosen = [(each, each.ids % self.servers == part) for each in rows]
        return [TableRows(table, ids[own] // self.servers, values[own]) for (table, ids, values), own in chosen]

    def fetched(self, wanted: Wanted, ask: Callable[[list[Wanted]], Sequence[list[np.ndarray]]]) -> list[np.ndarray]:
        """`ask` gets each server's share of the request, and returns their answers."""
        homes = [ids % self.servers for _, ids in wanted]
        answers = ask(
            [
                [(table, ids[home == part] // self.servers) for (table, ids), home in zip(wanted, homes, strict=True)]
                for part in range(self.servers)
            ]
        )
        rows = [np.empty((len(ids), self.whole.tables[table].width), self.whole.dtype) for table, ids in wanted]
        for part, answer in enumerate(answers):
            for own, home, found in zip(rows, homes, answer, strict=True):
                own[home == part] = found
        return rows

    def joined_state(self, states: Sequence[Any]) -> Any:
        """Of a rule. An array of numbers whose last axis runs along the vector is cut, and all else is shared."""

        def join(arrays: Sequence[np.ndarray]) -> np.ndarray:
            is_cut = all(map(_runs_along, arrays, self.layouts))
            return np.concatenate(arrays, -1) if is_cut else arrays[0]

        return zipped(join, states)

    def state_of(self, state: Any, part: int) -> Any:
        def cut(arrays: Sequence[np.ndarray]) -> np.ndarray:
            return (arrays[0][..., self.spans[part]] if _runs_along(arrays[0], self.whole) else arrays[0]).copy()

        return zipped(cut, [state])

    def _layout_of(self, part: int) -> Layout:
        whole, state = self.whole, (self.whole.buffers, self.whole.counters, self.whole.averages)
        pieces = list(map(_piece_of, whole.parameters, self.pieces[part]))
        tables = [t._replace(shape=(len(range(part, t.shape[0], self.servers)), *t.shape[1:])) for t in whole.tables]
        marks, settings = (region.stop - region.start for region in (whole.mark_region, whole.settings_region))
        buffers, counters, averages = state if part == 0 else ((), (), ())
        return Layout(pieces, buffers, counters, averages, marks, 0, whole.overwrites_unchanged, settings // 8, tables)


def _piece_of(segment: Segment, piece: slice) -> Segment:
    """It has as many axes as its tensor, since an optimizer may go by that."""
    size, row = piece.stop - piece.start, math.prod(segment.shape[1:])
    if size == segment.size:
        return segment
    has_whole_rows = len(segment.shape) > 1 and not (size % row or piece.start % row)
    if not size:
        return segment._replace(shape=(0, *segment.shape[1:]))
    rows, ones = size // row if has_whole_rows else 1, (1,) * len(segment.shape[2:])
    return segment._replace(shape=(rows, *ones, size // rows) if len(segment.shape) > 1 else (size,))


def _runs_along(array: np.ndarray, layout: Layout) -> bool:
    return array.shape[-1:] == (layout.dimension,)


def zipped(join: Callable[[Sequence[np.ndarray]], Any], trees: Sequence[Any]) -> Any:
    """The first of these like trees, with each array replaced by what `join` makes of all the trees' there."""
    first = trees[0]
    if isinstance(first, np.ndarray):
        return join(trees)
    if isinstance(first, dict):
        return {key: zipped(join, [tree[key] for tree in trees]) for key in first}
    if isinstance(first, list | tuple | deque):
        items = [zipped(join, parts) for parts in zip(*trees, strict=True)]
        return (
            deque(items, first.maxlen)
            if isinstance(first, deque)
            else (tuple(items) if isinstance(first, tuple) else items)
        )
    return copy.deepcopy(first) if isinstance(first, np.random.Generator | set) else first
