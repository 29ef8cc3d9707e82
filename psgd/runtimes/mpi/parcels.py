"""Rows of tables as one run of bytes: a request has ids, an answer values, and a result both."""

from collections.abc import Sequence

import numpy as np

from psgd.core.layout import Fetch, Layout, TableRows, Wanted

_NO_IDS, _NO_VALUES = np.zeros(0, np.int64), np.zeros((0, 0), np.float32)


def request_for(wanted: Wanted) -> list[TableRows]:
    return [TableRows(table, ids, _NO_VALUES) for table, ids in wanted]


def answer_to(request: np.ndarray, layout: Layout, fetch: Fetch) -> list[TableRows]:
    wanted = [(table, ids) for table, ids, _ in unpack(request, layout)]
    return [TableRows(table, _NO_IDS, rows) for (table, _), rows in zip(wanted, fetch(wanted), strict=True)]


def size_with_both(wanted: Wanted, layout: Layout) -> int:
    """Of the ids and their values."""
    return 8 + sum(24 + len(ids) * (8 + layout.tables[table].width * layout.dtype.itemsize) for table, ids in wanted)


def largest_size(layout: Layout) -> int:
    """Of a result. A request that names a table several times must be kept within this."""
    return 8 + sum(24 + 8 * table.shape[0] + table.nbytes for table in layout.tables)


def pack(parts: Sequence[TableRows], room: np.ndarray | None = None) -> np.ndarray:
    """Into `room`, or new memory: the number of parts, three numbers for each, all ids, and all values."""
    size = 8 + sum(24 + ids.nbytes + values.nbytes for _, ids, values in parts)
    raw = np.empty(size, np.uint8) if room is None else room[:size]
    outline = [len(parts), *(n for table, ids, values in parts for n in (table, len(ids), len(values)))]
    edge = 8 * (len(outline) + sum(outline[2::3]))
    np.concatenate([outline, *(part.ids for part in parts)], out=raw[:edge].view(np.int64))
    if values := [part.values.reshape(-1) for part in parts if part.values.size]:
        np.concatenate(values, out=raw[edge:].view(values[0].dtype))
    return raw


def unpack(raw: np.ndarray, layout: Layout) -> list[TableRows]:
    """As views. `raw` may go on past the parcel."""
    numbers = raw[: len(raw) // 8 * 8].view(np.int64)
    outline, parts = numbers[1 : 1 + 3 * numbers[0]].tolist(), []
    at, edge = 1 + len(outline), 8 * (1 + len(outline) + sum(outline[1::3]))
    for place in range(0, len(outline), 3):
        table, ids, rows = outline[place : place + 3]
        values = np.ndarray((rows, layout.tables[table].width), layout.dtype, raw, edge)
        parts.append(TableRows(table, numbers[at : at + ids], values))
        at, edge = at + ids, edge + values.nbytes
    return parts
