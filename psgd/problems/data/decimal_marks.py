"""Whether the points and commas in a CSV file's numbers mark decimals, as they are read, or perhaps thousands."""

import re
from collections.abc import Iterable
from pathlib import Path

from psgd.problems.data.files import line_error
from psgd.problems.data.table import shown

_NAMES = {".": "point", ",": "comma"}
_THOUSANDS = re.compile(r"\s*[-+−]?[1-9]\d{0,2}[.,]\d{3}\s*")


class DecimalMarks:
    """Semicolons go with decimal commas, and other delimiters with points. The other mark has to show
    that it is decimal, in a number such as 0.125 or 1.5.
    """

    def __init__(self, path: Path, delimiter: str) -> None:
        self._path = path
        self._first_with: dict[str, tuple[int, str]] = {}  # by mark, a line and its cell
        self._decimal = {"," if delimiter == ";" else "."}

    def note(self, mark: str, cells: Iterable[tuple[int, str]]) -> None:
        """Look for the mark in numbers, each with its line, for as long as they can tell anything new."""
        for line, cell in cells:
            if mark in cell:
                self._first_with.setdefault(mark, (line, cell))
                if mark in self._decimal or not _THOUSANDS.fullmatch(cell):
                    self._decimal.add(mark)
                    return

    def check(self) -> None:
        if doubtful := self._first_with.keys() - self._decimal:
            line, cell = self._first_with[mark := doubtful.pop()]
            fault = f"the {_NAMES[mark]} in {shown(cell)} could mark thousands or decimals"
        elif len(self._first_with) > 1:
            (other_line, other), (line, cell) = sorted(self._first_with.values())
            fault = f"{shown(cell)} has another decimal mark than {shown(other)} on line {other_line}"
        else:
            return
        raise line_error(self._path, line, f"{fault}; save the file with commas, decimal points and no grouping")
