"""Standing in for three of torch's functions while jobs run. Layers look them up at each call, so no model changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.jit._builtins import _register_builtin
from torch.nn import functional

from psgd.pytorch import fast_dropout, fast_linear

# A callback may script the model meanwhile, and TorchScript must then compile the stock functions.
_register_builtin(fast_linear.linear, "aten::linear")
_register_builtin(fast_dropout.attention, "aten::scaled_dot_product_attention")
vars(fast_dropout.dropout)["__prepare_scriptable__"] = lambda: vars(fast_dropout.dropout)["__wrapped__"]


@contextmanager
def faster_functions() -> Iterator[None]:
    """A function that the user has replaced stays theirs."""
    offers: list[Any] = [fast_dropout.dropout, fast_dropout.attention, *[fast_linear.linear] * fast_linear.pays_here()]
    taken = [offer for offer in offers if getattr(functional, offer.__name__) is offer.__wrapped__]
    for offer in taken:
        setattr(functional, offer.__name__, offer)
    try:
        yield
    finally:
        for offer in taken:
            setattr(functional, offer.__name__, offer.__wrapped__)
