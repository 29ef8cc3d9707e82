"""The overlap rule's one pass over memory, which finishes each row while that is in the cache. This loads Numba."""

import numba
import numpy as np

from psgd.compiling import vectorised

_GREATEST_SHARE = 2.0  # as far above 1 as the floor can be below, so that noise averages out


@numba.njit(inline="always")
def share_of(overlap: float, promise: float, beta: float, delay: float) -> float:
    """From g · (x − x_read) and g · w."""
    kappa, floor = (1 - beta) ** 0.5, 1 / (delay + 1)
    if not beta:  # a step near the serial limit stays stable, and none goes further than it would from the read
        kappa, floor = 0.5 if overlap < 0 else 1.0, 1 / (2 * delay + 1)
    return max(floor, min(_GREATEST_SHARE, 1 + overlap / (kappa * promise))) if promise > 0 else 1.0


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
    """Move x, and prepare the gradient and the momentum, so that the optimizer's own step completes the rule's.

    `momentum` and `squares` are the optimizer's moments, and `edges` the rows'. Each of `tensors` is its first row, its
    end, its place in `methods`, its steps so far or -1 to leave it alone, and its longest stretch. Each of `methods`
    is an `overlap.Method`. Returns the fall in loss that the shares make, and that the whole steps promise.
    """
    number, made, promised = x.dtype.type, 0.0, 0.0
    for tensor in range(len(tensors)):
        first_row, end_row, place, steps, longest_stretch = tensors[tensor]
        if steps < 0:
            continue
        lr, beta, decay, shrink, takes_step, weight, lead, sums_scaled, kept, added, eps, is_debiased, lr_decay = (
            methods[place]
        )
        lr, stretch = lr / (1 + steps * lr_decay), min(delay + 1, longest_stretch)
        late, cut = beta ** (min(2 * delay / stretch, delay)), guard if beta else 1.0
        root_scale = number((1 - kept ** (steps + 1)) ** -0.5 if is_debiased else 1.0)
        # The optimizer will decay the momentum by β, so that is raised first, and x goes back by what this adds.
        raised = beta ** (1 / stretch - 1) if beta else 1.0
        surplus = 1 / (1 - beta ** (steps + 1)) - 1 if is_debiased else 0.0  # of Adam's first steps
        back = number(lr * beta * ((raised - 1) * lead / weight + surplus * raised) if beta else 0.0)
        decay, kept, added, eps, raising = number(decay), number(kept), number(added), number(eps), number(raised)
        for row in range(first_row, end_row):
            start, end = np.uint64(edges[row]), np.uint64(edges[row + 1])  # unsigned, so that the loops vectorise
            overlap = own = number(0)  # g · (x − x_read), and g · w / lr
            if added:
                for j in range(start, end):
                    g = gradient[j] + decay * x[j]
                    scratch[j - start] = number(1) / (np.sqrt(kept * squares[j] + added * g * g) * root_scale + eps)
                    overlap += g * (x[j] - read[j])
                    own += g * g * scratch[j - start]
            else:
                for j in range(start, end):
                    g = gradient[j] + decay * x[j]
                    overlap += g * (x[j] - read[j])
                    own += g * g
            share = cut * share_of(overlap, lr * own, beta, delay)
            made, promised = made + share * lr * own, promised + lr * own
            joining, regrown = number(share * late * raised), number((1 - share) * shrink)
            at_once = number(lr * (share - share * late * raised * (1 + surplus * weight)))
            if not takes_step:
                for j in range(start, end):
                    x[j] -= at_once * gradient[j]
            elif not added and not beta:
                for j in range(start, end):
                    g = gradient[j] + decay * x[j]
                    x[j] -= at_once * g
                    gradient[j] = -decay * x[j]
            elif not added:
                for j in range(start, end):
                    g = gradient[j] + decay * x[j]
                    x[j] += back * momentum[j] - at_once * g
                    momentum[j] *= raising
                    gradient[j] = joining * g - decay * x[j]
            # A second moment must see g whole, so what the step would add too much is taken off beforehand.
            elif not beta:
                at_once -= number(lr)
                for j in range(start, end):
                    x[j] += regrown * x[j] - at_once * (gradient[j] + decay * x[j]) * scratch[j - start]
            else:
                excess = number((1 - joining) * weight / beta)
                for j in range(start, end):
                    g, m, scale = gradient[j] + decay * x[j], momentum[j], scratch[j - start]
                    momentum[j] = raising * m - excess * (g * scale if sums_scaled else g)
                    x[j] += regrown * x[j] + back * (m if sums_scaled else m * scale) - at_once * g * scale
    return made, promised
