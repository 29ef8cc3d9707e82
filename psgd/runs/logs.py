"""The files that grow during a run. A resume cuts each back to what its checkpoint had seen."""

import csv
import io
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from psgd.runs.files import reading, replacing, writing


class Log:
    def __init__(self, path: Path, length: int = 0) -> None:
        self.path, self.length = path, length
        with writing(path):
            self._file = open(path, "ab")  # noqa: SIM115
            self._file.truncate(length)

    def write(self, data: bytes) -> None:
        with writing(self.path):
            self._file.write(data)
            self._file.flush()
        self.length += len(data)

    def sync(self) -> None:
        with writing(self.path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        # Not flushed again: what a full disk refused is still in the buffer.
        self._file.raw.close()


class MetricsLog:
    """The first evaluation sets the columns. A figure that appears later widens the file."""

    def __init__(self, path: Path, rows_kept: int = 0) -> None:
        kept = read_metrics(path, rows_kept) if rows_kept else []
        self._path, self.rows = path, len(kept)
        self.first, self.last = (kept[0], kept[-1]) if kept else ({}, {})
        self._rewrite(kept)

    def append(self, row: Mapping[str, float]) -> None:
        if row.keys() <= set(self.columns):
            self._log.write(self._format([row]))
        else:
            self._log.close()
            self._rewrite([*read_metrics(self._path, self.rows), row])
        self.rows += 1
        self.last = dict(row)
        self.first = self.first or self.last

    def sync(self) -> None:
        self._log.sync()

    def close(self) -> None:
        self._log.close()

    def _rewrite(self, rows: list[Any]) -> None:
        self.columns = list(
            dict.fromkeys(["version", "epoch", "seconds", "lr", "loss", "grad_norm", *(n for r in rows for n in r)])
        )
        content = self._format([{name: name for name in self.columns}, *rows])
        with replacing(self._path) as partial:
            partial.write_bytes(content)
        self._log = Log(self._path, len(content))

    def _format(self, rows: Iterable[Mapping[str, Any]]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self.columns, lineterminator="\n").writerows(rows)
        return text.getvalue().encode()


def read_metrics(path: Path, most: int) -> list[dict[str, float]]:
    with reading(path), path.open(newline="", encoding="utf-8-sig") as file:
        rows = itertools.islice(csv.DictReader(file, restkey="?", restval="?"), most)
        return [
            {name: (int if name == "version" else float)(str(text)) for name, text in row.items() if text}
            for row in rows
        ]


def json_lines(entries: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(json.dumps(entry, default=repr) + "\n" for entry in entries).encode()


def read_json_lines(path: Path) -> Iterator[dict[str, Any]]:
    with reading(path), path.open("rb") as file:
        yield from (json.loads(line) for line in file if line.strip())
