"""Rows of features with a label each, as the LIBSVM, CSV and npz readers return them, and what a cell stands for."""

import math
import re
import reprlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from psgd.errors import InputError
from psgd.problems.data.files import line_error

Label = float | str

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|[-+]?(inf|infinity|nan)", re.IGNORECASE | re.ASCII)
_TRUTHS = {"true": 1.0, "false": 0.0}
_MISSING = {"", "?", "na", "n/a", "#n/a", "<na>", "null", "\\n"}


@dataclass
class Table:
    path: Path
    features: Any  # finite float64, in an ndarray or a scipy CSR matrix
    labels: Sequence[Label]
    lines: Sequence[int] | None = None  # each row's line, in a text file
    advice: str = ""  # for a user whose labels look wrong

    def error(self, row: int, fault: str) -> InputError:
        if self.lines is None:
            return InputError(f"{self.path}, row {row + 1}: {fault}")
        return line_error(self.path, self.lines[row], fault)


def to_number(cell: str) -> float | None:
    """With either decimal mark; whether a file may use that mark is for its reader to say."""
    cell = cell.strip().replace(",", ".").replace("−", "-")
    return float(cell) if _NUMBER.fullmatch(cell) else _TRUTHS.get(cell.lower())


def to_label(cell: str) -> Label:
    """So that 1, +1 and 1.0 are one label, and so are Yes and yes."""
    number = to_number(cell)
    return to_name(cell) if number is None else number


def to_name(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).split()).casefold()


def is_missing(value: Label) -> bool:
    return to_name(value) in _MISSING if isinstance(value, str) else not math.isfinite(value)


def shown(value: Label) -> str:
    return reprlib.repr(value) if isinstance(value, str) else f"{value:.12g}"
