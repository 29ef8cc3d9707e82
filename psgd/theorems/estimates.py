"""Estimates of a problem's constants, from its gradients alone.

The constants are suprema over all points and rows. These are maxima over two points, the first iterate and the
end of a short descent, and over a fixed part of the rows, so they may fall short. The work done depends on
the problem's size and never on a clock, so one seed gives one answer.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from psgd.core.layout import Vector
from psgd.core.objective import Objective
from psgd.core.sampling import Sampler, evaluation_rows
from psgd.core.worker import trial_worker
from psgd.theorems.eigenvalues import by_power_iteration

_ROWS_TIMES_PARAMETERS = 4_000_000
_FEWEST_ROWS, _MOST_ROWS, _MOST_SINGLE_ROWS = 48, 4096, 512
_POWER_STEPS, _POWER_STEPS_OF_A_ROW, _SETTLED = 25, 3, 1e-3
_DESCENT_STEPS = 15
_MOST_COORDINATES = 64


class _Point(NamedTuple):
    x: np.ndarray
    loss: float
    gradient: np.ndarray


class Estimates:
    """Each public property estimates the constant of its name."""

    growth_factor = 1.0  # mean |∇f_i|² is |∇F|² plus the variance

    def __init__(self, objective: Objective, start: Vector, seed: int) -> None:
        self._objective, self._start, self._seed = objective, start, seed
        self._dimension = objective.state.layout.dimension
        count = min(max(_ROWS_TIMES_PARAMETERS // self._dimension, _FEWEST_ROWS), _MOST_ROWS)
        self._rows = evaluation_rows(objective.data.samples, count, seed)
        self._single_rows = self._rows[evaluation_rows(len(self._rows), _MOST_SINGLE_ROWS, seed), None]

    @cached_property
    def smoothness(self) -> float:
        last = self._last
        with self._probing():
            return max(self._first_curvature, self._curvature(last, self._rows, _POWER_STEPS))

    @cached_property
    def coordinate_smoothness(self) -> float:
        if self._dimension > _MOST_COORDINATES:
            return self.smoothness  # which is never smaller
        points = self._first, self._last
        with self._probing():
            axes = np.eye(self._dimension)
            return max(abs(float(self._change(point, self._rows, axis) @ axis)) for point in points for axis in axes)

    @cached_property
    def sample_smoothness(self) -> float:
        of_mean, x = self.smoothness, self._first.x
        with self._probing():
            of_rows = [self._curvature(self._at(x, row), row, _POWER_STEPS_OF_A_ROW) for row in self._single_rows]
        return max(of_mean, *of_rows)

    @property
    def variance(self) -> float:
        return max(variance for variance, _ in self._spreads)

    @property
    def growth_offset(self) -> float:
        return self.variance

    @property
    def gap(self) -> float:
        """Nearly every loss has the floor 0. For one that is seen below it, the least value seen must do."""
        return self._first.loss - min(0.0, self._last.loss)

    @property
    def sample_gap(self) -> float:
        return self._first.loss - min(0.0, self._last.loss, *(least for _, least in self._spreads))

    @property
    def initial_grad_norm(self) -> float:
        return float(np.linalg.norm(self._first.gradient))

    @cached_property
    def finite_sum(self) -> bool:
        """Asked in training mode, where dropout shows."""
        x = self._first.x
        with self._working():
            one, other = (self._at(x, self._rows[:_FEWEST_ROWS], stream).gradient for stream in (0, 1))
        return bool(np.array_equal(one, other))

    @cached_property
    def _first(self) -> _Point:
        with self._probing():
            return self._at(self._start.parameters.astype(np.float64), self._rows)

    @cached_property
    def _first_curvature(self) -> float:
        return self._curvature(self._first, self._rows, _POWER_STEPS)

    @cached_property
    def _last(self) -> _Point:
        """Gradient descent, which halves its step whenever the loss does not fall."""
        point = self._first
        with self._probing():
            step = 1 / (self._first_curvature or 1.0)
            for _ in range(_DESCENT_STEPS):
                trial = self._at(point.x - step * point.gradient, self._rows)
                point, step = (trial, step) if trial.loss < point.loss else (point, step / 2)
        return point

    @cached_property
    def _spreads(self) -> list[tuple[float, float]]:
        points = self._first, self._last
        with self._probing():
            return [self._spread(point.x) for point in points]

    def _spread(self, x: np.ndarray) -> tuple[float, float]:
        """The variance of single rows' gradients, by Welford's recurrence, and their least loss."""
        mean, squares, least = np.zeros(self._dimension), 0.0, math.inf
        # A problem of very few rows may still have noise of its own, so its rows are repeated.
        rounds = math.ceil(_FEWEST_ROWS / len(self._single_rows))
        rows = np.tile(self._single_rows, (rounds, 1))
        for count, row in enumerate(rows, 1):
            _, loss, gradient = self._at(x, row, stream=count)
            gradient -= mean
            squares += float(gradient @ gradient) * (count - 1) / count
            mean += gradient / count
            least = min(least, loss)
        return squares / len(rows), least

    def _curvature(self, point: _Point, rows: np.ndarray, steps: int) -> float:
        """The Hessian's largest eigenvalue in size."""
        return by_power_iteration(partial(self._change, point, rows), self._first_direction, steps, _SETTLED)

    @cached_property
    def _first_direction(self) -> np.ndarray:
        direction = np.random.default_rng(self._seed).standard_normal(self._dimension)
        return direction / np.linalg.norm(direction)

    def _change(self, point: _Point, rows: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The Hessian times a unit vector. Both gradients draw the same random numbers, so their noise cancels."""
        radius = math.sqrt(np.finfo(self._objective.state.layout.dtype).eps) * (1 + float(np.linalg.norm(point.x)))
        return (self._at(point.x + radius * direction, rows).gradient - point.gradient) / radius

    def _at(self, x: np.ndarray, rows: np.ndarray, stream: int = 0) -> _Point:
        worker, loss, gradient = self._worker, 0.0, np.zeros(self._dimension)
        worker.read.parameters[:] = x
        worker.feed = Sampler([rows], max(worker.engine.evaluation_batch, _FEWEST_ROWS), "ig", self._seed)
        for turn in range(worker.feed.batches[0]):
            samples, batch_loss = worker.compute(stream, turn, 0)
            loss += samples / len(rows) * batch_loss
            gradient += samples / len(rows) * worker.result.parameters
        return _Point(x, loss, gradient)

    @contextmanager
    def _working(self) -> Iterator[None]:
        with trial_worker(self._objective, self._rows, self._seed) as self._worker:
            self._worker.read.state[:] = self._start.state
            yield

    @contextmanager
    def _probing(self) -> Iterator[None]:
        """In eval mode, where a single row has a gradient even under BatchNorm."""
        with self._working(), self._worker.engine.evaluating():
            yield
