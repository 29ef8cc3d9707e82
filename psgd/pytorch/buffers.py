"""How the server merges each of a model's buffers.

A merge is "last", "sum", "mean" (of all steps so far), or the decay of a moving average. Only torch's own
normalisation layers have a known recurrence. Any other buffer is overwritten, unless the user says otherwise.
"""

import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from psgd.core.layout import Average, Segment
from psgd.core.objective import plain_name
from psgd.errors import InputError, unknown
from psgd.pytorch.tensors import numpy_dtype

_STATISTICS = ("running_mean", "running_var")


class Buffer(NamedTuple):
    name: str
    module: nn.Module
    attribute: str
    merge: str | float
    steps: str | None = None  # for an average, the counter of its steps

    @property
    def tensor(self) -> torch.Tensor:
        """Looked up each time, since some modules assign a new tensor in each forward pass."""
        return getattr(self.module, self.attribute)

    @property
    def has_own_counter(self) -> bool:
        """Whether psgd counts its steps, since its layer does not."""
        return self.steps == _own_counter(self.name)


def buffers_of(model: nn.Module, chosen: Mapping[str, Any], format_version: int) -> list[Buffer]:
    """Those that are saved with the model. The others stay on each worker."""
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    buffers = {}
    for path, tensor in model.named_buffers():
        if id(tensor) in saved and tensor.layout == torch.strided and tensor.numel():
            owner, _, attribute = path.rpartition(".")
            buffer = Buffer(plain_name(path), model.get_submodule(owner), attribute, "last")
            buffers[buffer.name] = _by_default(buffer) if format_version > 1 else _as_in_format_1(buffer)
    for name, merge in chosen.items():
        if plain_name(str(name)) not in buffers:
            raise unknown("persistent buffer in buffers=:", name, buffers or ["none"])
        buffers[plain_name(name)] = _as_chosen(buffers[plain_name(name)], merge)
    for buffer in buffers.values():
        if buffer.steps in buffers and buffers[buffer.steps].merge != "sum":
            raise InputError(f"buffers= must leave {buffer.steps} a sum, since it counts the steps of {buffer.name}")
    return list(buffers.values())


def segments_of(buffers: list[Buffer]) -> dict[str, list[Any]]:
    """The `Layout`'s arguments."""
    parts: dict[str, list[Any]] = {"buffers": [], "counters": [], "averages": []}
    for buffer in buffers:
        segment = Segment(buffer.name, tuple(buffer.tensor.shape), numpy_dtype(buffer.tensor.dtype))
        if buffer.steps is None:
            parts["counters" if buffer.merge == "sum" else "buffers"].append(segment)
            continue
        decay = None if isinstance(buffer.merge, str) else buffer.merge
        parts["averages"].append(Average(segment, decay, buffer.steps))
        if buffer.has_own_counter:
            parts["counters"].append(Segment(buffer.steps, (), np.dtype(np.int64)))
    return parts


def _own_counter(name: str) -> str:
    return f"steps of {name}"


def _by_default(buffer: Buffer) -> Buffer:
    layer = buffer.module
    if isinstance(layer, _BatchNorm) and layer.num_batches_tracked is not None:
        if buffer.attribute == "num_batches_tracked":
            return buffer._replace(merge="sum")
        if buffer.attribute in _STATISTICS:
            steps = buffer.name.removesuffix(buffer.attribute) + "num_batches_tracked"
            return buffer._replace(merge="mean" if layer.momentum is None else 1.0 - layer.momentum, steps=steps)
    elif isinstance(layer, _BatchNorm | _InstanceNorm) and buffer.attribute in _STATISTICS:
        return buffer._replace(merge=1.0 - (layer.momentum or 0.0), steps=_own_counter(buffer.name))
    return buffer


def _as_chosen(buffer: Buffer, merge: Any) -> Buffer:
    tensor = buffer.tensor
    if isinstance(merge, str) and (merge == "last" or (merge == "sum" and tensor.dtype != torch.bool)):
        return buffer._replace(merge=merge, steps=None)
    if isinstance(merge, numbers.Real) and 0 <= float(merge) < 1 and tensor.is_floating_point():
        return buffer._replace(merge=float(merge), steps=buffer.steps or _own_counter(buffer.name))
    raise InputError(
        f'buffers= gives {merge!r} for {buffer.name}, of {tensor.dtype}; choose "last", "sum" (not for booleans), '
        "or a moving average's decay from 0 to below 1 (for floating point)"
    )


def _as_in_format_1(buffer: Buffer) -> Buffer:
    """Such a run's checkpoint and ledger fit only the merges that it was made with."""
    if buffer.tensor.dtype in (torch.int32, torch.int64):
        is_position = re.search(r"ptr|pointer|idx|index|indices|cursor", buffer.attribute)
        return buffer if is_position else buffer._replace(merge="sum")
    known = _by_default(buffer)
    return buffer if known.merge == "mean" or known.has_own_counter else known
