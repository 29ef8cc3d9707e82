"""The ranks of one run, and the Python objects that they exchange before and after it.

Everything goes to or from rank 0. Unlike a collective, that works with a rank missing, and nobody spins.
"""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any

from psgd.core.coordinator import FAILED
from psgd.runtimes.mpi.patience import wait_for, wait_for_transfer
from psgd.runtimes.mpi.process import MPI, PROCESS
from psgd.runtimes.outcome import REFUSED, Outcome, failure
from psgd.runtimes.watcher import Watcher

from mpi4py.util import pkl5  # isort: skip


GRACE = 2.0  # seconds that a busy rank gets to stop, once the run has failed
_SET_UP_PATIENCE = 3600.0  # seconds that rank 0 waits for the slowest rank to load its data
_OBJECT_TAG = 0


class Ended(Exception):
    """Raised on every rank when the run ends during set-up."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class World:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self.comm = PROCESS.new_communicator()
        self._objects = pkl5.Intracomm(self.comm)
        self.rank, self.size = PROCESS.rank, PROCESS.size

    def close(self, has_failed: bool) -> None:
        """A failed run may leave messages unread. Were its communicator freed, MPICH would hand them to a later one."""
        if not (has_failed or PROCESS.absent):
            self.comm.Free()

    def post(self, rank: int, value: Any, tag: int = _OBJECT_TAG) -> Callable[[], bool]:
        """Start a send, and return a test of whether it is complete."""
        request = self._objects.isend(value, rank, tag)
        return lambda: request.test()[0]

    def poll(self, rank: int, tag: int) -> list[Any]:
        """The value that has come, if any."""
        return [message.recv()] if (message := self._objects.improbe(rank, tag)) else []

    def receive(self, rank: int, timeout: float = math.inf) -> Any:
        message = wait_for(lambda: self._objects.improbe(rank, _OBJECT_TAG), timeout)
        if not message:
            raise TimeoutError
        return message.recv()

    def broadcast[Value](self, value: Value, to: Iterable[int] | None = None) -> Value:
        """Rank 0's value. If `to` is given, the other ranks do not call this."""
        if self.rank:
            return self.receive(0)
        ranks = [rank for rank in (range(1, self.size) if to is None else to) if rank not in PROCESS.absent]
        for rank in ranks:
            try:
                sent = wait_for_transfer(self.post(rank, value), _SET_UP_PATIENCE)
            except MPI.Exception:  # a killed rank, under ULFM
                sent = False
            if not sent:
                PROCESS.absent.add(rank)
        return value

    def together[Value](self, step: Callable[[], Value]) -> list[Value]:
        """Run `step` on each rank, and give all ranks all results. If it fails on any, all raise `Ended`."""
        try:
            own: Any = step()
        except BaseException as error:
            own = failure(error, self.rank)
        if self.rank:
            verdict = self._ask_rank_0(own)
        else:
            verdict = self._hear_all(own)
            verdict, PROCESS.absent = self.broadcast((verdict, PROCESS.absent))
        if isinstance(verdict, Outcome):
            raise Ended(verdict)
        return verdict

    def _ask_rank_0(self, own: Any) -> Any:
        # Rank 0 may be deep in its own set-up. The ranks give up in turn, so that one of them reports.
        timeout = 2 * GRACE + min(self.rank, 3) * 0.7 if isinstance(own, Outcome) else math.inf
        sent = self.post(0, own)
        try:
            verdict, PROCESS.absent = self.receive(0, timeout)
        except TimeoutError:
            self._watcher.last_words(own)
            PROCESS.abort(2 if own.status == REFUSED else 1)
        wait_for(sent)
        return verdict

    def _hear_all(self, own: Any) -> Any:
        results, silent = {0: own}, set(range(1, self.size))
        verdict = own if isinstance(own, Outcome) else None
        deadline = time.monotonic() + (GRACE if verdict else _SET_UP_PATIENCE)
        status = MPI.Status()
        while silent and (
            message := wait_for(
                lambda: self._objects.improbe(MPI.ANY_SOURCE, _OBJECT_TAG, status),
                deadline - time.monotonic(),
            )
        ):
            silent.remove(status.source)
            result = results[status.source] = message.recv()
            if verdict is None and isinstance(result, Outcome):
                verdict, deadline = result, time.monotonic() + GRACE
        PROCESS.absent |= silent
        if verdict is None and silent:
            verdict = Outcome(FAILED, f"rank {min(silent)} did not finish its set-up within an hour")
        return verdict or [results[rank] for rank in range(self.size)]
