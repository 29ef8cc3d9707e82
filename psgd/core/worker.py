"""What a job computes. It depends on the seed, the job and the read, and on nothing about the process."""

import functools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Protocol

import numpy as np

from psgd.core.codecs import Codec
from psgd.core.layout import TableRows, Vector
from psgd.core.metrics import checked_metrics
from psgd.core.objective import Engine, JobProgress, Objective, attributes_kept
from psgd.core.randomness import Purpose, Streams, global_generators_kept
from psgd.core.sampling import Feed, Sampler
from psgd.core.tables import merged, stand_in_rows

_EVALUATION_STREAM = 2**64 - 1


class JobWorker(Protocol):
    """What a runtime needs of a worker, whatever its kind of job."""

    engine: Engine

    def working(self, read: Vector, result: Vector) -> AbstractContextManager[None]: ...

    def compute(self, number: int, turn: int, worker: int) -> tuple[int, float]: ...

    def evaluate(self, version: int) -> dict[str, float]: ...


class Worker:
    """Its job is one gradient."""

    def __init__(
        self,
        engine: Engine,
        feed: Feed,
        evaluation_rows: np.ndarray,
        seed: int,
        brief_start: bool = False,
    ) -> None:
        """Under `brief_start` the evaluation of version 0 takes only a part of the test data."""
        self.engine, self.feed = engine, feed
        self._evaluation_rows, self._brief_start = evaluation_rows, brief_start
        self._streams = Streams(seed, Purpose.JOB)
        self._own_rows = len(feed.sizes) > 1

    @contextmanager
    def working(self, read: Vector, result: Vector) -> Iterator[None]:
        """Compute at `read` into `result`. Afterwards the caller's model and generators are as they were."""
        self.read, self.result = read, result
        # An overflow is reported once, as divergence, and not as a warning from each worker.
        quietly = np.errstate(over="ignore", invalid="ignore")
        with global_generators_kept(), quietly, self.engine.bound(read, result), closing(self.feed):
            yield

    def compute(self, number: int, turn: int, worker: int) -> tuple[int, float]:
        """Fill the result, and return its samples and its loss, which is NaN unless the result is finite."""
        rows = self.feed.rows(shard := worker if self._own_rows else 0, turn)
        result = self.result
        if result.has_state:
            result.state[:] = self.read.state
        rng = self._start_stream(number, is_deferred=self.engine.seeds_itself)
        if self.engine.before_job:
            self.engine.before_job(JobProgress(number, self.feed.epoch(shard, turn)))
        loss = self.engine.gradient(rows, rng)
        if result.has_state:
            result.state_since(self.read)
        return len(rows), result.loss_if_finite(loss, self.engine.square)

    def evaluate(self, version: int) -> dict[str, float]:
        with self.engine.evaluating():
            metrics = self.training_metrics()
            further = self.engine.measure(self._evaluation_rows, briefly=self._brief_start and version == 0)
        return metrics | checked_metrics("evaluate()", further)

    def training_metrics(self) -> dict[str, float]:
        """Every evaluation draws the same random numbers, so that a curve shows the weights' change alone."""
        engine, rows = self.engine, self._evaluation_rows
        self.result.state[:] = self.read.state
        rng = self._start_stream(_EVALUATION_STREAM)
        gradient, loss, total = self.result.parameters, 0.0, 0.0
        mean = np.zeros_like(gradient)
        of_tables: list[TableRows] = []
        merged_size = 0
        with engine.evaluating():
            for batch in engine.batches_of(rows):
                batch_loss = engine.gradient(batch, rng)
                share = engine.count(batch) / len(rows)
                gradient *= share
                mean += gradient
                of_tables += [TableRows(table, ids, share * values) for table, ids, values in self.result.rows]
                if sum(len(part.ids) for part in of_tables) > 2 * merged_size:  # so that each row is held about once
                    of_tables = merged(of_tables)
                    merged_size = sum(len(part.ids) for part in of_tables)
                loss, total = loss + share * batch_loss, total + share
        square = mean.dot(mean) + sum(np.vdot(part.values, part.values) for part in merged(of_tables))
        return {"loss": loss / (total or 1), "grad_norm": math.sqrt(square) / (total or 1)}

    def _start_stream(self, number: int, is_deferred: bool = False) -> np.random.Generator:
        if is_deferred:
            self.engine.pending_seed = self._streams.small_seed(number)
        elif self.engine.uses_global_generators:
            self.engine.seed(self._streams.small_seed(number))
        return self._streams.at(number)


class RoundingWorker:
    """Stands in for the trips of a read and a result that do not travel."""

    def __init__(self, worker: JobWorker, read_codec: Codec, result_codec: Codec) -> None:
        self.engine, self._worker = worker.engine, worker
        self._read_codec, self._result_codec = read_codec, result_codec

    def working(self, read: Vector, result: Vector) -> AbstractContextManager[None]:
        self._read, self._result = read, result
        self._result_codec.round(result.values[:0])  # its kernels are loaded now, before the clock starts
        return self._worker.working(read, result)

    def compute(self, number: int, turn: int, worker: int) -> tuple[int, float]:
        self._read_codec.round(self._read.values)
        samples_and_loss = self._worker.compute(number, turn, worker)
        self._result_codec.round(self._result.values, number)
        return samples_and_loss

    def evaluate(self, version: int) -> dict[str, float]:
        return self._worker.evaluate(version)


@contextmanager
def trial_worker(objective: Objective, rows: np.ndarray, seed: int) -> Iterator[Worker]:
    """One whose every job is these rows, at the problem's own dense weights, by the user's code as it is."""
    worker = Worker(objective.engine(None), Sampler([rows], len(rows), "ig", seed), rows, seed)
    read, result = Vector(objective.state.layout), Vector(objective.state.layout)
    objective.state.pack(read)
    read.fetch = functools.partial(stand_in_rows, read.layout)
    with objective.state.traceless(), attributes_kept(objective.data.owners()), worker.working(read, result):
        yield worker
