"""The one ordered stream by which a run is made, and executing it.

The coordinator emits these actions as a run goes, and a replay derives them from the ledger.
"""

from collections.abc import Iterable
from typing import Any, Protocol

from psgd.core.job import Job
from psgd.core.layout import Vector
from psgd.core.server import Server

Action = tuple[int, Any]  # a kind, and what follows it here
(
    READ,  # a job: its worker reads the iterate as it is now
    COMPUTE,  # a job, in a runtime that computes one only when its result is needed
    TAKE,  # a job: its result joins the open update
    UPDATE,  # the ledger's rows since the last one: the open update is made
    DISCARD,  # nothing: the open update is given up
    RECORD,  # rows for the ledger
    EVALUATE,  # (version, slot or None): the weights are measured as they are now
    REPORT,  # (row of metrics.csv, whether the rules may see it)
    SAVE,  # the coordinator's state, for a checkpoint
) = range(9)

LedgerRow = tuple[Job, int, str, float]  # with the version, the outcome and the time


class Workers(Protocol):
    """A runtime's workers, as the server sees them."""

    def read(self, job: Job) -> None: ...

    def compute(self, job: Job) -> None: ...

    def vectors(self, job: Job) -> tuple[Vector, Vector]:
        """A computed job's result and its read."""

    def evaluate(self, version: int, slot: int | None) -> None: ...


class Journal:
    """What is kept of a run. This one, which is a replay's, keeps nothing."""

    def decided(self, job: Job, version: int, outcome: str, now: float) -> None:
        pass

    def evaluated(self, row: dict[str, float]) -> Iterable[Action]:
        """Returns what follows from the user's answer to that row."""
        return ()

    def save(self, state: dict[str, Any]) -> None:
        pass


class Executor:
    def __init__(self, server: Server, workers: Workers, journal: Journal) -> None:
        self._server, self._workers, self._journal = server, workers, journal
        self._servers_metrics: dict[int, dict[str, float]] = {}  # of the evaluations that are out, by version
        self.failed_in_update = False  # so that the server's state is not fit to save

    def execute(self, actions: Iterable[Action]) -> None:
        server, workers, kind = self._server, self._workers, None
        try:
            for kind, subject in actions:
                if kind == READ:
                    workers.read(subject)
                elif kind == TAKE:
                    server.take(subject, *workers.vectors(subject))
                elif kind == UPDATE:
                    server.update()
                    for row in subject:
                        self._journal.decided(*row)
                elif kind == COMPUTE:
                    workers.compute(subject)
                else:
                    self._execute_rare(kind, subject)
        except BaseException:
            self.failed_in_update |= kind in (TAKE, UPDATE)
            raise

    def _execute_rare(self, kind: int, subject: Any) -> None:
        server = self._server
        if kind == DISCARD:
            server.discard_open_update()
        elif kind == RECORD:
            for row in subject:
                self._journal.decided(*row)
        elif kind == EVALUATE:
            self._servers_metrics[server.version] = server.metrics()
            self._workers.evaluate(*subject)
        elif kind == REPORT:
            measured, is_observed = subject
            row = self._servers_metrics.pop(measured["version"]) | measured
            if is_observed:
                server.observe(row)
            self.execute(self._journal.evaluated(row))
        else:
            self._journal.save(subject)
