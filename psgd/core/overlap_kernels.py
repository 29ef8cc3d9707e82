"""The overlap rule's passes over memory. Each finishes a row while that is in the cache. Importing this loads Numba."""

import numba
import numpy as np

from psgd.compiling import vectorised

_inlined = numba.njit(inline="always")


@_inlined
def _share(overlap: float, own: float, kappa: float, floor: float) -> float:
    """`overlap` is g · (x − x_read), and `own` is g · w."""
    return max(floor, min(1.0, 1 + overlap / (kappa * own))) if own > 0 else 1.0


@vectorised
def plain_step(
    x: np.ndarray, read: np.ndarray, gradient: np.ndarray, edges: np.ndarray, lr: float, kappa: float, floor: float
) -> float:
    """x ← x − share lr g. Returns the mean share, each row's weighted by the fall in loss that it promises."""
    number, made, promised = x.dtype.type, 0.0, 0.0
    for row in range(len(edges) - 1):
        start, end = edges[row], edges[row + 1]
        now, then, g = x[start:end], read[start:end], gradient[start:end]
        overlap = square = number(0)
        for j in range(len(g)):
            overlap += g[j] * (now[j] - then[j])
            square += g[j] * g[j]
        share = _share(overlap, lr * square, kappa, floor)
        step = number(share * lr)
        for j in range(len(g)):
            now[j] -= step * g[j]
        made, promised = made + share * square, promised + square
    return made / promised if promised > 0 else 1.0


@vectorised
def measure(
    x: np.ndarray, read: np.ndarray, gradient: np.ndarray, edges: np.ndarray, decay: float, overlaps: np.ndarray
) -> float:
    """Before an optimizer's step: each row's overlap, with the weight decay in its gradient. Returns |g|² without."""
    number, total = x.dtype.type, 0.0
    for row in range(len(edges) - 1):
        start, end = edges[row], edges[row + 1]
        now, then, g = x[start:end], read[start:end], gradient[start:end]
        overlap = square = number(0)
        for j in range(len(g)):
            overlap += (g[j] + number(decay) * now[j]) * (now[j] - then[j])
            square += g[j] * g[j]
        overlaps[row] = overlap
        total += square
    return total


@vectorised
def correct(
    vectors: tuple[np.ndarray, ...],
    edges: np.ndarray,
    overlaps: np.ndarray,
    step: tuple[float, ...],
    scratch: np.ndarray,
) -> tuple[float, float]:
    """After it: make the step, and the gradient's part of the momentum, what the shares say.

    The vectors and the numbers are those of `steering.Step`. Returns Σ share g · w and Σ g · w.
    """
    (x, gradient, momentum, squares), number = vectors, vectors[0].dtype.type
    lr, root_scale, eps, made, weight, is_scaled, decay, shrink, late, kappa, floor, guard = step
    done = promised = 0.0
    for row in range(len(edges) - 1):
        start, end = edges[row], edges[row + 1]
        now, raw, own = x[start:end], gradient[start:end], number(0)
        g, scaled = scratch[0, : end - start], scratch[1, : end - start]
        for j in range(len(g)):
            g[j] = scaled[j] = raw[j] + number(decay) * now[j]
        if len(squares):
            second = squares[start:end]
            for j in range(len(g)):
                scaled[j] /= np.sqrt(second[j]) * number(root_scale) + number(eps)
        for j in range(len(g)):
            own += g[j] * scaled[j]
        share = guard * _share(overlaps[row], lr * own, kappa, floor)
        back, regrown = number(lr * (made * (1 - share * late) - share * (1 - late))), number((1 - share) * shrink)
        for j in range(len(g)):
            now[j] += back * scaled[j] + regrown * now[j]
        if len(momentum):
            first, joined, unwanted = (
                momentum[start:end],
                scaled if is_scaled else g,
                number((1 - share * late) * weight),
            )
            for j in range(len(g)):
                first[j] -= unwanted * joined[j]
        done, promised = done + share * lr * own, promised + lr * own
    return done, promised
