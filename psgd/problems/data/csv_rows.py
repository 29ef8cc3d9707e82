"""Finding the table in a CSV file: its delimiter, its header, and the lines that hold samples."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from psgd.errors import InputError
from psgd.problems.data.files import line_error
from psgd.problems.data.table import is_missing, to_name, to_number

_DELIMITERS = "\t;|, "  # of two that fit equally well the first wins, so 1,5;2,5 has decimal commas
_BLANKS = " \t\n\xa0\x1a"
_COMMENT = ("# ", "#\t", "#\n")  # a spreadsheet's #N/A or #DIV/0! is none
_OPEN_QUOTE = re.compile(rf'(^|[{_DELIMITERS}])"([^"]|"")*+\Z')  # only at a field's start, so 5" is an inch mark
_SAMPLE_ROWS = 50
ROWS_THAT_SHOW_A_PATTERN = 5

Row = tuple[int, str]  # its first line, and its text


class Sheet(NamedTuple):
    path: Path
    delimiter: str
    width: int
    names: list[str] | None
    header_line: int
    ends_empty: bool  # whether it has no header, and its first rows have an empty field after their last number
    rows: Iterator[Row]


def find_sheet(path: Path, file: Iterable[str], has_header: bool | None) -> Sheet:
    """A row that could be a broken sample is kept, so that it is refused later."""
    rows = _rows(path, file)
    head = list(itertools.islice(rows, _SAMPLE_ROWS))
    delimiter = max(_DELIMITERS, key=lambda mark: sum(_count_numbers(text.split(mark)) for _, text in head))
    cells = [split(path, line, _trimmed(text.removeprefix("# "), delimiter), delimiter) for line, text in head]
    plain = [place for place, (_, text) in enumerate(head) if not text.startswith(_COMMENT)]
    widths = Counter(len(cells[place]) for place in plain if _count_numbers(cells[place]))
    if not widths:
        raise InputError(f"{path} holds no rows of numbers")
    width = max(widths, key=lambda count: (widths[count], count))
    start, *below = itertools.dropwhile(lambda place: _is_title(cells[place], width), plain)
    samples = [cells[place] for place in below if len(cells[place]) == width and cells[place] != cells[start]]
    header = repeat = None
    if has_header is not False and len(cells[start]) == width:
        named = _is_header(cells[start], samples)
        above = cells[start - 1] if start and _count_numbers(cells[start]) and not named else []
        if start - 1 in plain:  # names that do not fit the table are better refused than taken for a title
            has_names_above = len(above) > 1 and (not has_header or len(above) == width - 1)
        else:  # numpy.savetxt writes them as a comment
            has_names_above = len(above) == width and not _count_numbers(above)
        if has_names_above:
            header = start - 1
        elif named or has_header:
            header, start = start, start + 1
            repeat = None if named is False else head[header][1]  # files that were joined end to end have it again
        elif named is None:
            fault = "this row could be the columns' names or a sample; give --header yes or --header no"
            raise line_error(path, head[start][0], fault)
    body = (
        (line, _trimmed(text, delimiter))
        for line, text in itertools.chain(head[start:], rows)
        if text != repeat and not text.startswith(_COMMENT)
    )
    ends_empty = all(
        head[place][1].rstrip(' "\n').endswith(delimiter) and _count_numbers(cells[place][-1:])
        for place in plain
        if place >= start
    )
    if header is None:
        return Sheet(path, delimiter, width, None, 0, ends_empty, body)
    names = list(map(to_name, cells[header]))
    return Sheet(path, delimiter, len(names), names, head[header][0], False, body)


def split(path: Path, line: int, text: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise line_error(path, line, f"{error}; is a quote left open?") from None


def _rows(path: Path, file: Iterable[str]) -> Iterator[Row]:
    """Those that are not empty. pandas would skip lines too, but would not say which."""
    lines = enumerate(file, 1)
    for line, text in lines:
        text = text.removeprefix("\ufeff")  # files that were joined end to end keep their byte order marks
        while '"' in text and text.count('"') % 2 and _OPEN_QUOTE.search(text):
            _, more = next(lines, (0, ""))
            text += more
            if not more or text.startswith(_COMMENT) or len(text) > csv.field_size_limit():
                raise line_error(path, line, "a quote is left open")
        if text.lstrip(_DELIMITERS + _BLANKS + '"'):
            yield line, text


def _trimmed(text: str, delimiter: str) -> str:
    """Without the empty fields at its end."""
    text = text.rstrip(_BLANKS + delimiter)
    while text.endswith(delimiter + '""'):
        text = text[:-2].rstrip(_BLANKS + delimiter)
    return text.lstrip(" ")


def _count_numbers(cells: list[str]) -> int:
    return sum(to_number(cell.strip('" \n')) is not None for cell in cells)


def is_word(cell: str) -> bool:
    return to_number(cell) is None and not is_missing(cell)


def _is_title(cells: list[str], width: int) -> bool:
    """Such as `Sales`, or `Year:,2024` above a wider table."""
    return (len(cells) < width - 1 and is_word(cells[0])) if _count_numbers(cells) else len(cells) != width


def _is_header(cells: list[str], samples: list[list[str]]) -> bool | None:
    """Whether a row is unlike the samples below it, or None if its values leave that open."""
    below = np.array([list(map(to_number, sample)) for sample in samples], float).reshape(-1, len(cells))
    numeric = np.isfinite(below).any(0)
    word_above_numbers = any(map(is_word, itertools.compress(cells, numeric)))
    numbers = [number for cell in cells if (number := to_number(cell)) is not None]
    if not numbers:
        return word_above_numbers
    # pandas calls unnamed columns 0, 1, 2, …
    counts = len(numbers) > 1 and numbers == list(range(len(numbers))) and "." not in "".join(cells)
    if counts and (not cells[0] or (word_above_numbers and len(numbers) > 2)):
        return True
    if len(set(numbers)) < len(cells):
        return False
    return None if counts or _stands_apart(np.array(numbers), below[np.isfinite(below).all(1)]) else False


def _stands_apart(row: np.ndarray, below: np.ndarray) -> bool:
    """Whether a row of numbers is unlike those below, as years or wavelengths are unlike what was measured at them."""
    if len(row) < 2 or not below.size or not np.isfinite(row).all():
        return False
    rows = np.vstack([row, below])
    steps = np.diff(rows)
    runs = (steps == steps[:, :1]).all(1) & (steps[:, 0] != 0) & (100 * abs(steps[:, 0]) <= abs(rows[:, 0]))
    margin = np.ptp(below, axis=0) if len(below) >= ROWS_THAT_SHOW_A_PATTERN else 10 * abs(below).max(0)
    far = (row < below.min(0) - margin) | (row > below.max(0) + margin)
    only_whole = (row % 1 == 0) & ((below % 1 != 0).sum(0) > max(1, len(below) / 2))
    return bool((runs[0] and runs[1:].mean() < 0.5) or (far | only_whole).all())
