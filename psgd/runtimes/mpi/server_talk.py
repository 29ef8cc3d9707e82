"""What several servers say to each other."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from psgd.options.declared import Options
from psgd.runtimes.mpi.patience import wait_for, wait_for_transfer
from psgd.runtimes.mpi.process import MPI, PROCESS
from psgd.runtimes.mpi.world import World

_WORDS_TAG, _SQUARE_TAG, END_TAG, CALL_TAG = range(4, 8)
_SILENCE = 60.0  # seconds after which a server counts as silent, unless the run has a worker timeout


class Report(NamedTuple):
    """From another server to rank 0. Each is also a heartbeat."""

    rank: int
    slots: tuple[int, ...]  # those whose result it now has its part of
    sent: int  # bytes, since its last report
    received: int


class _LastWord(NamedTuple):
    rank: int


class Talk:
    """Small objects between the servers."""

    def __init__(self, world: World, options: Options) -> None:
        self._comm, self._rank, self._servers = world.comm, world.rank, options.servers
        self.silence = options.worker_timeout or _SILENCE
        self.others = [rank for rank in range(options.servers) if rank != world.rank]
        self._sends: deque[MPI.Request] = deque()
        self._finished: set[int] = set()

    def send(self, ranks: Iterable[int], value: Any, tag: int = _WORDS_TAG) -> None:
        while self._sends and self._sends[0].Test():
            self._sends.popleft()
        pickled = MPI.pickle.dumps(value)  # once for all, as `isend` would for each
        self._sends += [self._comm.Isend(pickled, rank, tag) for rank in ranks]

    def heard(self, rank: int = MPI.ANY_SOURCE, tag: int = _WORDS_TAG) -> list[Any]:
        values = []
        while message := self._comm.improbe(rank, tag):
            value = message.recv()
            self._finished.add(value.rank) if isinstance(value, _LastWord) else values.append(value)
        return values

    def total(self, square: float, meanwhile: Callable[[], Any]) -> float:
        """Of all servers' squares, added in one order."""
        self.send(self.others, square, _SQUARE_TAG)

        def of(rank: int) -> float:
            return wait_for_transfer(lambda: self._comm.improbe(rank, _SQUARE_TAG) or meanwhile()).recv()

        return sum(square if rank == self._rank else of(rank) for rank in range(self._servers))

    def has_ended(self) -> bool:
        return self._comm.Iprobe(0, END_TAG)

    def finish(self, ranks: set[int]) -> None:
        """Each side reads up to the other's last word, since MPI may hand an unread message to a later run."""
        self.send(ranks, _LastWord(self._rank))
        wait_for(lambda: not self.heard() and ranks <= self._finished | PROCESS.killed(), _SILENCE)
        wait_for(lambda: MPI.Request.Testall(list(self._sends)), timeout=1.0)
