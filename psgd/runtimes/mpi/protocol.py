"""What the server and a worker say to each other, and the two ends of a transport.

The server sends an order, and for most orders a read. The worker answers each such order exactly once.
"""

import struct
from collections.abc import Iterable
from typing import Any, Protocol

from psgd.core.layout import Vector

# Orders, as (kind, job number, turn, grant). Under hogwild a grant is the step size with which the worker first
# writes its last result. WRITE is the order for a grant that has no other to ride with.
NO_GRANT = -1.0
COMPUTE, EVALUATE, WRITE, STOP = range(4)
ORDER = struct.Struct("qqqd")

# Replies, as (worker, kind, samples, loss). METRICS and FAILURE announce a Python object on the World.
RESULT, METRICS, FAILURE, WRITTEN = range(4)
REPLY = struct.Struct("qqqd")

Reply = tuple[int, int, int, float]


class ServerEnd(Protocol):
    """The server fills `reads[worker]` and sends. A result stays in `results[worker]` until the next send."""

    reads: dict[int, Vector]
    results: dict[int, Vector]

    def send(self, worker: int, kind: int, number: int = 0, turn: int = 0, grant: float = NO_GRANT) -> None: ...

    def may_have_replies(self) -> object:
        """False only if `receive` would find nothing, and cheaper than asking it."""

    def receive(self, timeout: float) -> Iterable[Reply]:
        """The replies so far, after waiting up to `timeout` seconds for the first."""


class WorkerEnd(Protocol):
    name: str  # of the transport, for config.json
    read: Vector
    result: Vector

    def receive(self) -> tuple[Any, ...]: ...

    def reply(self, kind: int, samples: int, loss: float) -> None: ...
