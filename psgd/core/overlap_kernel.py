"""The overlap rule's one pass over memory, which finishes each row while that is in the cache. This loads Numba."""

import numba
import numpy as np

from psgd.compiling import vectorised


@numba.njit(inline="always")
def limits(beta: float, delay: float) -> tuple[float, float]:
    """κ and the floor. Without momentum they are tighter, so that a step near the serial limit stays stable."""
    return ((1 - beta) ** 0.5, 1 / (delay + 1)) if beta else (0.5, 1 / (2 * delay + 1))


@vectorised
def apply_shares(
    x: np.ndarray,
    read: np.ndarray,
    gradient: np.ndarray,
    momentum: np.ndarray,
    squares: np.ndarray,
    edges: np.ndarray,
    tensors: np.ndarray,
    methods: np.ndarray,
    delay: float,
    guard: float,
    scratch: np.ndarray,
) -> tuple[float, float]:
    """Move x, and prepare the gradient or the momentum, so that the optimizer's own step completes each row's share.

    `momentum` and `squares` are the optimizer's moments, and `edges` the rows'. Each of `tensors` is its
    first row, its end, its place in `methods` and its steps so far, or -1 to leave it alone. Each of `methods` is an
    `overlap.Method`. Returns the fall in loss that the shares make, and that the whole steps promise.
    """
    number, made, promised = x.dtype.type, 0.0, 0.0
    for tensor in range(len(tensors)):
        first_row, end_row, place, steps = tensors[tensor]
        if steps < 0:
            continue
        lr, beta, decay, shrink, takes_step, weight, sums_scaled, kept, added, eps, bias, lr_decay = methods[place]
        lr, late = lr / (1 + steps * lr_decay), beta**delay
        root_scale = number((1 - bias ** (steps + 1)) ** -0.5)
        (kappa, floor), cut = limits(beta, delay), guard if beta else 1.0
        decay, kept, added, eps = number(decay), number(kept), number(added), number(eps)
        for row in range(first_row, end_row):
            start, end = np.uint64(edges[row]), np.uint64(edges[row + 1])  # unsigned, so that the loops vectorise
            overlap = own = number(0)  # g · (x − x_read), and g · w / lr
            if added:
                for j in range(start, end):
                    g = gradient[j] + decay * x[j]
                    scratch[j - start] = g / (np.sqrt(kept * squares[j] + added * g * g) * root_scale + eps)
                    overlap += g * (x[j] - read[j])
                    own += g * scratch[j - start]
            else:
                for j in range(start, end):
                    g = gradient[j] + decay * x[j]
                    overlap += g * (x[j] - read[j])
                    own += g * g
            share = cut * (max(floor, min(1.0, 1 + overlap / (kappa * lr * own))) if lr * own > 0 else 1.0)
            made, promised = made + share * lr * own, promised + lr * own
            at_once, joining, regrown = (
                number(share * (1 - late) * lr),
                number(share * late),
                number((1 - share) * shrink),
            )
            if not takes_step:
                for j in range(start, end):
                    x[j] -= at_once * gradient[j]
            elif not added:
                for j in range(start, end):
                    g = gradient[j] + decay * x[j]
                    x[j] -= at_once * g
                    gradient[j] = joining * g - decay * x[j]
            else:  # the second moment must see g whole, so what the step would add too much is taken off beforehand
                if beta:
                    excess = number((1 - joining) * weight / beta)
                    for j in range(start, end):
                        momentum[j] -= excess * (scratch[j - start] if sums_scaled else gradient[j] + decay * x[j])
                else:
                    at_once -= number(lr)
                for j in range(start, end):
                    x[j] += regrown * x[j] - at_once * scratch[j - start]
    return made, promised
