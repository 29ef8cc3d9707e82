"""Computing jobs in the server's own process, as the simulator and replay do.

A job holds on to snapshots of the versions that it read, and is computed only when its result is needed.
So memory follows the versions that are still being read, and a dropped job costs nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from psgd.assembly.builders import build_worker
from psgd.assembly.spec import Spec
from psgd.core.codecs import HeldCopies
from psgd.core.job import Job
from psgd.core.layout import Vector
from psgd.core.server import Server
from psgd.host.allocator import keeping_freed_memory


class LocalWorker:
    def __init__(self, spec: Spec, server: Server, optimizer_log: Iterator[Any] | None = None) -> None:
        self.server, self.worker = server, build_worker(spec, optimizer_log=optimizer_log)
        self.vectors = self._result, self._read = Vector(spec.layout), Vector(spec.layout)
        itemsize = spec.layout.dtype.itemsize
        self._later_blocks = [slice(part.start * itemsize, part.stop * itemsize) for part in spec.blocks[1:]]
        self._snapshot, self._snapshot_version = server.x.raw, -1
        self._spec = spec

    @contextmanager
    def working(self) -> Iterator[None]:
        """From the server's state as it is now, which a resume has restored."""
        codec, x = self._spec.change_codec, self.server.x
        self._copies = codec and HeldCopies(codec, x.values, self.server.version)
        self._room = self._spec.codec.room_for(x.values)
        with keeping_freed_memory(), self.worker.working(self._read, self._result):
            yield

    def read(self, job: Job) -> int:
        """Add to the job's snapshots what its worker would get now. Returns the bytes that the values would take."""
        if not self._copies:
            job.snapshots.append(self.snapshot())
            return len(self._room)
        job.snapshots.append(raw := self.server.x.raw.copy())
        values = raw[self._spec.layout.value_region].view(self._spec.layout.dtype)
        return len(self._copies.read(job.worker, self.server.version, values, self._room))

    def snapshot(self) -> np.ndarray:
        """The current version's bytes, copied once however many jobs read them."""
        if self._snapshot_version != self.server.version:
            self._snapshot, self._snapshot_version = self.server.x.raw.copy(), self.server.version
        return self._snapshot

    def compute(self, job: Job, reads_a_copy: bool = False) -> None:
        """A forward pass may change its weights. The server sees that in its read, unless the job `reads_a_copy`."""
        self._fill_read(job)
        self._read.fetch = self.server.fetcher(job.read_version)
        job.samples, job.loss = self.worker.compute(job.number, job.turn, job.worker)
        if reads_a_copy and self.server.rule.needs_read:
            self._fill_read(job)
        del job.snapshots

    def _fill_read(self, job: Job) -> None:
        """`job.snapshots` has one snapshot, or one for each block of an inconsistent read."""
        read = self._read.raw
        read[:] = first = job.snapshots[0]  # the buffers come with the first block
        if self._later_blocks:
            for part, snapshot in zip(self._later_blocks, job.snapshots[1:], strict=True):
                if snapshot is not first:
                    read[part] = snapshot[part]

    def metrics(self, version: int) -> dict[str, float]:
        self._read.raw[:] = self.server.evaluated_iterate().raw
        self._read.fetch = self.server.fetcher(version)
        return self.worker.evaluate(version)
