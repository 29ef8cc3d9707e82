"""Finding the table in a CSV file: its delimiter, its header, and where its rows start."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from psgd.errors import InputError
from psgd.problems.data.files import line_error
from psgd.problems.data.table import is_missing, to_number

_DELIMITERS = "\t;|, "  # of two that fit equally well the first wins, so 1,5;2,5 has decimal commas
_SAMPLE_LINES = 50


class Row(NamedTuple):
    line: int
    cells: list[str]  # without the empty ones at the end
    fields: int  # with them


class Sheet(NamedTuple):
    delimiter: str
    width: int
    header: Row | None
    first_line: int  # of the data
    ends_empty: bool  # whether its first rows all have an empty field after their last value
    rows: Iterator[Row]


def find_sheet(path: Path, file: Iterable[str], has_header: bool | None) -> Sheet:
    """`has_header` overrules the guess. A row that could be broken data is kept, so that it is refused later."""
    # Files that were joined end to end keep their byte order marks.
    ahead, lines = itertools.tee(line.removeprefix("\ufeff") for line in file)
    sample = list(itertools.islice(filter(_is_filled, ahead), _SAMPLE_LINES))
    delimiter = max(_DELIMITERS, key=lambda candidate: _numbers_found(sample, candidate))
    rows = _rows(path, lines, delimiter)
    first = list(itertools.islice(rows, _SAMPLE_LINES))
    widths = Counter(len(row.cells) for row in first if _has_number(row.cells))
    if not widths:
        raise InputError(f"{path} holds no rows of numbers")
    width = max(widths, key=lambda count: (widths[count], count))
    start, header = _find_start(path, first, width, has_header)
    if start == len(first):
        raise InputError(f"{path} holds no rows below its header")
    # Files that were joined end to end repeat their header.
    repeat = header.cells if header and not _has_number(header.cells) else None
    body = (row for row in itertools.chain(first[start:], rows) if row.cells != repeat and not _is_comment(row))
    if header:
        header = header._replace(cells=_uncommented(header.cells))
    ends_empty = delimiter != " " and all(row.fields > width for row in first[start:] if not _is_comment(row))
    return Sheet(delimiter, len(header.cells) if header else width, header, first[start].line, ends_empty, body)


def _is_filled(line: str) -> bool:
    return bool(line.strip(_DELIMITERS + '"\n'))


def _numbers_found(lines: list[str], delimiter: str) -> int:
    return sum(to_number(cell.strip('" \n')) is not None for line in lines for cell in line.split(delimiter))


def _rows(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Those that are not empty."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            fields = len(cells)
            while cells and not cells[-1].strip(" \t\xa0\x1a"):
                cells.pop()
            if cells:
                row = Row(line, cells, fields)
                if reader.line_num > line and _is_comment(row):  # the rows below would vanish with it
                    raise line_error(path, line, "a quote is left open")
                yield row
            line = reader.line_num + 1
    except csv.Error as error:
        raise line_error(path, line, f"{error}; is a quote left open?") from None


def _find_start(path: Path, rows: list[Row], width: int, has_header: bool | None) -> tuple[int, Row | None]:
    """The place of the first row of data, and the header."""
    for place, row in enumerate(rows):
        cells = _uncommented(row.cells)
        if len(cells) == width and not (_is_comment(row) and _has_number(cells)):
            if has_header is None and _is_header(path, row, rows[place + 1 :]):
                return place + 1, row
            # Numbers below a row that is one name short are data: R gives its row names no heading.
            if has_header and not (place and len(rows[place - 1].cells) == width - 1 > 1 and _has_number(cells)):
                return place + 1, row
            break
        if _has_number(cells) and not _is_comment(row) and not _is_note(cells, width):
            break
    # Names above the data that do not fit it: better refused than taken for a title.
    above = rows[place - 1]
    if place and has_header is not False and len(above.cells) > 1 and not _is_comment(above):
        return place, above
    return place, None


def _is_note(cells: list[str], width: int) -> bool:
    """Such as `Year:,2024` above a wider table."""
    return len(cells) < width - 1 and to_number(cells[0]) is None and not is_missing(cells[0])


def _is_header(path: Path, row: Row, below: list[Row]) -> bool:
    cells = [cell.strip() for cell in _uncommented(row.cells)]
    numbers = [cell for cell in cells if to_number(cell) is not None]
    words = {(place, cell) for place, cell in enumerate(cells) if cell and to_number(cell) is None}
    further = {pair for other in below if other.cells != row.cells for pair in enumerate(other.cells)}
    names = {(place, cell) for place, cell in words - further if not is_missing(cell)}
    if not numbers:
        return len(names) > 1 or 0 < len(names) == len(words)  # a word that comes again is a label
    # pandas calls unnamed columns 0, 1, 2, …
    counts = len(numbers) > 1 and numbers == [str(count) for count in range(len(numbers))]
    if not counts or names != words or not all(cells[1:]):
        return False
    if cells[0] and not (names and len(numbers) > 2):
        raise line_error(path, row.line, "0, 1, … could be names or data; give --header yes or --header no")
    return True


def _has_number(cells: list[str]) -> bool:
    return any(to_number(cell) is not None for cell in cells)


def _is_comment(row: Row) -> bool:
    """A spreadsheet's #N/A or #DIV/0! is none."""
    return row.cells[0] == "#" or row.cells[0].startswith("# ")


def _uncommented(cells: list[str]) -> list[str]:
    """numpy.savetxt writes its header as a comment."""
    return cells[1:] if cells[0] == "#" else [re.sub("^# ", "", cells[0]), *cells[1:]]
