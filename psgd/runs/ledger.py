"""ledger.csv: one row for each decision, in order."""

import dataclasses
import io
import zlib
from collections import Counter
from collections.abc import Iterator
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
BLOCKS = "block_versions"
_TYPES = {name: {"%d": "int64", "%s": "str"}.get(form, "float64") for name, form in FORMATS.items()} | {BLOCKS: "str"}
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


class Ledger:
    """Rows gather in one flat list and are formatted in bulk, which keeps a row's cost near a microsecond."""

    def __init__(self, path: Path, with_blocks: bool, tally: Tally | None = None) -> None:
        self.tally = tally or Tally()
        self.recent = (float("nan"), 0.0)  # the mean loss and delay of the last rows written
        self._log = Log(path, self.tally.length)
        self._with_blocks = with_blocks
        self._width = len(FORMATS) + with_blocks
        self._cells: list[Any] = []
        self._outcomes, self._by_worker = Counter(self.tally.outcomes), Counter(self.tally.applied_by_worker)
        self.tally.outcomes, self.tally.applied_by_worker = self._outcomes, self._by_worker
        if not self.tally.length:
            self._log.write((",".join([*FORMATS, *[BLOCKS] * with_blocks]) + "\n").encode())
            self.tally.length = self._log.length

    def append(self, job: Job, version: int, outcome: str, now: float) -> None:
        cells = self._cells
        cells += (
            job.number, job.worker, job.read_version, version, version - job.read_version, outcome,
            now, job.started, job.arrived, job.samples, job.loss,
        )  # fmt: skip
        if self._with_blocks:
            cells.append(" ".join(map(str, job.block_versions or ())))
        if len(cells) >= _ROWS_AT_ONCE * self._width:
            self.flush()

    def flush(self) -> None:
        cells, self._cells, width, tally = self._cells, [], self._width, self.tally
        if not cells:
            return
        data = _format(cells, self._with_blocks)
        self._log.write(data)
        tally.length, tally.checksum = self._log.length, zlib.crc32(data, tally.checksum)
        workers, delays, outcomes, losses = (cells[column::width] for column in (1, 4, 5, 10))
        if outcomes.count(APPLIED) < len(outcomes):
            applied = [outcome == APPLIED for outcome in outcomes]
            workers, delays, losses = (list(compress(column, applied)) for column in (workers, delays, losses))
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


def _format(cells: list[Any], with_blocks: bool) -> bytes:
    row = ",".join([*FORMATS.values(), *["%s"] * with_blocks]) + "\n"
    return (row * (len(cells) // (len(FORMATS) + with_blocks)) % tuple(cells)).replace("nan", "").encode()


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
        names = [*FORMATS, *[BLOCKS] * (BLOCKS in part)]
        cells: list[Any] = [None] * (len(part) * len(names))
        for place, name in enumerate(names):
            cells[place :: len(names)] = part[name].tolist()
        total = zlib.crc32(_format(cells, BLOCKS in part), total)
    return total


def checksum_of_start(path: Path, length: int) -> int:
    """Of the rows within the file's first `length` bytes."""
    with reading(path), path.open("rb") as file:
        file.readline()
        total = 0
        while data := file.read(min(1 << 20, max(0, length - file.tell()))):
            total = zlib.crc32(data, total)
    return total
