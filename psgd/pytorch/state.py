"""A torch model's weights, between its own tensors, a run folder's names and the flat vector."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from psgd.core.fingerprint import digest
from psgd.core.layout import Vector
from psgd.core.objective import ModelState, Weights, attributes_kept, plain_name
from psgd.pytorch.binding import cutter
from psgd.pytorch.fixed_state import FixedState
from psgd.pytorch.flat_model import FlatModel
from psgd.pytorch.modes import in_modes
from psgd.pytorch.tensors import noted_buffers, to_array, to_arrays, to_tensor

# The seed of each model's last run, and a digest of the weights that it left.
_last_runs: weakref.WeakKeyDictionary[nn.Module, tuple[int, str]] = weakref.WeakKeyDictionary()


class TorchState(ModelState):
    def __init__(self, flat: FlatModel) -> None:
        self.flat, self.model, self.layout, self.fixed = flat, flat.model, flat.layout, FixedState(flat.model)

    def weights(self, tables: Sequence[np.ndarray] = ()) -> Weights:
        by_id = dict(zip(map(id, self.flat.tables.values()), tables, strict=False))
        named = self.model.named_parameters(remove_duplicate=False) if by_id else ()
        given, state = {name: by_id[id(p)] for name, p in named if id(p) in by_id}, self.model.state_dict().items()
        return {
            plain_name(name): given[name] if name in given else to_array(tensor)
            for name, tensor in state
            if isinstance(tensor, torch.Tensor)
        }

    def tables(self) -> list[np.ndarray]:
        return list(map(to_array, self.flat.tables.values()))

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        state = self.model.state_dict()
        for name, own in list(state.items()):
            if (array := weights.get(plain_name(name))) is not None:
                tensor = to_tensor(array)
                state[name] = tensor.to_sparse(layout=own.layout) if own.layout != tensor.layout else tensor
        self.model.load_state_dict(state)

    def unsaved(self) -> Weights:
        return {name: to_array(tensor) for name, tensor in self._unsaved_tensors().items()}

    def _unsaved_tensors(self) -> dict[str, torch.Tensor]:
        """Buffers that are not persistent, and tensors that are plain attributes, such as random features."""
        tensors = {}
        for prefix, module in self.model.named_modules():
            buffers = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
            for name, tensor in (vars(module) | buffers).items():
                if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.requires_grad:
                    tensors[f"{prefix}.{name}"] = tensor
        return tensors

    def load_unsaved(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, to_tensor(array).clone())

    def pack(self, x: Vector) -> None:
        for own, view in self._pairs(x):
            view.copy_(own)

    def unpack(self, x: Vector) -> None:
        for own, view in self._pairs(x):
            own.copy_(view)

    def structure(self) -> dict[str, str]:
        roles = {
            plain_name(name): "trained" if p.requires_grad else "frozen" for name, p in self.model.named_parameters()
        }
        return roles | {buffer.name: f"merged by {buffer.merge!r}" for buffer in self.flat.buffers}

    def attributes(self) -> dict[str, Any]:
        return {
            f"{plain_name(name)}.{attribute}": setting
            for name, module in self.model.named_modules()
            if type(module).__module__.startswith("torch.nn.modules.")
            for attribute, setting in vars(module).items()
            if attribute != "training" and isinstance(setting, int | float | str | None) and attribute[0] != "_"
        }

    def traceless(self) -> AbstractContextManager[None]:
        return attributes_kept(self.model.modules())

    @contextmanager
    def python_state_kept(self) -> Iterator[None]:
        """Whatever a pass assigns to a module's attributes or buffers does not last."""
        restore_buffers = noted_buffers(self.model)
        try:
            with attributes_kept(self.model.modules(), fresh_generators=False):
                yield
        finally:
            restore_buffers()

    @contextmanager
    def unsaved_state_kept(self) -> Iterator[None]:
        """As `traceless`, and it also undoes what a pass writes into a tensor that no read restores."""
        tensors = [(tensor, tensor.clone()) for tensor in self._unsaved_tensors().values()]
        try:
            with self.traceless(), self.python_state_kept():
                yield
        finally:
            for tensor, before in tensors:
                if not tensor.equal(before):
                    tensor.resize_as_(before).copy_(before)

    @contextmanager
    def showing(self) -> Iterator[None]:
        with in_modes(self.model, [(self.model, False)]):
            yield
        self.fixed.note()

    def _pairs(self, x: Vector) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        own = [tensor.detach() for tensor in (*self.flat.parameters, *(b.tensor for b in self.flat.buffers))]
        cut = cutter(x.raw)
        return zip(own, self.flat.parameter_views(cut) + self.flat.buffer_views(cut, x.layout), strict=True)


def remember(model: nn.Module, seed: int) -> None:
    _last_runs[model] = seed, digest(to_arrays(list(model.parameters())))


def next_seed(model: nn.Module) -> int | None:
    """Training a model on must not show it the same batches again. None unless it holds what psgd last gave it."""
    seed, weights = _last_runs.get(model, (0, None))
    return seed + 1 if weights and weights == digest(to_arrays(list(model.parameters()))) else None
