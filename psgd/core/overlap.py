"""The overlap rule: a late gradient makes only the part of its step that other workers have not made already.

A row is all that feeds one output unit. Let w be all that gradient g would move it by over the life of the momentum β,
and τ the delay. Each row gets its own share of w:

    share = clip(1 + g · (x − x_read) / (κ g · w), floor, 2)

Where the gradients agree, N of them make about one step, and where they are noise, each counts in full on average. The
floor is a synchronous round's mean.

Momentum steadies a step only if it lasts much longer than the delay. So it decays by b = β^(1/k) for the stretch
k = min(τ + 1, 16), as slowly as in a synchronous run. The row makes (1 − b^2τ) share w at once, and the rest through
the momentum. That is the steps that g would have made by now (Shi, Yang and Li, 2024), and those that it will make
before the next reader's gradient arrives. At delay 0 nothing changes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from psgd.core.blas import add_scaled
from psgd.core.rule import Arrival, Rule, Update
from psgd.host.team import TEAM

_SPIKE = 4.0  # times the usual |g|², above which a gradient's share is cut
_WINDOW = 8  # gradients of each worker, over which the usual |g|² is a mean
LONGEST_STRETCH = 16  # beyond it, a run of ordinary length would end before its momentum is spent
_SHAPELESS_ROW = 64  # values, where a problem's vector is one flat tensor


def row_edges(shapes: list[tuple[int, ...]]) -> np.ndarray:
    """Where each row starts in the vector, and the last one ends. A bias or a norm's scale is one row."""
    if len(shapes) == 1 and len(shapes[0]) == 1:
        return np.append(np.arange(0, shapes[0][0], _SHAPELESS_ROW), shapes[0][0])
    widths = [np.full(shape[0], math.prod(shape[1:])) if len(shape) > 1 else [math.prod(shape)] for shape in shapes]
    return np.cumsum(np.concatenate([[0], *widths]))


class Method(NamedTuple):
    """An optimizer, as far as the rule must know it. Over the life of the momentum, g moves a weight by w.

    Without a second moment w = lr g. With one, w = lr g / (√v + eps), where v ← kept v + added g².
    """

    lr: float
    beta: float = 0.0
    decay: float = 0.0  # the weight decay that is part of the gradient
    shrink: float = 0.0  # the part of each weight that a step takes off apart from that
    takes_step: bool = True  # False where no optimizer follows
    weight: float = 1.0  # of g in the momentum
    lead: float = 1.0  # β for Nesterov's momentum, whose steps are one ahead
    sums_scaled: bool = False  # whether the momentum takes g after its division
    kept: float = 0.0
    added: float = 0.0
    eps: float = 0.0
    is_debiased: bool = False  # whether both moments are divided by the weight of their terms so far
    lr_decay: float = 0.0  # lr is divided by 1 + lr_decay × the steps so far


class Overlap(Rule):
    """It makes plain SGD's step itself, and steers an optimizer's through `pytorch/steering.py`."""

    needs_read = True
    shapes: list[tuple[int, ...]]  # of the parameters, set before `initial_state`

    def initial_state(self, x: np.ndarray, workers: int = 1) -> dict[str, Any]:
        self._workers, self._version, self._arrivals = workers, -1, 0
        self._mean_read: np.ndarray | None = None
        self._read, self.delay = x, 0.0  # of the open update, as means over its gradients
        self.edges = row_edges(self.shapes)
        self._scratch, self._none = np.empty(np.diff(self.edges).max(initial=0), x.dtype), x[:0]
        self._whole = np.array([[0, len(self.edges) - 1, 0, 0, 1]])
        self._plain = np.array([Method(0.0, takes_step=False)], np.float64)
        if workers > 1:  # loaded now, before the clock starts
            self.apply(x, x, self._whole[:0], self._plain)
        return {"usual_square": np.zeros(1)}

    def correct(self, gradient: np.ndarray, arrival: Arrival) -> None:
        assert arrival.read is not None
        if arrival.version != self._version:
            self._version, self._arrivals, self.delay = arrival.version, 0, 0.0
        self._arrivals += 1
        self.delay += (arrival.delay - self.delay) / self._arrivals
        if arrival.aggregate == 1:
            self._read = arrival.read
        elif self._arrivals == 1:  # a copy, since the worker may read again before the update
            self._mean_read = self._read = np.empty_like(gradient) if self._mean_read is None else self._mean_read
            self._read[:] = arrival.read
        else:
            self._read *= 1 - 1 / self._arrivals
            add_scaled(self._read, 1 / self._arrivals, arrival.read)

    def step(self, x: np.ndarray, gradient: np.ndarray, update: Update) -> None:
        if not (self.delay and len(x)):
            return super().step(x, gradient, update)
        self._plain[0, 0] = update.lr
        update.share = self.apply(x, gradient, self._whole, self._plain)

    def apply(
        self,
        x: np.ndarray,
        gradient: np.ndarray,
        tensors: np.ndarray,
        methods: np.ndarray,
        guard: float = 1.0,
        moments: tuple[np.ndarray, ...] = (),
    ) -> float:
        """See `overlap_kernel.apply_shares`. Returns the mean share, weighted by what each row promises."""
        vectors = (x, self._read, gradient, *(moments or (self._none, self._none)))

        def on_part(start: int, end: int) -> tuple[float, float]:
            own, scratch = tensors, self._scratch
            if end - start < len(x):
                own, scratch = tensors.copy(), np.empty_like(scratch)
                own[:, :2] = own[:, :2].clip(*self.edges.searchsorted([start, end]))
            return _kernel()(*vectors, self.edges, own, methods, self.delay, guard, scratch)

        made, promised = map(sum, zip(*TEAM.over(len(x), on_part), strict=True))
        return made / promised if promised > 0 else 1.0

    def guard(self, gradient: np.ndarray) -> float:
        """The factor on every share. Momentum would carry a spike on, and many workers report the same one."""
        square = float(gradient.dot(gradient))
        usual = float(self.state["usual_square"][0]) or square
        allowed = min(square, _SPIKE * usual)
        self.state["usual_square"][0] = usual + (allowed - usual) / (_WINDOW * self._workers)
        return allowed / square if square else 1.0


@functools.cache
def _kernel() -> Callable[..., tuple[float, float]]:
    from psgd.core.overlap_kernel import apply_shares  # it loads Numba, which one worker can do without

    return apply_shares
