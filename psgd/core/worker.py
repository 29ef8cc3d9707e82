"""What a job computes. It depends on the seed, the job and the read, and on nothing about the process."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from psgd.core.figures import checked_figures
from psgd.core.layout import Vector
from psgd.core.objective import Objective
from psgd.core.randomness import Purpose, Streams, global_generators_kept, seed_global_generators
from psgd.core.sampling import Sampler
from psgd.core.wire import bfloat16, round_to_wire

_EVALUATION_STREAM = 2**64 - 1


class Worker:
    def __init__(
        self,
        objective: Objective,
        sampler: Sampler,
        evaluation_rows: np.ndarray,
        seed: int,
        narrow_wire: bool = False,
    ) -> None:
        self._narrow_wire = narrow_wire
        if narrow_wire:
            bfloat16()  # loaded now, and not within the first job
        self.objective, self.sampler = objective, sampler
        self._evaluation_rows = evaluation_rows
        self._streams = Streams(seed, Purpose.JOB)
        self._own_rows = len(sampler.shards) > 1

    @contextmanager
    def working(self, read: Vector, result: Vector) -> Iterator[None]:
        """Compute at `read` into `result`. Afterwards the caller's model and generators are as they were."""
        # An overflow is reported once, as divergence, and not as a warning from each worker.
        with (
            global_generators_kept(),
            self.objective.borrowed(),
            np.errstate(over="ignore", invalid="ignore"),
        ):
            self.read, self.result = read, result
            self.objective.bind(read, result)
            yield

    def compute(self, number: int, turn: int, worker: int) -> tuple[int, float]:
        """Fill the result, and return its samples and its loss, which is NaN unless the result is finite."""
        rows = self.sampler.rows(worker if self._own_rows else 0, turn)
        result = self.result
        if result.has_state:
            result.state[:] = self.read.state
            start = result.counters_and_averages()
        if self._narrow_wire:
            round_to_wire(self.read.values)
        loss = self.objective.gradient(rows, self._start_stream(number))
        if self._narrow_wire:
            round_to_wire(result.values)
        if result.has_state:
            result.state_since(start)
        return len(rows), result.loss_if_finite(loss)

    def evaluate(self) -> dict[str, float]:
        figures = self.training_figures()
        with self.objective.evaluating():
            further = self.objective.measure(self._evaluation_rows)
        return figures | checked_figures("evaluate()", further)

    def training_figures(self) -> dict[str, float]:
        """Every evaluation draws the same random numbers, so that a curve shows the weights' change alone."""
        objective, rows = self.objective, self._evaluation_rows
        self.result.state[:] = self.read.state
        rng = self._start_stream(_EVALUATION_STREAM)
        loss, mean = 0.0, np.zeros_like(self.result.parameters)
        with objective.evaluating():
            for start in range(0, len(rows), objective.evaluation_batch):
                batch = rows[start : start + objective.evaluation_batch]
                loss += len(batch) / len(rows) * objective.gradient(batch, rng)
                mean += len(batch) / len(rows) * self.result.parameters
        return {"loss": loss, "grad_norm": math.sqrt(mean.dot(mean))}

    def _start_stream(self, number: int) -> np.random.Generator:
        if self.objective.uses_global_generators:
            seed = self._streams.small_seed(number)
            seed_global_generators(seed)
            self.objective.seed(seed)
        return self._streams.at(number)
