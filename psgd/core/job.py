"""A job: one gradient, or several local steps, handed to one worker; and which rank that worker is."""

from collections.abc import Iterable
from typing import Any, NamedTuple

APPLIED, DROPPED, LOST = "applied", "dropped", "lost"
NO_JOBS = range(0)
MOST_JOBS = 3  # that a worker holds at once


class Job:
    """One attempt at a job. A dropped or lost job is handed out again with the same number and turn."""

    __slots__ = (
        "arrival", "arrived", "block_versions", "coming", "early", "loss", "number", "read_version",
        "samples", "seconds", "share", "slot", "snapshots", "started", "ticket", "turn", "worker",
    )  # fmt: skip

    # The scheduler's own: the job's place in the queue of updates, and in the order of arrivals.
    ticket: int
    arrival: int
    # An in-process runtime keeps here what the job read, until it computes the result.
    snapshots: list[Any]

    def __init__(self, number: int, turn: int, worker: int, read_version: int, slot: int = 0) -> None:
        self.number = number  # selects the random stream
        self.turn = turn  # selects the rows: the job's place among the batches of its shard
        self.worker = worker
        self.slot = slot  # where its read and its result lie; see `Scheduler`
        self.read_version = read_version
        self.coming = NO_JOBS  # the numbers that its worker was promised with it
        self.block_versions: list[int] | None = None  # of an inconsistent read
        # The last two are its worker's: how long it computed, and how long the read had been waiting there.
        self.started = self.seconds = self.early = 0.0
        self.arrived = self.loss = self.share = _UNKNOWN  # the last is the part of its step that a rule let it make
        self.samples = 0  # until it is computed

    @property
    def in_transit(self) -> float:
        """The seconds that its read and its result spent on their way."""
        return self.arrived - self.started - self.seconds - self.early


_UNKNOWN = float("nan")


class Topology(NamedTuple):
    """The servers have the first ranks, and the workers the rest."""

    workers: int
    servers: int = 1

    @classmethod
    def of(cls, size: int, servers: int = 1) -> "Topology":
        return cls(size - servers, servers)

    @property
    def size(self) -> int:
        return self.servers + self.workers

    def rank_of(self, worker: int) -> int:
        return self.servers + worker

    def worker_at(self, rank: int) -> int:
        return rank - self.servers

    def workers_among(self, ranks: Iterable[int]) -> list[int]:
        return [self.worker_at(rank) for rank in ranks if rank >= self.servers]
