"""CSV and TSV files, with one sample in each row."""

import contextlib
import itertools
import re
import sys
from array import array
from pathlib import Path

import numpy as np

from psgd.console import say
from psgd.errors import InputError
from psgd.problems.data.csv_columns import Columns, choose_columns, match_columns
from psgd.problems.data.csv_rows import Row, Sheet, find_sheet
from psgd.problems.data.decimal_marks import DecimalMarks
from psgd.problems.data.files import line_error, opened_text
from psgd.problems.data.table import Label, Table, is_missing, shown, to_label, to_number

_CELLS_AT_ONCE = 50_000
_ROWS_THAT_SHOW_AN_INDEX = 5
_GROUPED = re.compile(r"\d[,.'\s]\d{3}(?!\d)")


def read_csv(
    path: Path, target: str | None, has_header: bool | None, training: Columns | None
) -> tuple[Table, Columns]:
    """`training` is the training file's columns, if this is a test file."""
    blocks, lines = [], array("q")
    labels: list[Label] = []
    with opened_text(path) as file:
        sheet = find_sheet(path, file, has_header)
        columns = match_columns(path, sheet, training) if training else choose_columns(path, sheet, target)
        marks = DecimalMarks(path, sheet.delimiter)
        converter = _Converter(path, sheet, columns, marks)
        while rows := list(itertools.islice(sheet.rows, 1 + _CELLS_AT_ONCE // sheet.width)):
            blocks.append(converter.features(rows))
            labels.extend(converter.labels(rows))
            lines.extend(row.line for row in rows)
    if not blocks:
        raise InputError(f"{path} holds no rows of numbers")
    marks.check()
    advice = f"the labels are in {columns.describe(columns.label)}; --target chooses another"
    if sheet.header is None and isinstance(labels[0], str) and labels.count(labels[0]) == 1:
        advice += ", and --header yes takes the first row for names"
    table = Table(path, np.concatenate(blocks), labels, lines, f" ({advice})")
    if sheet.header is None and training is None:
        _refuse_unnamed_index(table)
    if _may_lack_labels(sheet, target, training):
        say(
            f"psgd: {path}: the rows end with an empty field, so the labels are taken from column {columns.label + 1}; "
            "if that is a feature, the labels are missing. A header settles it.",
            sys.stderr,
        )
    return table, columns


def _may_lack_labels(sheet: Sheet, target: str | None, training: Columns | None) -> bool:
    """`1,2,` is an ordinary way to save two columns, but also three whose last is empty throughout."""
    width_is_known = len(training.names or ()) <= sheet.width if training else target is not None
    return sheet.ends_empty and sheet.header is None and not width_is_known


def _refuse_unnamed_index(table: Table) -> None:
    height, width = table.features.shape
    first = table.features[:, 0]
    if width > 1 and height >= _ROWS_THAT_SHOW_AN_INDEX and first[0] in (0, 1) and (np.diff(first) == 1).all():
        raise table.error(
            0,
            "the first column counts the rows, so it could be an index or a feature; "
            "add a header, and name the column index to leave it out",
        )


class _Converter:
    """Turns rows of text into numbers."""

    def __init__(self, path: Path, sheet: Sheet, columns: Columns, marks: DecimalMarks) -> None:
        self._path, self._sheet, self._columns, self._marks = path, sheet, columns, marks

    def features(self, rows: list[Row]) -> np.ndarray:
        for row in rows:
            if len(row.cells) != self._sheet.width:
                raise self._ragged(row)
        places = self._columns.features
        values = self._plain_numbers(rows, places)
        if values is None:
            values = np.array([[self._number(row, place) for place in places] for row in rows])
        return values

    def labels(self, rows: list[Row]) -> list[Label]:
        place = self._columns.label
        if (values := self._plain_numbers(rows, [place])) is not None:
            return values.ravel().tolist()
        labels = [to_label(row.cells[place]) for row in rows]
        for row, label in zip(rows, labels, strict=True):
            if not isinstance(label, str):
                self._note_mark(row.line, row.cells[place])
            elif "\n" in row.cells[place].strip():
                raise line_error(self._path, row.line, "a quote is left open")
        return labels

    def _plain_numbers(self, rows: list[Row], places: list[int]) -> np.ndarray | None:
        """The fast path, for cells that are all finite numbers with decimal points."""
        cells = [row.cells[place] for row in rows for place in places]
        text = "".join(cells)
        with contextlib.suppress(ValueError):
            values = np.array(cells, np.float64)
            if np.isfinite(values).all() and "_" not in text:  # Python reads 2024_01 as a number
                if "." in text:
                    self._marks.note(".", ((row.line, row.cells[place]) for row in rows for place in places))
                return values.reshape(len(rows), len(places))
        return None

    def _number(self, row: Row, place: int) -> float:
        cell = row.cells[place]
        number = to_number(cell)
        if number is not None and not is_missing(number):
            self._note_mark(row.line, cell)
            return number
        column = self._columns.describe(place)
        if number is not None or is_missing(cell):
            raise line_error(self._path, row.line, f"{column} is missing or not finite: {shown(cell)}")
        raise line_error(self._path, row.line, f"{shown(cell)} in {column} is not a number{self._advice(row, cell)}")

    def _advice(self, row: Row, cell: str) -> str:
        if _GROUPED.search(cell):
            return "; save numbers without thousands separators"
        if row.line != self._sheet.first_line or any(map(str.isdigit, cell)):
            return ""
        columns = "remove a column of text, or choose it with --target if it holds the labels"
        return f"; {columns}" if self._sheet.header else f"; give --header yes for a row of names, or {columns}"

    def _note_mark(self, line: int, cell: str) -> None:
        self._marks.note("," if "," in cell else ".", [(line, cell)])

    def _ragged(self, row: Row) -> InputError:
        if len(row.cells) < self._sheet.width <= row.fields:
            return line_error(self._path, row.line, f"{self._columns.describe(len(row.cells))} is missing")
        header = self._sheet.header
        others = f"the header on line {header.line} has" if header else "other rows have"
        return line_error(
            self._path, row.line, f"{others} {self._sheet.width} values, but this row has {len(row.cells)}"
        )
