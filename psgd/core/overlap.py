"""The overlap rule: a late gradient makes only the part of its step that other workers have not made already.

A row is all that feeds one output unit. Let w be all that gradient g would move it by over the life of the momentum β,
and τ the delay. Each row gets its own share of w:

    share = clip(1 + g · (x − x_read) / (κ g · w), floor, 1)

Where the gradients agree, N of them make about one step, and where they are noise, each counts in full. The floor is a
synchronous round's mean. With momentum, the row makes at once the steps that it would have made by now,
(1 − β^τ) share w, and g joins the momentum decayed by β^τ (Shi, Yang and Li, 2024). At delay 0 nothing changes.
"""

import functools
import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from psgd.core.blas import add_scaled
from psgd.core.rule import Arrival, Rule, Update

_SPIKE = 4.0  # times the usual |g|², above which a gradient's share is cut
_WINDOW = 8  # gradients of each worker, over which the usual |g|² is a mean
_SHAPELESS_ROW = 64  # values, where a problem's vector is one flat tensor


def row_edges(shapes: list[tuple[int, ...]]) -> np.ndarray:
    """Where each row starts in the vector, and the last one ends. A bias or a norm's scale is one row."""
    if len(shapes) == 1 and len(shapes[0]) == 1:
        return np.append(np.arange(0, shapes[0][0], _SHAPELESS_ROW), shapes[0][0])
    widths = [np.full(shape[0], math.prod(shape[1:])) if len(shape) > 1 else [math.prod(shape)] for shape in shapes]
    return np.cumsum(np.concatenate([[0], *widths]))


@functools.cache
def kernels() -> ModuleType:
    from psgd.core import overlap_kernels  # it loads Numba, which one worker can do without

    return overlap_kernels


class Limits(NamedTuple):
    kappa: float
    floor: float
    guard: float  # multiplies each share


class Overlap(Rule):
    """It makes plain SGD's step itself, and steers an optimizer's through `pytorch/steering.py`."""

    needs_read = True
    shapes: list[tuple[int, ...]]  # of the parameters, set before `initial_state`

    def initial_state(self, x: np.ndarray, workers: int = 1) -> dict[str, Any]:
        self._workers, self._version, self._arrivals = workers, -1, 0
        self._mean_read: np.ndarray | None = None
        self.edges = row_edges(self.shapes)
        self.read, self.delay = x, 0.0  # of the open update, as means over its gradients
        self.expects_delays = workers > 1
        if self.expects_delays:
            kernels().plain_step(x[:0], x[:0], x[:0], self.edges[:1], 0.0, 0.0, 0.0)  # before the clock starts
        return {"usual_square": np.zeros(1)}

    def correct(self, gradient: np.ndarray, arrival: Arrival) -> None:
        assert arrival.read is not None
        if arrival.version != self._version:
            self._version, self._arrivals, self.delay = arrival.version, 0, 0.0
        self._arrivals += 1
        self.delay += (arrival.delay - self.delay) / self._arrivals
        if arrival.aggregate == 1:
            self.read = arrival.read
        elif self._arrivals == 1:  # a copy, since the worker may read again before the update
            self._mean_read = self.read = np.empty_like(gradient) if self._mean_read is None else self._mean_read
            self.read[:] = arrival.read
        else:
            self.read *= 1 - 1 / self._arrivals
            add_scaled(self.read, 1 / self._arrivals, arrival.read)

    def step(self, x: np.ndarray, gradient: np.ndarray, update: Update) -> None:
        if not self.delay:
            return super().step(x, gradient, update)
        kappa, floor, _ = self.limits(0.0, 1.0)
        update.share = kernels().plain_step(x, self.read, gradient, self.edges, update.lr, kappa, floor)

    def limits(self, beta: float, guard: float) -> Limits:
        """Without momentum the limits are tighter, so that a step near the serial limit of stability stays stable."""
        if beta:
            return Limits(math.sqrt(1 - beta), 1 / (self.delay + 1), guard)
        return Limits(0.5, 1 / (2 * self.delay + 1), 1.0)

    def guard(self, square: float) -> float:
        """Given each gradient's |g|². Momentum would carry a spike on, and many workers report the same one."""
        usual = float(self.state["usual_square"][0]) or square
        allowed = min(square, _SPIKE * usual)
        self.state["usual_square"][0] = usual + (allowed - usual) / (_WINDOW * self._workers)
        return allowed / square if square else 1.0
