"""A worker whose job is one SMG epoch of its shard: from a read of (x, v) to a result of (x, u).

Each step is an ordinary gradient job, which a server of the worker's own applies under the SMG rule. With one
shard the steps are therefore those of `async-smg` with one worker.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from psgd.core.job import Job
from psgd.core.layout import Layout, Vector
from psgd.core.limits import UNLIMITED
from psgd.core.server import Server
from psgd.core.smg_rules import ShufflingMomentum
from psgd.core.worker import Worker

# The same epoch in one call: (x, u, v, rows in order, batch size, lr, beta), in place, to the mean loss.
CompiledEpoch = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int, float, float], float]


class EpochWorker:
    def __init__(
        self,
        worker: Worker,
        layout: Layout,
        beta: float,
        lr_of_epoch: Callable[[int], float],
        max_norm: float | None,
        compiled: CompiledEpoch | None,
    ) -> None:
        self.engine = worker.engine
        self._worker, self._beta, self._lr_of_epoch, self._compiled = worker, beta, lr_of_epoch, compiled
        self._x, self._gradient = Vector(layout), Vector(layout)
        self._rule, self._lr = ShufflingMomentum(layout.dimension, beta), 0.0
        self._server = Server(
            self._x, self._rule, self._rule, lr=1.0, schedule=lambda version, epoch: self._lr,
            workers=1, aggregate=1, jobs_per_epoch=UNLIMITED, max_norm=max_norm,
        )  # fmt: skip

    def working(self, read: Vector, result: Vector) -> AbstractContextManager[None]:
        self.read, self.result = read, result
        return self._worker.working(self._x, self._gradient)

    def compute(self, number: int, turn: int, worker: int) -> tuple[int, float]:
        """`turn` is the shard's epoch."""
        sampler, result, state = self._worker.sampler, self.result, self._rule.state
        self._start_from_read()
        self._rule.begin_epoch(self.read.extras)
        self._lr = self._lr_of_epoch(turn)
        if self._compiled:
            rows = sampler.order(worker, turn)
            loss = self._compiled(
                self._x.values, state["u"], state["v"], rows, sampler.batch_size, self._lr, self._beta
            )
        else:
            loss = self._run_steps(turn, worker)
        result.parameters[:], result.extras[:], result.state[:] = self._x.values, state["u"], self._x.state
        result.state_since(self.read)
        return sampler.lengths[worker], result.loss_if_finite(loss)

    def evaluate(self, version: int) -> dict[str, float]:
        self._start_from_read()
        return self._worker.evaluate(version)

    def _start_from_read(self) -> None:
        self._x.values[:], self._x.state[:] = self.read.parameters, self.read.state

    def _run_steps(self, epoch: int, shard: int) -> float:
        sampler, step, total = self._worker.sampler, Job(0, 0, shard, 0), 0.0
        for turn in range(epoch * sampler.batches[shard], (epoch + 1) * sampler.batches[shard]):
            step.samples, loss = self._worker.compute(turn * len(sampler.shards) + shard, turn, shard)
            if math.isnan(loss):
                return loss
            self._server.take(step, self._gradient, self._x)
            self._server.update()
            total += loss * step.samples
        return total / sampler.lengths[shard]
