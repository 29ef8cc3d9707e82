"""Rows of features with a label each, as the LIBSVM, CSV and npz readers return them, and what a cell stands for."""

import functools
import math
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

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


def real_labels(table: Table, training: Table) -> np.ndarray:
    """Numbers mean the same in any file, so `training` has no say."""
    _refuse_missing(table)
    for row, label in enumerate(table.labels):
        if isinstance(label, str):
            raise table.error(row, f"the label {shown(label)} is not a number{table.advice}")
    return np.array(table.labels, np.float64)


def signed_labels(table: Table, training: Table) -> np.ndarray:
    """+1 for the training file's larger label, or the one later in the alphabet, and −1 for its other."""
    _refuse_missing(table)
    # The two commonest, so that a stray label is the one to be blamed even if it comes first.
    pair = [label for label, _ in Counter(training.labels).most_common(2)]
    if len(pair) < 2:
        raise InputError(f"{training.path} has the one label {shown(pair[0])}, not two{training.advice}")
    low, high = sorted(pair, key=lambda label: (isinstance(label, str), label))
    signs = {low: -1.0, high: 1.0}
    labels = np.array([signs.get(label, 0.0) for label in table.labels])
    if not labels.all():
        row = int(np.argmin(labels != 0))
        raise table.error(
            row,
            f"{shown(table.labels[row])} is a third label, beside {shown(low)} and {shown(high)} "
            f"in the training rows; there must be two{table.advice}",
        )
    return labels


def _refuse_missing(table: Table) -> None:
    missing = functools.lru_cache(64)(is_missing)
    for row, label in enumerate(table.labels):
        if missing(label):
            raise table.error(row, f"the label is missing or not finite: {shown(label)}")
