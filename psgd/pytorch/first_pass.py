"""One forward pass before training, for models that set themselves up on their first batch."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import nn

from psgd.core.fingerprint import digest
from psgd.core.randomness import global_generators_kept, seed_global_generators
from psgd.pytorch.modes import for_training, in_modes
from psgd.pytorch.tensors import to_arrays


def first_pass(model: nn.Module, forward: Callable[[], object], seed: int) -> None:
    """Lazy layers learn their shapes here, and ActNorm its weights, which a worker's job could not keep.

    If no parameter changes, the buffers are put back, and the pass leaves no trace.
    """
    with global_generators_kept(), torch.random.fork_rng(devices=[]), torch.no_grad():
        seed_global_generators(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            with in_modes(model, [(model, False)]):
                forward()
        with for_training(model):
            before, buffers = _trainable(model), [(buffer, buffer.clone()) for buffer in model.buffers()]
            slots = [(module, dict(module._buffers)) for module in model.modules()]
            with suppress(Exception):  # a worker will meet it again and report it, unless only a GPU can run this
                forward()
            if _trainable(model) == before:
                for module, own in slots:
                    module._buffers.update(own)
                for buffer, saved in buffers:
                    buffer.data = saved


def _trainable(model: nn.Module) -> str:
    return digest(to_arrays([parameter for parameter in model.parameters() if parameter.requires_grad]))
