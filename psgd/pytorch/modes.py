"""Train and eval mode, and the passes that psgd makes in them before training.

Modes are set through `train()`, which a layer may override, as LoRA's do.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import torch
from torch import nn

from psgd.core.fingerprint import digest
from psgd.errors import InputError
from psgd.pytorch.flat_model import sparse_weights
from psgd.pytorch.seeding import seeded
from psgd.pytorch.tensors import noted_buffers, to_arrays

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


@contextmanager
def on_trial(model: nn.Module, seed: int, keep_buffers: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """For a seeded pass in training mode, which leaves no trace in the generators or the buffers."""
    with seeded(seed), _gpus_generators_kept(model), torch.no_grad(), for_training(model):
        buffers = [(buffer, buffer.data) for buffer in model.buffers()]
        restore_buffers = noted_buffers(model)
        for buffer, data in buffers:
            buffer.data = data.clone()
        try:
            yield
        finally:
            if not keep_buffers():
                restore_buffers()
                for buffer, data in buffers:
                    buffer.data = data


def first_pass(model: nn.Module, forward: Callable[[], object], seed: int) -> None:
    """Lazy layers learn their shapes here, and ActNorm its weights, which a worker's job could not keep.

    So do the observers of quantisation their sizes. If nothing of the kind changes, the pass leaves no trace.
    """
    if _lazy(model):
        with seeded(seed), torch.no_grad(), in_modes(model, [(model, False)]):
            forward()
    if unused := _lazy(model):
        raise InputError(f"{unused[0]} is lazy, and the first batch did not reach it; give the layer its sizes")
    before = _set_up_state(model)
    # A worker will meet an exception again and report it, unless only its GPU can run this.
    with suppress(Exception), on_trial(model, seed, keep_buffers=lambda: _set_up_state(model) != before):
        forward()


def _gpus_generators_kept(model: nn.Module) -> AbstractContextManager[None]:
    return torch.random.fork_rng(devices=list({p.device for p in model.parameters() if p.is_cuda}))


def _lazy(model: nn.Module) -> list[str]:
    return [name for name, t in (*model.named_parameters(), *model.named_buffers()) if nn.parameter.is_lazy(t)]


def _set_up_state(model: nn.Module) -> str:
    shapes = [tuple(tensor.shape) for tensor in model.state_dict().values() if isinstance(tensor, torch.Tensor)]
    tables = set(map(id, sparse_weights(model).values()))  # a worker must not page these in
    return digest([shapes, to_arrays([p for p in model.parameters() if p.requires_grad and id(p) not in tables])])
