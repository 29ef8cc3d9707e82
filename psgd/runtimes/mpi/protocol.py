"""What the server and a worker say to each other, and the two ends of a transport.

The server sends an order for one of the worker's slots, and for most orders a read. The worker answers each such
order exactly once, and in turn.
"""

import struct
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from psgd.core.job import NO_JOBS
from psgd.core.layout import Fetch, Vector, Wanted
from psgd.core.time_sheet import Traffic

# Orders, as (kind, job number, turn, grant, slot, and the first and the end of the numbers that are `coming`). Under
# hogwild a grant is the step size with which the worker first writes its last result. WRITE is the order for a grant
# that has no other to ride with. ROWS answers a FETCH. Two have no answer: HOLD brings the weights that coded reads
# start from, and SEEK announces a stream's bookmark on the World.
NO_GRANT = -1.0
COMPUTE, EVALUATE, WRITE, STOP, HOLD, ROWS, SEEK = range(7)
ORDER = struct.Struct("qqqdqqq")

# Replies, as (slot, kind, samples, loss, seconds, early); the last two are as in a `Job`. METRICS, FAILURE and NEWS
# announce a Python object on the World. Two come in the midst of an order, and are not its answer: FETCH asks for rows
# of tables, and NEWS is of a stream.
RESULT, METRICS, FAILURE, WRITTEN, FETCH, NEWS = range(6)
REPLY = struct.Struct("qqqddd")

Reply = tuple[int, int, int, float, float, float]


class ServerEnd(Protocol):
    """The server fills `reads[slot]` and sends. A result stays in `results[slot]` until the next send."""

    reads: dict[int, Vector]
    results: dict[int, Vector]
    traffic: Traffic

    def send(
        self, slot: int, kind: int, number: int = 0, turn: int = 0, grant: float = NO_GRANT,
        coded: np.ndarray | None = None, coming: range = NO_JOBS,
    ) -> None:  # fmt: skip
        """Across a link, `coded` travels in place of the read's values."""

    def answer(self, slot: int, fetch: Fetch) -> None:
        """The slot's FETCH."""

    def take_rows(self, slot: int) -> None:
        """Once the slot's result has come, for a model with tables: set its `rows`."""

    def may_have_replies(self) -> object:
        """False only if `receive` would find nothing, and cheaper than asking it."""

    def receive(self, timeout: float) -> Iterable[Reply]:
        """The replies so far, after waiting up to `timeout` seconds for the first."""


class WorkerEnd(Protocol):
    """`read` and `result` are the same two vectors for every order."""

    name: str  # of the transport, for config.json
    is_across_link: bool
    read: Vector
    result: Vector

    def receive(self) -> tuple[Any, ...]: ...

    def fetch(self, wanted: Wanted) -> list[np.ndarray]:
        """Within `carrying_on`."""

    def carrying_on[Value](self, task: Callable[..., Value]) -> Callable[..., Value]:
        """`task`, such that transfers go on while it runs. It must make no call to MPI."""

    def reply(self, kind: int, samples: int, loss: float, seconds: float) -> None: ...
