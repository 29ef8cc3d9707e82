"""The server of a model that has tables. No step of an update touches more of one than the rows of its gradient."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from psgd.core.actions import EVALUATE, READ, RECORD, REPORT, UPDATE, Action, Executor, Journal, Workers
from psgd.core.job import Job
from psgd.core.layout import Fetch, TableRows, Vector
from psgd.core.overlap import Overlap
from psgd.core.rule import Rule, Update
from psgd.core.server import Server
from psgd.core.tables import RowMethod, Tables, merged


class TableServer(Server):
    """A stepper other than the rule itself has a method `row_method(table, update)`."""

    def __init__(self, x: Vector, rule: Rule, stepper: Rule, *, arrays: Sequence[np.ndarray], **others: Any) -> None:
        self.tables = Tables(arrays)
        super().__init__(x, rule, stepper, **others)
        self._rows: list[TableRows] = []  # of the open update
        self._jobs: list[Job] = []

    def fetcher(self, version: int) -> Fetch:
        return functools.partial(self.tables.fetch, version)

    def table_weights(self, version: int | None = None) -> list[np.ndarray]:
        return self.tables.arrays if version in (None, self.version) else self.tables.as_of(version or 0)

    def hold(self, holder: Hashable, version: int) -> None:
        """For a job, or for an evaluation, which is known by its version."""
        self.tables.held[holder] = version

    def release(self, job: Job) -> None:
        if job not in self._jobs:  # the open update has yet to compare with its read
            self.tables.held.pop(job, None)

    def release_evaluations(self, last: int) -> None:
        """An earlier one that is still held was given up."""
        for version in [each for each in self.tables.held if isinstance(each, int) and each <= last]:
            del self.tables.held[version]

    def take(self, job: Job, result: Vector, read: Vector) -> None:
        self._jobs.append(job)
        super().take(job, result, read)
        if self._sum is None:
            self._rows = result.rows

    def discard_open_update(self) -> None:
        super().discard_open_update()
        self._rows, self._jobs = [], []

    def save_state(self) -> dict[str, Any]:
        return super().save_state() | {"tables": self.tables.arrays}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        for array, saved in zip(self.tables.arrays, state["tables"], strict=True):
            array[:] = saved

    def _accumulate(self, total: Vector, result: Vector, weight: float) -> Vector:
        self._rows += [TableRows(table, ids.copy(), weight * values) for table, ids, values in result.rows]
        return super()._accumulate(total, result, weight)

    def _gradient_parts(self, mean: Vector) -> list[np.ndarray]:
        if self._sum is not None:
            self._rows = merged(self._rows)
        return [mean.values, *(rows.values.reshape(-1) for rows in self._rows)]

    def _step(self, mean: Vector, update: Update) -> None:
        oldest = min(job.read_version for job in self._jobs) if isinstance(self.rule, Overlap) else self.version
        made = promised = 0.0
        for rows in self._rows:
            is_plain = self.stepper is self.rule
            method = RowMethod(update.lr) if is_plain else self.stepper.row_method(rows.table, update)  # type: ignore[attr-defined]
            if method:
                own = self.tables.step(rows, method, self.version, oldest)
                made, promised = made + own[0], promised + own[1]
        super()._step(mean, update)
        if promised > 0:
            update.share = (update.share + made / promised) / 2 if len(mean.values) else made / promised
        for job in self._jobs:
            self.tables.held.pop(job, None)
        self._rows, self._jobs = [], []


class _HoldingExecutor(Executor):
    """It holds a version for each job and each evaluation that may yet ask for rows."""

    def __init__(self, server: TableServer, workers: Workers, journal: Journal) -> None:
        super().__init__(server, workers, journal)
        self._holding = server

    def execute(self, actions: Iterable[Action]) -> None:
        super().execute(self._noted(actions))

    def _noted(self, actions: Iterable[Action]) -> Iterator[Action]:
        for kind, subject in actions:
            if kind == READ:
                self._holding.hold(subject, subject.read_version)
            elif kind == EVALUATE:
                self._holding.hold(subject[0], subject[0])
            yield kind, subject
            if kind in (UPDATE, RECORD):
                for job, *_ in subject:
                    self._holding.release(job)
            elif kind == REPORT:
                self._holding.release_evaluations(subject[0]["version"])


def executor_for(server: Any, has_tables: bool, workers: Workers, journal: Journal) -> Executor:
    return (_HoldingExecutor if has_tables else Executor)(server, workers, journal)
