"""Shuffling momentum gradient (Tran, Nguyen and Tran-Dinh, 2021), for one step of an epoch.

    x ← x − α (β v + (1 − β) g)        v is the last epoch's mean gradient, frozen during this one
    u ← u + share (g − u)              u is this epoch's mean so far, and the next epoch's v

`share` is the batch's part of the samples that the epoch has seen. This is not heavy-ball momentum.
"""

from typing import Any


def smg_step(x: Any, u: Any, v: Any, g: Any, lr: Any, beta: Any, share: Any) -> tuple[Any, Any]:
    """The next x and u. It is elementwise: torch calls it on tensors, and Numba on scalars."""
    return x - lr * (beta * v + (1 - beta) * g), u + share * (g - u)
