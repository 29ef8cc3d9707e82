"""CSV and TSV files, with one sample in each row. pandas parses them, a block of rows at a time."""

import contextlib
import io
import itertools
import math
import re
from array import array
from pathlib import Path
from typing import Any

import numpy as np

from psgd.errors import InputError
from psgd.problems.data.csv_columns import Columns, choose_columns, match_columns
from psgd.problems.data.csv_rows import ROWS_THAT_SHOW_A_PATTERN, Row, Sheet, find_sheet, split
from psgd.problems.data.files import line_error, opened_text
from psgd.problems.data.table import Label, Table, is_missing, shown, to_label, to_number

_ROWS_AT_ONCE = 10_000
_GROUPED = re.compile(r"\d[,.'\s]\d{3}(?!\d)")
_PERHAPS_THOUSANDS = re.compile(r"\s*[-+−]?[1-9]\d{0,2}[.,]\d{3}\s*")


def read_csv(
    path: Path, target: str | None, has_header: bool | None, training: Columns | None
) -> tuple[Table, Columns]:
    """`training` is the training file's columns, if this is a test file."""
    values, lines, columns, mark = array("d"), array("q"), None, None
    labels: Any = array("d")  # a quarter of a list's size, for as long as they are numbers
    with opened_text(path) as file:
        sheet = find_sheet(path, file, has_header)
        # Memory asks for fewer rows if they are wide, and pandas' cost for each column of each block asks for more.
        while rows := list(itertools.islice(sheet.rows, 1 + _ROWS_AT_ONCE // math.isqrt(sheet.width))):
            mark = mark or _decimal_mark(sheet, rows)
            block = _Block(sheet, rows, mark or ".")
            if columns is None:
                frame = block.frame
                columns = match_columns(sheet, frame, training) if training else choose_columns(sheet, frame, target)
                # Row numbers are read too, or a last row of totals would pass for a sample.
                numbered = [0] if frame[0].dtype.kind == "i" and columns.label and not training else []
            values.frombytes(block.numbers(numbered + columns.features)[:, len(numbered) :].tobytes())
            more = block.cells(columns.label)
            if isinstance(labels, array) and str in map(type, more):
                labels = labels.tolist()
            labels.extend(more)
            lines.extend(line for line, _ in rows)
    if columns is None:
        raise InputError(f"{path} holds no rows below its header")
    advice = f"the labels are in {_describe(sheet, columns.label)}; --target chooses another"
    if not sheet.names and labels.count(labels[0]) == 1:
        advice += ", and --header yes takes the first row for names"
    table = Table(path, np.frombuffer(values).reshape(len(lines), -1), labels, lines, f" ({advice})")
    if not sheet.names and not training:
        _refuse_unnamed_index(table)
    return table, columns


def _describe(sheet: Sheet, place: int) -> str:
    return f"column {sheet.names[place]!r}" if sheet.names and sheet.names[place] else f"column {place + 1}"


def _refuse_unnamed_index(table: Table) -> None:
    height, width = table.features.shape
    first = table.features[:, 0]
    if width > 1 and height >= ROWS_THAT_SHOW_A_PATTERN and first[0] in (0, 1) and (np.diff(first) == 1).all():
        raise table.error(
            0,
            "the first column counts the rows, so it could be an index or a feature; "
            "add a header, and name the column index to leave it out",
        )


def _decimal_mark(sheet: Sheet, rows: list[Row]) -> str | None:
    """That of the first number to show it, as 0,125 does and 1,500 does not; or else the delimiter's usual one."""
    usual = None
    for line, text in rows:
        if "." in text or ("," in text and (sheet.delimiter != "," or '"' in text)):
            for cell in split(sheet.path, line, text, sheet.delimiter):
                if ("." in cell or "," in cell) and to_number(cell) is not None:
                    if not _PERHAPS_THOUSANDS.fullmatch(cell):
                        return "." if "." in cell else ","
                    usual = "," if sheet.delimiter == ";" else "."
    return usual


class _Block:
    """Some rows as pandas reads them. Only the columns that it leaves as text are looked at cell by cell."""

    def __init__(self, sheet: Sheet, rows: list[Row], mark: str) -> None:
        self._sheet, self._rows, self._mark = sheet, rows, mark
        self.frame = self._parse()

    def numbers(self, places: list[int]) -> np.ndarray:
        frame = self.frame
        if texts := [place for place, dtype in enumerate(frame.dtypes) if dtype.kind not in "fiub"]:
            frame = frame.copy(deep=False)
        for place in texts:
            cells = self.cells(place) if place in places else [0.0] * len(frame)
            frame[place] = [np.nan if isinstance(cell, str) else cell for cell in cells]
        values = frame.to_numpy(np.float64)[:, places]
        if not np.isfinite(values).all():
            row, column = np.argwhere(~np.isfinite(values))[0]
            raise self._not_a_number(row, places[column])
        return values

    def cells(self, place: int) -> list[Label]:
        column = self.frame[place]
        if column.dtype.kind in "fiub":
            return column.to_numpy(np.float64).tolist()
        texts = list(map(str, column.tolist()))
        meanings = {text: to_label(text) for text in dict.fromkeys(texts)}
        for text, meaning in meanings.items():
            if "\n" in text.strip():
                raise self._error(texts.index(text), "a quote is left open")
            if not isinstance(meaning, str) and ("." if self._mark == "," else ",") in text:
                fault = f"{shown(text)} could have a thousands separator, as decimals are marked by {self._mark!r}"
                raise self._error(texts.index(text), f"{fault}; save all numbers with decimal points and no grouping")
        return [meanings[text] for text in texts]

    def _parse(self) -> Any:
        import pandas as pd

        sheet = self._sheet
        is_exact = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)  # before, the last bit could be wrong
        with contextlib.suppress(pd.errors.ParserError):
            frame = pd.read_csv(
                io.BytesIO("\n".join(text for _, text in self._rows).encode()),
                sep=r"\s+" if sheet.delimiter == " " else sheet.delimiter,
                decimal=self._mark,
                header=None,
                skipinitialspace=True,
                na_filter=False,
                low_memory=False,
                **({} if is_exact else {"float_precision": "round_trip"}),
            )
            # pandas pads a short row with empty text.
            if frame.shape == (len(self._rows), sheet.width) and not (frame.iloc[:, -1] == "").any():
                return frame
        raise self._ragged()

    def _ragged(self) -> InputError:
        sheet = self._sheet
        others = f"the header on line {sheet.header_line} has" if sheet.names else "other rows have"
        for row, (line, text) in enumerate(self._rows):
            cells = split(sheet.path, line, text, sheet.delimiter)
            if len(cells) != sheet.width or not cells[-1]:
                missing = f", so {_describe(sheet, len(cells))} is missing" if len(cells) < sheet.width else ""
                return self._error(row, f"{others} {sheet.width} values, but this row has {len(cells)}{missing}")
        return self._error(0, "a quote is left open in this row or below")

    def _not_a_number(self, row: int, place: int) -> InputError:
        cell, column = str(self.frame.at[row, place]), _describe(self._sheet, place)
        missing = is_missing(to_label(cell))
        fault = f"{shown(cell)} in {column} is {'missing or not finite' if missing else 'not a number'}"
        if _GROUPED.search(cell):
            fault += "; save numbers without thousands separators"
        elif not missing and all(isinstance(other, str) for other in self.cells(place)):
            fault += "; remove a column of text, or choose it with --target if it holds the labels"
        if row == 0 and not self._sheet.names:
            fault += "; give --header yes if the first row holds names"
        return self._error(row, fault)

    def _error(self, row: int, fault: str) -> InputError:
        return line_error(self._sheet.path, self._rows[row][0], fault)
