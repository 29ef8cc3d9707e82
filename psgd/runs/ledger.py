"""ledger.csv: one row for each decision, in order."""

import dataclasses
import io
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from psgd.core.job import APPLIED, Job
from psgd.errors import InputError
from psgd.runs.files import reading
from psgd.runs.logs import Log

if TYPE_CHECKING:
    import pandas as pd

FORMATS = {
    "job": "%d", "worker": "%d", "read_version": "%d", "version": "%d", "delay": "%d", "outcome": "%s",
    "seconds": "%.6f", "started": "%.6f", "arrived": "%.6f", "samples": "%d", "loss": "%.7g",
}  # fmt: skip
SHARE, BLOCKS = "share", "block_versions"
_OPTIONAL = {SHARE: "%.4g", BLOCKS: "%s"}
_TYPES = {name: {"%d": "int64", "%s": "str"}.get(form, "float64") for name, form in (FORMATS | _OPTIONAL).items()}
_ROWS_AT_ONCE = 512


@dataclasses.dataclass
class Tally:
    """Running totals, so that a summary never has to read the ledger back."""

    length: int = 0
    checksum: int = 0
    outcomes: dict[str, int] = dataclasses.field(default_factory=dict)
    applied_by_worker: dict[int, int] = dataclasses.field(default_factory=dict)
    total_delay: int = 0
    max_delay: int = 0
    total_share: float = 0.0


class Ledger:
    """Rows gather in one flat list and are formatted in bulk, which keeps a row's cost near a microsecond."""

    def __init__(self, path: Path, optional: Sequence[str], tally: Tally | None = None) -> None:
        """`optional` has the further columns, in their order."""
        self.tally = tally or Tally()
        self.recent = (float("nan"), 0.0)  # the mean loss and delay of the last rows written
        self._log = Log(path, self.tally.length)
        self._columns, self.has_shares, self._has_blocks = [*FORMATS, *optional], SHARE in optional, BLOCKS in optional
        self._width = len(self._columns)
        self._cells: list[Any] = []
        self._outcomes, self._by_worker = Counter(self.tally.outcomes), Counter(self.tally.applied_by_worker)
        self.tally.outcomes, self.tally.applied_by_worker = self._outcomes, self._by_worker
        if not self.tally.length:
            self._log.write((",".join(self._columns) + "\n").encode())
            self.tally.length = self._log.length

    def append(self, job: Job, version: int, outcome: str, now: float) -> None:
        cells = self._cells
        cells += (
            job.number, job.worker, job.read_version, version, version - job.read_version, outcome,
            now, job.started, job.arrived, job.samples, job.loss,
        )  # fmt: skip
        if self.has_shares:
            cells.append(job.share)
        if self._has_blocks:
            cells.append(" ".join(map(str, job.block_versions or ())))
        if len(cells) >= _ROWS_AT_ONCE * self._width:
            self.flush()

    def flush(self) -> None:
        cells, self._cells, width, tally = self._cells, [], self._width, self.tally
        if not cells:
            return
        data = _format(cells, self._columns)
        self._log.write(data)
        tally.length, tally.checksum = self._log.length, zlib.crc32(data, tally.checksum)
        workers, delays, outcomes, losses = (cells[column::width] for column in (1, 4, 5, 10))
        if outcomes.count(APPLIED) < len(outcomes):
            applied = [outcome == APPLIED for outcome in outcomes]
            workers, delays, losses = (list(compress(column, applied)) for column in (workers, delays, losses))
        if self.has_shares:
            tally.total_share += sum(filter(math.isfinite, cells[len(FORMATS) :: width]))
        self._outcomes.update(outcomes)
        self._by_worker.update(workers)
        if delays:
            tally.total_delay += sum(delays)
            tally.max_delay = max(tally.max_delay, max(delays))
            self.recent = (sum(losses) / len(losses), sum(delays) / len(delays))

    def sync(self) -> None:
        self.flush()
        self._log.sync()

    def close(self) -> None:
        self._log.close()


def _format(cells: list[Any], columns: Sequence[str]) -> bytes:
    row = ",".join(map((FORMATS | _OPTIONAL).__getitem__, columns)) + "\n"
    return (row * (len(cells) // len(columns)) % tuple(cells)).replace("nan", "").encode()


def read_ledger(path: Path, whole: bool = True) -> "pd.DataFrame":
    """Unless the run ended `whole`, its last line may be cut short, and is then left out."""
    import pandas as pd

    with reading(path):
        source = path if whole else io.BytesIO((data := path.read_bytes())[: data.rfind(b"\n") + 1])
        return _checked(path, pd.read_csv(source, dtype=_TYPES, index_col=False))


def read_in_parts(path: Path) -> Iterator["pd.DataFrame"]:
    """The ledger of a run that ended whole, in memory that does not grow with it."""
    import pandas as pd

    with reading(path), pd.read_csv(path, dtype=_TYPES, index_col=False, chunksize=1 << 15) as parts:
        yield from (_checked(path, part) for part in parts)


def _checked(path: Path, table: "pd.DataFrame") -> "pd.DataFrame":
    if missing := [name for name in FORMATS if name not in table]:
        raise InputError(f"{path} has no column {missing[0]!r}; a ledger has {', '.join(FORMATS)}")
    return table


def checksum(path: Path) -> int:
    """Of the rows as psgd writes them, so that other line ends or quoting do not count as a change."""
    total = 0
    for part in read_in_parts(path):
        names = [*FORMATS, *(name for name in _OPTIONAL if name in part)]
        cells: list[Any] = [None] * (len(part) * len(names))
        for place, name in enumerate(names):
            cells[place :: len(names)] = part[name].tolist()
        total = zlib.crc32(_format(cells, names), total)
    return total


def checksum_of_start(path: Path, length: int) -> int:
    """Of the rows within the file's first `length` bytes."""
    with reading(path), path.open("rb") as file:
        file.readline()
        total = 0
        while data := file.read(min(1 << 20, max(0, length - file.tell()))):
            total = zlib.crc32(data, total)
    return total
