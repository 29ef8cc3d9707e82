"""The loops over a table's rows. None visits a row that it was not given. This loads Numba.

A table's history is a list of entries from place 1 on. `old[p]` is a value that a row had, and `entries[p]` says which
row, the last version that had this value, the row's entry before it, and how many updates lie between it and the next.
`latest[row]` is the row's last entry, or 0.
"""

import numpy as np

from psgd.compiling import compiled, vectorised
from psgd.core.overlap_kernel import share_of

ROW, UNTIL, BEFORE, UPDATES = range(4)


@compiled
def distinct(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, int, int]:
    """Those in order of first appearance, each id's place among them, and the least and the greatest."""
    bits = 3
    while 1 << bits < 2 * len(ids):
        bits += 1
    seen, found, places = np.full(1 << bits, -1, np.int64), np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    count = least = greatest = 0
    for at in range(len(ids)):
        row = ids[at]
        cell = np.int64((np.uint64(row) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - bits))
        while seen[cell] >= 0 and found[seen[cell]] != row:
            cell = (cell + 1) & (len(seen) - 1)
        if seen[cell] < 0:
            seen[cell], found[count] = count, row
            count += 1
        places[at], least, greatest = seen[cell], min(least, row), max(greatest, row)
    return found[:count], places, least, greatest


@compiled
def summed(places: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros((count, values.shape[1]), values.dtype)
    for at in range(len(places)):
        total, part = sums[places[at]], values[at]
        for j in range(len(part)):
            total[j] += part[j]
    return sums


@compiled
def gather(
    table: np.ndarray, latest: np.ndarray, entries: np.ndarray, old: np.ndarray, ids: np.ndarray, version: int
) -> np.ndarray:
    """These rows as of that version. The first two loops do not branch, so that their cache misses overlap."""
    rows, places = np.empty((len(ids), table.shape[1]), table.dtype), latest[ids]
    for at in range(len(ids)):
        row, source = rows[at], table[ids[at]]
        for j in range(len(row)):
            row[j] = source[j]
    for at in range(len(ids)):
        place, found = places[at], 0
        while place and entries[place, UNTIL] >= version:
            place, found = entries[place, BEFORE], place
        if found:
            row, source = rows[at], old[found]
            for j in range(len(row)):
                row[j] = source[j]
    return rows


@vectorised
def step(
    table: np.ndarray,
    latest: np.ndarray,
    entries: np.ndarray,
    old: np.ndarray,
    length: int,
    ids: np.ndarray,
    gradients: np.ndarray,
    version: int,
    read_version: int,
    momentum: np.ndarray,
    squares: np.ndarray,
    method: tuple[float, float, float, float, float],
) -> tuple[float, float]:
    """Note the rows' values after the history's `length` entries, and make a `tables.RowMethod`'s step on them.

    A row that has changed since `read_version` makes its share under the overlap rule, with those changes as its delay.
    Returns the fall in loss that the rows made and that they promised, in the same unit.
    """
    number, width, made, promised = table.dtype.type, table.shape[1], 0.0, 0.0
    lr, beta, kept, added, eps = method[0], method[1], number(method[2]), number(method[3]), number(method[4])
    scales = np.ones(width, table.dtype)
    for at in range(len(ids)):  # apart from the arithmetic, so that the cache misses overlap
        row, place = ids[at], length + at
        entries[place, ROW], entries[place, UNTIL], entries[place, UPDATES] = row, version, 1
        entries[place, BEFORE], latest[row] = latest[row], place
        noted, x = old[place], table[row]
        for j in range(width):
            noted[j] = x[j]
        if added:
            v, g = squares[row], gradients[at]
            for j in range(width):
                v[j] = kept * v[j] + added * g[j] * g[j]
    for at in range(len(ids)):
        x, g, place, found, delay = table[ids[at]], gradients[at], entries[length + at, BEFORE], 0, 0
        if added:
            v = squares[ids[at]]
            for j in range(width):
                scales[j] = number(1) / (np.sqrt(v[j]) + eps)
        while place and entries[place, UNTIL] >= read_version:
            place, found, delay = entries[place, BEFORE], place, delay + entries[place, UPDATES]
        share, late, overlap, own = 1.0, 1.0, number(0), number(0)
        for j in range(width):
            own += g[j] * g[j] * scales[j]
        if found:
            read = old[found]
            for j in range(width):
                overlap += g[j] * (x[j] - read[j])
            share, late = share_of(overlap, lr * own, beta, float(delay)), beta ** float(delay)
        made, promised = made + share * lr * own, promised + lr * own
        if beta:
            m, joining, at_once = momentum[ids[at]], number((1 - beta) * share * late), number(share * (1 - late))
            for j in range(width):
                m[j] = number(beta) * m[j] + joining * g[j]
                x[j] -= number(lr) * scales[j] * (m[j] + at_once * g[j])
        else:
            for j in range(width):
                x[j] -= number(lr * share) * scales[j] * g[j]
    return made, promised


@compiled
def forget(latest: np.ndarray, entries: np.ndarray, old: np.ndarray, length: int, versions: np.ndarray) -> int:
    """Keep only the values that one of these rising versions had, and return the new length."""
    is_needed = np.zeros(length, np.bool_)
    for place in range(1, length):
        before = entries[place, BEFORE]
        first = np.searchsorted(versions, entries[before, UNTIL] + 1 if before else 0)
        is_needed[place] = first < len(versions) and versions[first] <= entries[place, UNTIL]
        latest[entries[place, ROW]] = 0
    end = 1
    for place in range(1, length):
        row = entries[place, ROW]
        if is_needed[place]:
            for j in range(4):
                entries[end, j] = entries[place, j]
            for j in range(old.shape[1]):
                old[end, j] = old[place, j]
            entries[end, BEFORE], latest[row] = latest[row], end
            end += 1
        elif latest[row]:
            entries[latest[row], UPDATES] += entries[place, UPDATES]
    return end
