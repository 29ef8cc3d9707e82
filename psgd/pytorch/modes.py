"""Train and eval mode. They are set through `train()`, which a layer may override, as LoRA's do."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import nn

Modes = list[tuple[nn.Module, bool]]


def modes_of(model: nn.Module) -> Modes:
    return [(module, module.training) for module in model.modules()]


@contextmanager
def in_modes(model: nn.Module, modes: Modes) -> Iterator[None]:
    """Each module's own mode is back afterwards, whatever was set meanwhile."""
    before = modes_of(model)
    try:
        _set(modes)
        yield
    finally:
        _set(before)


def for_training(model: nn.Module) -> AbstractContextManager[None]:
    """A model in training mode may hold layers that its owner put in eval mode, such as frozen BatchNorm."""
    return in_modes(model, [] if model.training else [(model, True)])


def _set(modes: Modes) -> None:
    for module, training in modes:  # parents come first, and set their children too
        if module.training != training:
            module.train(training)
