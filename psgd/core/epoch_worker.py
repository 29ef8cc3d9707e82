"""A worker whose job is one SMG epoch of its shard: from a read of (x, v) to a result of (x, u).

With one shard the steps are those of `async-smg` with one worker.
"""

from collections.abc import Callable

import numpy as np

from psgd.core.layout import Layout
from psgd.core.local_steps import SteppingWorker
from psgd.core.sampling import Sampler
from psgd.core.smg_rules import ShufflingMomentum
from psgd.core.worker import Worker

# The same epoch in one call: (x, u, v, rows in order, batch size, lr, beta), in place, to the mean loss.
CompiledEpoch = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int, float, float], float]


class EpochWorker(SteppingWorker):
    def __init__(
        self,
        worker: Worker,
        layout: Layout,
        beta: float,
        lr_of_epoch: Callable[[int], float],
        max_norm: float | None,
        compiled: CompiledEpoch | None,
    ) -> None:
        self._rule = ShufflingMomentum(layout.dimension, beta)
        super().__init__(worker, layout, self._rule, 1.0, max_norm)
        self._beta, self._lr_of_epoch, self._compiled = beta, lr_of_epoch, compiled

    def compute(self, number: int, turn: int, worker: int) -> tuple[int, float]:
        """`turn` is the shard's epoch."""
        sampler, x, state = self._worker.feed, self._x.values, self._rule.state
        self._start_from_read()
        self._rule.begin_epoch(self.read.extras)
        self._factor = lr = self._lr_of_epoch(turn)
        if self._compiled and isinstance(sampler, Sampler):
            rows = sampler.order(worker, turn)
            loss = self._compiled(x, state["u"], state["v"], rows, sampler.batch_size, lr, self._beta)
        else:
            turns = range(turn * sampler.batches[worker], (turn + 1) * sampler.batches[worker])
            _, loss = self._take_steps(((each * len(sampler.sizes) + worker, each) for each in turns), worker)
        self.result.parameters[:], self.result.extras[:] = x, state["u"]
        return sampler.lengths[worker], self._finish(loss)
