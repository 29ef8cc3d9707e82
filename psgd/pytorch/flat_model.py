"""Where a model's tensors lie in the flat vector.

Each trainable parameter has one slot, however many modules share it. Frozen parameters and buffers that
are not persistent stay out, and never travel. Tables stay out too, and travel by the row.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from psgd.core.layout import Layout, Segment
from psgd.core.objective import plain_name
from psgd.errors import InputError
from psgd.pytorch.buffers import buffers_of, segments_of
from psgd.pytorch.tensors import numpy_dtype

# A result has one mark for each parameter, and then one for each row of a sparse embedding that is no table.
# The marks of an update's results are combined by bitwise or.
DENSE, SPARSE = 1, 2


class Slot(NamedTuple):
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    elements: slice
    row_marks: slice | None = None

    def view(self, flat: torch.Tensor) -> torch.Tensor:
        return flat[self.elements].as_strided(self.shape, self.strides)


def vector_dtype(model: nn.Module) -> torch.dtype:
    is_wide = any(parameter.dtype == torch.float64 for parameter in model.parameters() if parameter.requires_grad)
    return torch.float64 if is_wide else torch.float32


def convolution_weights(model: nn.Module) -> set[int]:
    convolutions = (module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d))
    return {id(weight) for module in convolutions for weight in module.parameters() if weight.ndim == 4}


class FlatModel:
    def __init__(
        self,
        model: nn.Module,
        channels_last: bool,
        merges: Mapping[str, Any],
        format_version: int,
        tables: Collection[str],
    ) -> None:
        named = [(plain_name(name), p) for name, p in model.named_parameters() if p.requires_grad]
        if not named:
            raise InputError("the model has no parameter that requires a gradient")
        self.model = model
        if unfit := [name for name, parameter in named if not parameter.is_floating_point() or parameter.is_meta]:
            raise InputError(f"parameter {unfit[0]} must hold real numbers; it is complex, or on the meta device")
        self.dtype = vector_dtype(model)
        self.tables = {name: parameter for name, parameter in named if name in tables}
        named = [(name, parameter) for name, parameter in named if name not in tables]
        self.parameters = [parameter for _, parameter in named]
        self.channels_last = convolution_weights(model) if channels_last else set()
        sparse = set(map(id, sparse_weights(model).values()))
        self.slots: list[Slot] = []
        elements, marks = 0, len(named)
        for name, parameter in named:
            rows = slice(marks, marks := marks + len(parameter)) if id(parameter) in sparse else None
            span = slice(elements, elements := elements + parameter.numel())
            strides = strides_of(tuple(parameter.shape), id(parameter) in self.channels_last)
            self.slots.append(Slot(name, tuple(parameter.shape), strides, span, rows))
        self.buffers = buffers_of(model, merges, format_version)
        self.layout = Layout(
            [Segment(slot.name, slot.shape, numpy_dtype(self.dtype)) for slot in self.slots],
            **segments_of(self.buffers),  # type: ignore[arg-type]
            marks=marks or 1,  # a result without marks has no count
            tables=[Segment(name, tuple(p.shape), numpy_dtype(self.dtype)) for name, p in self.tables.items()],
            overwrites_unchanged=format_version == 1,
        )

    def parameter_views(self, cut: Callable[[slice], torch.Tensor]) -> list[torch.Tensor]:
        """`cut` gives a span of a vector's bytes as a tensor."""
        flat = cut(self.layout.value_region).view(self.dtype)
        return [slot.view(flat) for slot in self.slots]

    def buffer_views(self, cut: Callable[[slice], torch.Tensor], layout: Layout) -> list[torch.Tensor]:
        return [cut(layout.spans[b.name]).view(b.tensor.dtype).view(b.tensor.shape) for b in self.buffers]


def sparse_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Those of the embeddings with `sparse=True` that are trained, by name."""
    layers = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    weights = {id(parameter) for layer in layers if layer.sparse for parameter in layer.parameters(recurse=False)}
    return {plain_name(name): p for name, p in model.named_parameters() if id(p) in weights and p.requires_grad}


def strides_of(shape: tuple[int, ...], channels_last: bool = False) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for axis in (1, 3, 2, 0) if channels_last else reversed(range(len(shape))):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)
