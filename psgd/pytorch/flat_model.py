"""Where a model's tensors lie in the flat vector.

Each trainable parameter has one slot, however many modules share it. Frozen parameters and buffers that
are not persistent stay out, and never travel.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from psgd.core.layout import Average, Layout, Segment
from psgd.errors import InputError
from psgd.pytorch.tensors import numpy_dtype

# A result has one mark for each parameter, and then one for each row of a sparse embedding.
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


class Buffer(NamedTuple):
    name: str
    module: nn.Module
    attribute: str

    @property
    def tensor(self) -> torch.Tensor:
        """Looked up each time, since some modules assign a new tensor in each forward pass."""
        return getattr(self.module, self.attribute)


def convolution_weights(model: nn.Module) -> set[int]:
    convolutions = (module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d))
    return {id(weight) for module in convolutions for weight in module.parameters() if weight.ndim == 4}


class FlatModel:
    def __init__(self, model: nn.Module, channels_last: bool) -> None:
        named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
        if not named:
            raise InputError("the model has no parameter that requires a gradient")
        self.model = model
        self.parameters = [parameter for _, parameter in named]
        if unfit := [name for name, parameter in named if not parameter.is_floating_point() or parameter.is_meta]:
            raise InputError(f"parameter {unfit[0]} must hold real numbers; it is complex, or on the meta device")
        self.dtype = torch.float64 if any(p.dtype == torch.float64 for p in self.parameters) else torch.float32
        self.channels_last = convolution_weights(model) if channels_last else set()
        sparse = {id(module.weight) for module in model.modules() if _is_sparse_embedding(module)}
        self.slots: list[Slot] = []
        elements, marks = 0, len(named)
        for name, parameter in named:
            rows = slice(marks, marks := marks + len(parameter)) if id(parameter) in sparse else None
            span = slice(elements, elements := elements + parameter.numel())
            strides = _strides(tuple(parameter.shape), id(parameter) in self.channels_last)
            self.slots.append(Slot(name, tuple(parameter.shape), strides, span, rows))
        self.buffers = _persistent_buffers(model)
        segments = [Segment(b.name, tuple(b.tensor.shape), numpy_dtype(b.tensor.dtype)) for b in self.buffers]
        averages = [average for pair in zip(self.buffers, segments, strict=True) if (average := _as_average(*pair))]
        segments = [segment for segment in segments if segment not in {average.segment for average in averages}]
        self.layout = Layout(
            [Segment(slot.name, slot.shape, numpy_dtype(self.dtype)) for slot in self.slots],
            buffers=[segment for segment in segments if not _is_counter(segment)],
            counters=[segment for segment in segments if _is_counter(segment)],
            averages=averages,
            marks=marks,
        )

    def parameter_views(self, cut: Callable[[slice], torch.Tensor]) -> list[torch.Tensor]:
        """`cut` gives a span of a vector's bytes as a tensor."""
        flat = cut(self.layout.value_region).view(self.dtype)
        return [slot.view(flat) for slot in self.slots]

    def buffer_views(self, cut: Callable[[slice], torch.Tensor], layout: Layout) -> list[torch.Tensor]:
        return [cut(layout.spans[b.name]).view(b.tensor.dtype).view(b.tensor.shape) for b in self.buffers]


def _is_counter(segment: Segment) -> bool:
    """A position that wraps around, such as MoCo's `queue_ptr`, would leave its range if increments were added."""
    is_position = re.search(r"ptr|pointer|idx|index|indices|cursor", segment.name.rpartition(".")[2])
    return segment.dtype in (np.int32, np.int64) and not is_position


def _as_average(buffer: Buffer, segment: Segment) -> Average | None:
    """BatchNorm's statistics, whose recurrence is known."""
    module = buffer.module
    if not isinstance(module, nn.modules.batchnorm._BatchNorm) or module.momentum is None:
        return None
    if buffer.attribute not in ("running_mean", "running_var") or module.num_batches_tracked is None:
        return None
    return Average(segment, 1.0 - module.momentum, buffer.name.removesuffix(buffer.attribute) + "num_batches_tracked")


def _is_sparse_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse


def _strides(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for axis in (1, 3, 2, 0) if channels_last else reversed(range(len(shape))):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def _persistent_buffers(model: nn.Module) -> list[Buffer]:
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    buffers = []
    for name, tensor in model.named_buffers():
        if id(tensor) in saved and tensor.layout == torch.strided and tensor.numel():
            owner, _, attribute = name.rpartition(".")
            buffers.append(Buffer(name, model.get_submodule(owner), attribute))
    return buffers
