"""SMG epochs of the built-in linear problems as machine code, from the same step and gradient functions."""

from typing import Any

import numba
import numpy as np
import scipy.sparse

from psgd.compiling import compiled
from psgd.core.epoch_worker import CompiledEpoch
from psgd.core.smg_rules import scalar_step
from psgd.problems import least_squares, logistic

_inlined = numba.njit(inline="always")
_logistic_loss, _logistic_penalty = _inlined(logistic.loss_gradient), _inlined(logistic.penalty_gradient)
_squares_loss, _squares_penalty = _inlined(least_squares.loss_gradient), _inlined(least_squares.penalty_gradient)


@_inlined
def _epoch(loss_gradient: Any, penalty_gradient: Any, data: Any, state: Any, rows: Any, steps: Any) -> np.ndarray:
    """Returns each row's prediction as its step saw it."""
    (starts, columns, values, labels), (x, u, v), (batch_size, lr, beta) = data, state, steps
    predictions, from_rows = np.empty(len(rows)), np.zeros(len(x))
    for first in range(0, len(rows), batch_size):
        last = min(first + batch_size, len(rows))
        for place in range(first, last):
            row, prediction = rows[place], 0.0
            for entry in range(starts[row], starts[row + 1]):
                prediction += values[entry] * x[columns[entry]]
            predictions[place] = prediction
            factor = loss_gradient(prediction, labels[row]) / (last - first)
            for entry in range(starts[row], starts[row + 1]):
                from_rows[columns[entry]] += factor * values[entry]
        share = (last - first) / last
        for j in range(len(x)):
            x[j], u[j] = scalar_step(x[j], u[j], v[j], from_rows[j] + penalty_gradient(x[j]), lr, beta, share)
            from_rows[j] = 0.0
    return predictions


# One entry point for each problem: inlined, its functions vectorise, and the disk cache can key on it.
@compiled
def _logistic_epoch(data: Any, state: Any, rows: Any, steps: Any) -> np.ndarray:
    return _epoch(_logistic_loss, _logistic_penalty, data, state, rows, steps)


@compiled
def _squares_epoch(data: Any, state: Any, rows: Any, steps: Any) -> np.ndarray:
    return _epoch(_squares_loss, _squares_penalty, data, state, rows, steps)


_KERNELS = {logistic.Logistic: _logistic_epoch, least_squares.LeastSquares: _squares_epoch}


def compiled_epoch(problem: Any) -> CompiledEpoch | None:
    """None for any other problem, and for a subclass, whose gradient may be another."""
    kernel = _KERNELS.get(type(problem))
    if kernel is None:
        return None
    matrix = scipy.sparse.csr_array(problem.features)
    # Unsigned indices spare each access a check for a negative one.
    data = (matrix.indptr.astype(np.uint64), matrix.indices.astype(np.uint32), matrix.data, problem.labels)

    def epoch(x: Any, u: Any, v: Any, rows: np.ndarray, batch_size: int, lr: float, beta: float) -> float:
        predictions = kernel(data, (x, u, v), rows.astype(np.uint64), (batch_size, float(lr), beta))
        return problem.mean_loss(predictions, problem.labels.take(rows)) + problem.penalty(x)

    nothing = np.zeros(0)
    kernel(data, (nothing,) * 3, np.zeros(0, np.uint64), (1, 0.0, 0.0))  # loaded now, before the clock starts
    return epoch
