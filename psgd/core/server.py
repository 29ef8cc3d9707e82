"""The iterate, and how accepted results change it.

An update's gradient is the mean over what its losses count, such as rows or tokens. With the count n_i and the
rule's scale s_i for result i:

    g = Σ n_i s_i g_i / Σ n_i s_i        step size = lr × schedule × Σ n_i s_i / Σ n_i

For SGD that is the same as scaling each gradient. For Adam, which would undo such a scaling, it
shortens the step.
"""

import copy
import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from psgd.core.blas import add_scaled, axpy_for
from psgd.core.codecs import EXACT, Codec
from psgd.core.job import Job
from psgd.core.layout import Fetch, Vector
from psgd.core.metrics import checked_metrics
from psgd.core.moving_average import MovingAverage
from psgd.core.plain_state import check_fit, grown, restored_attributes, saved_attributes
from psgd.core.rule import Arrival, Rule, Update, first_state, overrides, undeclared_state
from psgd.core.shard_memory import ShardMemory
from psgd.core.step_sizes import Schedule


class Server:
    """`rule` corrects and scales each gradient, and `stepper`, which may be the same rule, makes the update.

    `codec` is the one that rounds a read on its way.
    """

    def __init__(
        self,
        x: Vector,
        rule: Rule,
        stepper: Rule,
        *,
        lr: float,
        schedule: Schedule,
        workers: int,
        aggregate: int,
        jobs_per_epoch: int | Fraction,
        max_norm: float | None = None,
        codec: Codec = EXACT,
        shard_memory: ShardMemory | None = None,
        average: MovingAverage | None = None,
        adder: Callable[..., None] = add_scaled,
    ) -> None:
        self.x, self.rule, self.stepper = x, rule, stepper
        self.version = 0
        self.applied = 0  # results in the updates made so far
        self.jobs_per_epoch = jobs_per_epoch
        self._lr, self._schedule, self._workers, self._max_norm = lr, schedule, workers, max_norm
        self.rules = [rule] if stepper is rule else [rule, stepper]
        self.rules += filter(None, (shard_memory, average))
        self._average = average
        for each in self.rules:
            each.state = first_state(each, x.values, workers)
        self._shard_memory, self._aggregate = shard_memory, aggregate
        self._sees_arrivals = overrides(rule, "correct") or overrides(rule, "scale") or bool(shard_memory)
        self._scaled: list[tuple[Job, float]] = []  # the open update's jobs that the rule has seen, with its scales
        self._codec, self._add_scaled = codec, adder
        self._sum = Vector(x.layout) if aggregate > 1 else None
        self._mean = x  # of the open update; a lone result is used where it lies
        self._update = Update(lr, 1.0, 0, 0, 0, x.marks)
        self.open_results = 0
        self._weight = self._count = 0.0
        self._is_counted = self._sum is not None and len(x.count) > 0
        self._has_buffers = bool(x.layout.buffers)
        self.overwritten: dict[str, None] = {}  # the buffers that jobs have changed, in order
        self._rule_before: Any = None  # its state when the open update began
        axpy_for(x.layout.dtype)  # loads BLAS now, and not within the first update

    @property
    def lr(self) -> float:
        """The next update's step size, before any rule scales it."""
        own, factor = self.stepper.own_lr(), self._schedule(self.version, self.applied // self.jobs_per_epoch)
        return (self._lr if own is None else own) * factor

    def take(self, job: Job, result: Vector, read: Vector) -> None:
        """Add a result to the open update. With `aggregate` 1, `result` must stay as it is until `update`."""
        weight = count = float(result.count[0]) if self._is_counted else job.samples
        if self._has_buffers:
            current = self._mean if self.open_results else self.x
            self.overwritten |= dict.fromkeys(result.take_unchanged_buffers(read, current))
        if self._sees_arrivals:
            if self._sum is not None and not self.open_results:
                self._rule_before = copy.deepcopy(self.rule.save_state())
            if self.rule.needs_read:
                self._codec.round(read.values)
            arrival = Arrival(
                job.number, job.worker, self._workers, self.version, self.version - job.read_version,
                job.samples, self.x.values, read.values if self.rule.needs_read else None, self._aggregate,
            )  # fmt: skip
            if self._shard_memory:
                self._shard_memory.correct(result.values, arrival)
                self._shard_memory.widen(result.marks)
            self.rule.correct(result.values, arrival)
            self._scaled.append((job, scale := self.rule.scale(arrival)))
            weight *= scale
        self._mean = result if self._sum is None else self._accumulate(self._sum, result, weight)
        self.open_results += 1
        self._weight += weight
        self._count += count
        self._update.samples += job.samples
        self._update.worker = job.worker

    def update(self) -> None:
        self.apply_mean(self.finish_mean())

    def finish_mean(self) -> float:
        """From a weighted sum to the mean. Under clipping, returns the square of its norm."""
        if self._sum is None and self._max_norm is None:
            return 0.0
        self._parts = parts = self._gradient_parts(self._mean)
        if self._sum is not None and self._weight:
            for part in parts:
                part /= self._weight
        return 0.0 if self._max_norm is None else float(sum(part.dot(part) for part in parts))

    def apply_mean(self, square: float) -> None:
        """`square` is the sum of all servers'."""
        mean, update = self._mean, self._update
        if self._max_norm is not None and (norm := math.sqrt(square)) > self._max_norm:
            for part in self._parts:
                part *= self._max_norm / norm
        epoch = self.applied // self.jobs_per_epoch
        scheduled, scale = self._schedule(self.version, epoch), self._weight / self._count if self._count else 1
        update.lr, update.factor = self._lr * scheduled * scale, scheduled * scale
        update.version, update.marks = self.version, mean.marks
        self._step(mean, update)
        if self._scaled:
            for job, scale in self._scaled:
                job.share = scale * update.share
            self._scaled, update.share = [], 1.0
        if self._average:
            self._average.add(self.x.values, self.version)
        if mean.has_state:
            self.x.absorb_state(mean)
        self.version += 1
        self.applied += self.open_results
        self._weight = self._count = self.open_results = update.samples = 0
        while epoch < self.applied // self.jobs_per_epoch:
            epoch += 1
            for rule in self.rules:
                rule.end_epoch()

    def discard_open_update(self) -> None:
        if self.open_results and self._rule_before is not None:
            self.rule.load_state(self._rule_before)
        if self.open_results and self._shard_memory:
            self._shard_memory.forget_open_update()
        self._scaled = []
        self._weight = self._count = self.open_results = self._update.samples = 0

    def evaluated_iterate(self) -> Vector:
        """The weights that are evaluated and saved, which for most rules are the iterate itself."""
        return self.x if (values := self.stepper.evaluated_weights()) is None else self._iterate_with(values)

    def averaged_iterate(self) -> Vector | None:
        """Under `ema`. Its buffers are the iterate's."""
        return self._iterate_with(self._average.state["average"]) if self._average else None

    def fetcher(self, version: int) -> Fetch | None:
        """What answers for the tables' rows as of that version, if the model has any."""
        return None

    def table_weights(self, version: int | None = None) -> list[np.ndarray]:
        """Of an evaluation that is being reported, or by default as they are."""
        return []

    def is_finite(self) -> bool:
        arrays = self.x.values, *self.table_weights()
        return all(math.isfinite(array.min(initial=0)) and math.isfinite(array.max(initial=0)) for array in arrays)

    def metrics(self) -> dict[str, float]:
        metrics = {"lr": self.lr}
        for rule in self.rules:
            metrics |= checked_metrics("a rule's figures()", rule.figures())
        return metrics

    def observe(self, evaluation: Mapping[str, float]) -> None:
        for rule in self.rules:
            rule.observe(evaluation)

    def save_state(self) -> dict[str, Any]:
        """Valid between updates."""
        rules = [rule.save_state() for rule in self.rules]
        attributes = saved_attributes(undeclared_state(self.rule))
        counts = {"version": self.version, "applied": self.applied, "workers": self._workers}
        return {"x": self.x.raw, **counts, "rules": rules, "rule_attributes": attributes}

    def check_state(self) -> None:
        """Refuse state that a checkpoint would drop."""
        for rule in self.rules:
            check_fit(rule.save_state(), "the rule's state" if rule is self.rule else "state")

    def load_state(self, state: dict[str, Any]) -> None:
        end = self.x.layout.state_region.stop
        self.x.raw[:end] = state["x"][:end]
        self.version, self.applied = state["version"], state["applied"]
        (own, *others), attributes = state["rules"], state.get("rule_attributes", {})
        if self._workers > state.get("workers", self._workers):
            own, attributes = (
                grown(self.rule.save_state(), own),
                grown(saved_attributes(undeclared_state(self.rule)), attributes),
            )
        for rule, saved in zip(self.rules, (own, *others), strict=True):
            rule.load_state(saved)
        vars(self.rule).update(restored_attributes(self.rule, undeclared_state(self.rule), attributes))

    def _iterate_with(self, values: np.ndarray) -> Vector:
        shown = Vector(self.x.layout)
        shown.values[:], shown.state[:] = values, self.x.state
        return shown

    def _gradient_parts(self, mean: Vector) -> list[np.ndarray]:
        return [mean.values]

    def _step(self, mean: Vector, update: Update) -> None:
        self.stepper.step(self.x.values, mean.values, update)

    def _accumulate(self, total: Vector, result: Vector, weight: float) -> Vector:
        if self.open_results:
            self._add_scaled(total.values, weight, result.values)
            total.absorb_state(result)
            total.marks |= result.marks
        else:
            np.multiply(result.values, weight, out=total.values)
            total.state[:] = result.state
            total.marks[:] = result.marks
        return total
