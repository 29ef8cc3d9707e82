"""Jobs of several steps. Each step is an ordinary gradient job, which a server of the worker's own applies.

Under `--local-steps` the result is the displacement x_read − x_end, which the run's server takes as a gradient whose
step size is 1. The schedules stay with that server, and each read brings their present values in its `settings`.
"""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from psgd.core.job import Job
from psgd.core.layout import Layout, Vector
from psgd.core.limits import UNLIMITED
from psgd.core.rule import Rule
from psgd.core.server import Server
from psgd.core.step_sizes import Schedule
from psgd.core.worker import Worker

SETTINGS_PER_TENSOR = 5  # of an optimizer, after the schedule's factor


class SteppingWorker:
    def __init__(self, worker: Worker, layout: Layout, rule: Rule, lr: float, max_norm: float | None) -> None:
        """`layout` is that of one gradient."""
        self.engine, self._worker = worker.engine, worker
        self._x, self._gradient, self._factor = Vector(layout), Vector(layout), 1.0
        self._server = Server(
            self._x, rule, rule, lr=lr, schedule=lambda version, epoch: self._factor,
            workers=1, aggregate=1, jobs_per_epoch=UNLIMITED, max_norm=max_norm,
        )  # fmt: skip

    def working(self, read: Vector, result: Vector) -> AbstractContextManager[None]:
        self.read, self.result = read, result
        return self._worker.working(self._x, self._gradient)

    def evaluate(self, version: int) -> dict[str, float]:
        self._start_from_read()
        return self._worker.evaluate(version)

    def _start_from_read(self) -> None:
        self._x.values[:], self._x.state[:] = self.read.parameters, self.read.state

    def _take_steps(self, numbers_and_turns: Iterable[tuple[int, int]], worker: int) -> tuple[int, float]:
        """Returns their samples and their mean loss."""
        step, samples, total = Job(0, 0, worker, 0), 0, 0.0
        for number, turn in numbers_and_turns:
            if samples and self._worker.feed.is_over_at(worker, turn):
                break
            step.samples, loss = self._worker.compute(number, turn, worker)
            samples, total = samples + step.samples, total + loss * step.samples
            if math.isnan(loss):
                break
            self._server.take(step, self._gradient, self._x)
            self._server.update()
        return samples, total / samples

    def _finish(self, loss: float) -> float:
        """Once the result has its values."""
        self.result.state[:] = self._x.state
        self.result.state_since(self.read)
        return self.result.loss_if_finite(loss)


class LocalRule(Rule):
    """The steps within a job. The base class is plain SGD, which has neither state nor settings."""

    def begin_job(self, settings: np.ndarray, steps: range) -> None:
        """Forget the last job, so that a result does not depend on who computes it. `steps` are the run's."""


class LocalSteps(SteppingWorker):
    def __init__(
        self, worker: Worker, layout: Layout, rule: LocalRule, lr: float, max_norm: float | None, steps: int
    ) -> None:
        super().__init__(worker, layout, rule, lr, max_norm)
        self._rule, self._steps = rule, steps

    def compute(self, number: int, turn: int, worker: int) -> tuple[int, float]:
        """The steps have the batches and the random streams of as many jobs of one gradient."""
        steps = self._steps
        self._start_from_read()
        self._factor = float(self.read.settings[0])
        self._rule.begin_job(self.read.settings[1:], range(number * steps, (number + 1) * steps))
        samples, loss = self._take_steps(((number * steps + k, turn * steps + k) for k in range(steps)), worker)
        np.subtract(self.read.values, self._x.values, out=self.result.values)
        return samples, self._finish(loss)


class DisplacementServer(Server):
    """Its stepper, unless that is the rule itself, has the user's scheduler and a method `publish(settings)`."""

    def __init__(self, x: Vector, rule: Rule, stepper: Rule, *, lr: float, schedule: Schedule, **others: Any) -> None:
        super().__init__(x, rule, stepper, lr=1.0, schedule=lambda version, epoch: 1.0, **others)
        self._jobs_lr, self._jobs_schedule = lr, schedule
        self._publish()

    @property
    def lr(self) -> float:
        own = self.stepper.own_lr()
        return (self._jobs_lr if own is None else own) * float(self.x.settings[0])

    def apply_mean(self, square: float) -> None:
        super().apply_mean(square)
        self._publish()

    def _publish(self) -> None:
        self.x.settings[0] = self._jobs_schedule(self.version, self.applied // self.jobs_per_epoch)
        if self.stepper is not self.rule:
            self.stepper.publish(self.x.settings[1:])  # type: ignore[attr-defined]
