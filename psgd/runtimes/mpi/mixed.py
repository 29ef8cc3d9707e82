"""Both transports in one job, behind the interface of either."""

from collections.abc import Iterable

from psgd.runtimes.mpi.messages import MessageServer
from psgd.runtimes.mpi.patience import Patience
from psgd.runtimes.mpi.protocol import NO_GRANT, Reply
from psgd.runtimes.mpi.shared_memory import SharedMemoryServer


class MixedServer:
    def __init__(self, near: SharedMemoryServer, far: MessageServer) -> None:
        self._near, self._far = near, far
        self.reads, self.results = near.reads | far.reads, near.results | far.results
        far.patience = Patience(near.nap)  # a near worker's reply cuts a nap short

    def send(self, worker: int, kind: int, number: int = 0, turn: int = 0, grant: float = NO_GRANT) -> None:
        (self._far if worker in self._far.reads else self._near).send(worker, kind, number, turn, grant)

    def may_have_replies(self) -> bool:
        return True

    def receive(self, timeout: float) -> Iterable[Reply]:
        return self._far.patience.wait(lambda: [*self._near.receive(0), *self._far.poll()], timeout)
