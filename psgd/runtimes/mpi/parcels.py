"""Rows of tables as one run of bytes: a request has ids, an answer values, and a result both."""

import struct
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


def size_of_answer(wanted: Wanted, layout: Layout) -> int:
    return size_with_both(wanted, layout) - sum(ids.nbytes for _, ids in wanted)


def largest_size(layout: Layout) -> int:
    """Of a result. A request that names a table several times must be kept within this."""
    return 8 + sum(24 + 8 * table.shape[0] + table.nbytes for table in layout.tables)


def pack(parts: Sequence[TableRows], room: np.ndarray | None = None) -> np.ndarray:
    """Into `room`, or new memory: the number of parts, three numbers for each, all ids, and all values."""
    outline, size = [len(parts)], 8
    for table, ids, values in parts:
        outline += table, len(ids), len(values)
        size += 24 + ids.nbytes + values.nbytes
    raw = np.empty(size, np.uint8) if room is None else room[:size]
    pieces = (*(part[1] for part in parts), *(part[2] for part in parts))
    struct.pack_into(f"{len(outline)}q", memory := raw.data, 0, *outline)
    at = 8 * len(outline)
    for piece in pieces:
        if piece.size:
            memory[at : (at := at + piece.nbytes)] = piece.data.cast("B")
    return raw


def unpack(raw: np.ndarray, layout: Layout) -> list[TableRows]:
    """As views. `raw` may go on past the parcel."""
    outline, parts = struct.unpack_from(f"{3 * struct.unpack_from('q', raw.data)[0]}q", raw.data, 8), []
    at, edge = 8 + 8 * len(outline), 8 + 8 * (len(outline) + sum(outline[1::3]))
    for table, count, rows in zip(outline[::3], outline[1::3], outline[2::3], strict=True):
        ids = np.ndarray(count, np.int64, raw, at) if count else _NO_IDS
        values = np.ndarray((rows, layout.tables[table].width), layout.dtype, raw, edge)
        parts.append(TableRows(table, ids, values))
        at, edge = at + 8 * count, edge + values.nbytes
    return parts
