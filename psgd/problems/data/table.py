"""Rows of features with a label each, as every reader of LIBSVM, CSV and npz files returns them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from psgd.errors import InputError
from psgd.problems.data.files import line_error

Label = float | str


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
