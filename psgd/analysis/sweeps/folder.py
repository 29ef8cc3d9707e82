"""A sweep folder: sweep.json lists the cells, cells/ holds their runs, and results.csv sums them up."""

import csv
import fcntl
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from psgd.errors import InputError
from psgd.runs.files import read_json, replacing, write_json

FORMAT_VERSION = 1
# A spreadsheet runs a field that starts with a sign, and it may also start a field at a semicolon or a tab.
_BEFORE_A_FORMULA = re.compile(r"(?:^|(?<=[;\t]))(?=\s*[=+@-])")


class SweepFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(Path(path).expanduser()))
        self.index = self.path / "sweep.json"
        self.results = self.path / "results.csv"
        self.cells = self.path / "cells"

    def read_index(self) -> dict[str, Any]:
        if not self.index.is_file():
            raise InputError(f"{self.path} is not a sweep folder: it has no {self.index.name}")
        index = read_json(self.index)
        found = index.get("psgd_sweep")
        if not isinstance(found, int):
            raise InputError(f"{self.index} was not written by psgd")
        if found > FORMAT_VERSION:
            raise InputError(f"{self.path} has format version {found}, from a newer psgd; upgrade to open it")
        return read_json(self.index, "speedup", "cells")

    def write_index(self, content: Mapping[str, Any]) -> None:
        write_json(self.index, {"psgd_sweep": FORMAT_VERSION, **content})

    def check_usable(self) -> None:
        if self.index.is_file():
            self.read_index()
        elif os.path.lexists(self.path) and not (self.path.is_dir() and not any(self.path.iterdir())):
            raise InputError(f"--out {self.path} already exists and holds no sweep; choose another folder")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"--out {self.path} cannot be made: {error.strerror}") from None
        try:
            if not os.access(self.path, os.W_OK):
                raise InputError(f"--out {self.path} is not writable")
            with suppress(OSError):  # some clusters' file systems have no locks
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(f"--out {self.path} is in use by another sweep") from None
            yield
        finally:
            os.close(lock)

    def folders_by_digest(self) -> dict[str, str]:
        """A cell keeps its folder, though a new axis in the grid would give it another name."""
        return {path.name.rpartition("-")[2]: path.name for path in sorted(self.cells.glob("*-*"))}


def write_table(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)


def _inert(value: Any) -> Any:
    return _BEFORE_A_FORMULA.sub("'", value) if isinstance(value, str) else value
