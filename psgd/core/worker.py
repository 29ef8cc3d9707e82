"""What a job computes. It depends on the seed, the job and the read, and on nothing about the process."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from psgd.core.codecs import bfloat16, round_to_wire
from psgd.core.figures import checked_figures
from psgd.core.layout import Vector
from psgd.core.objective import Objective
from psgd.core.randomness import Purpose, Streams, global_generators_kept, seed_global_generators
from psgd.core.sampling import Sampler

_EVALUATION_STREAM = 2**64 - 1


class Worker:
    def __init__(
        self,
        objective: Objective,
        sampler: Sampler,
        evaluation_rows: np.ndarray,
        seed: int,
        narrow_wire: bool = False,
        brief_start: bool = False,
    ) -> None:
        """Under `brief_start` the evaluation of version 0 takes only a part of the test data."""
        self._narrow_wire, self._brief_start = narrow_wire, brief_start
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
        if self._narrow_wire:
            round_to_wire(self.read.values)
        loss = self.objective.gradient(rows, self._start_stream(number))
        if self._narrow_wire:
            round_to_wire(result.values)
        if result.has_state:
            result.state_since(self.read)
        if self.objective.is_counting:
            result.count[:] = self.objective.count(rows)
        return len(rows), result.loss_if_finite(loss)

    def evaluate(self, version: int) -> dict[str, float]:
        with self.objective.evaluating():
            figures = self.training_figures()
            further = self.objective.measure(self._evaluation_rows, briefly=self._brief_start and version == 0)
        return figures | checked_figures("evaluate()", further)

    def training_figures(self) -> dict[str, float]:
        """Every evaluation draws the same random numbers, so that a curve shows the weights' change alone."""
        objective, rows = self.objective, self._evaluation_rows
        self.result.state[:] = self.read.state
        rng = self._start_stream(_EVALUATION_STREAM)
        gradient, loss, total = self.result.parameters, 0.0, 0.0
        mean = np.zeros_like(gradient)
        with objective.evaluating():
            for start in range(0, len(rows), objective.evaluation_batch):
                batch = rows[start : start + objective.evaluation_batch]
                batch_loss = objective.gradient(batch, rng)
                share = objective.count(batch) / len(rows)
                gradient *= share
                mean += gradient
                loss, total = loss + share * batch_loss, total + share
        return {"loss": loss / (total or 1), "grad_norm": math.sqrt(mean.dot(mean)) / (total or 1)}

    def _start_stream(self, number: int) -> np.random.Generator:
        if self.objective.uses_global_generators:
            seed = self._streams.small_seed(number)
            seed_global_generators(seed)
            self.objective.seed(seed)
        return self._streams.at(number)
