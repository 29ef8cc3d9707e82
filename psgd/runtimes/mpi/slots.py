"""A server's side of its workers' slots: it sends each one a read, and answers for the rows of tables."""

from typing import NamedTuple

import numpy as np

from psgd.assembly.spec import Spec
from psgd.core.codecs import HeldCopies
from psgd.core.job import Job
from psgd.core.layout import Vector
from psgd.core.server import Server
from psgd.host.team import TEAM
from psgd.runtimes.mpi.protocol import COMPUTE, EVALUATE, HOLD, ServerEnd


class Evaluation(NamedTuple):
    version: int
    worker: int
    started: float


class Slots:
    """Consistent reads: a worker gets a copy of one version, or under an integer codec the change from its last."""

    def __init__(self, spec: Spec, server: Server, link: ServerEnd) -> None:
        self._spec, self._server, self._x, self._link = spec, server, server.x, link
        self._workers, self._has_tables = spec.options.workers, bool(spec.layout.tables)
        self._vectors = {slot: (link.results[slot], read) for slot, read in link.reads.items()}
        self._busy: dict[int, Job | Evaluation] = {}  # by slot
        self._held: HeldCopies | None = None
        self._keeps_snapshots = spec.shows_weights or spec.options.keep_best

    def begin(self) -> None:
        """Once the server has the state that the run starts or resumes from."""
        if codec := self._spec.change_codec:
            values = self._x.values
            self._held = HeldCopies(codec, values, self._server.version)
            self._rooms = {slot: codec.room_for(values) for slot in self._link.reads}
            self._spec.pack(first := self._link.reads[0])
            if not np.array_equal(first.values.view(np.uint8), whole := values.view(np.uint8).copy()):
                for worker in range(self._workers):  # they have the problem's first weights, and the run is past those
                    self._link.send(worker, HOLD, coded=whole)

    def read(self, job: Job) -> None:
        slot, held = job.slot, self._held
        self._busy[slot], read = job, self._link.reads[slot]
        TEAM.copy(read.raw, self._x.raw)
        change = held.read(job.worker, job.read_version, read.values, self._rooms[slot]) if held else None
        self._link.send(slot, COMPUTE, job.number, job.turn, coded=change, coming=job.coming)

    def vectors(self, job: Job) -> tuple[Vector, Vector]:
        return self._vectors[job.slot]

    def evaluate(self, version: int, slot: int | None) -> None:
        """The snapshot is the read of the slot that the last update freed, so it needs no memory of its own."""
        assert slot is not None
        self._busy[slot] = Evaluation(version, slot % self._workers, self.now())
        self._link.reads[slot].raw[:] = self._server.evaluated_iterate().raw
        self._link.send(slot, EVALUATE, version)

    def now(self) -> float:
        return 0.0

    def _answer(self, slot: int) -> None:
        task = self._busy[slot]
        fetch = self._server.fetcher(task.read_version if isinstance(task, Job) else task.version)
        assert fetch
        self._link.answer(slot, fetch)
