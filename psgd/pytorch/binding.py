"""Pointing a model at a read and a result, so that a job copies as little as it can."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from psgd.core.layout import Vector
from psgd.errors import InputError
from psgd.pytorch import private
from psgd.pytorch.flat_model import DENSE, SPARSE, FlatModel
from psgd.pytorch.staging import DeviceCopies
from psgd.pytorch.tensors import noted_buffers

CPU = torch.device("cpu")


def cutter(raw: np.ndarray) -> Callable[[slice], torch.Tensor]:
    # A storage for each span, since torch refuses to save one storage that is viewed as several types.
    return lambda span: torch.from_numpy(raw[span])


@contextmanager
def lent(model: nn.Module, strays: Iterable[torch.Tensor] = ()) -> Iterator[None]:
    """The model's own tensors and gradients are back afterwards, whatever was bound meanwhile."""
    tensors = [(tensor, tensor.data, tensor.grad) for tensor in (*model.parameters(), *model.buffers(), *strays)]
    restore_buffers = noted_buffers(model)
    try:
        for tensor, _, _ in tensors:
            tensor.grad = None
        yield
    finally:
        for tensor, data, grad in tensors:
            tensor.grad = None
            tensor.data, tensor.grad = data, grad
        restore_buffers()


class Binding:
    """Parameters become views of the read, and buffers views of the result.

    A parameter of another dtype than the vector's is cast before each job. A device other than the CPU
    works on its own `copies` of the two vectors.
    """

    def __init__(self, flat: FlatModel, read: Vector, result: Vector, device: torch.device) -> None:
        self._flat, self._read, self._result = flat, read, result
        self.hooks = ExitStack()  # to be closed with the binding
        self.copies: DeviceCopies | None = None
        self.square: float | None = None  # of the last gradient's norm, if a device has found it
        cut_read, cut_result = cutter(read.raw), cutter(result.raw)
        if device != CPU:
            self.copies = self.hooks.enter_context(closing(DeviceCopies(read, result, device)))
            cut_read, cut_result = self.copies.read.__getitem__, self.copies.result.__getitem__
        for tensor in (*flat.model.parameters(), *flat.model.buffers()):
            if not tensor.requires_grad:
                form = torch.channels_last if id(tensor) in flat.channels_last else torch.preserve_format
                tensor.data = tensor.data.to(device, memory_format=form)
        pairs = list(zip(flat.parameters, flat.parameter_views(cut_read), strict=True))
        for parameter, view in pairs:
            parameter.data = view if parameter.dtype == view.dtype else torch.empty_like(view, dtype=parameter.dtype)
        for layer in flat.model.modules():
            # cuDNN wants its weights in an order of its own, or repacks them each call.
            if isinstance(layer, nn.RNNBase):
                layer.flatten_parameters()
        self._uploads = [(p.data, view) for p, view in pairs if p.data_ptr() != view.data_ptr()]
        self._parameters = [(parameter, parameter.data, parameter.data_ptr()) for parameter in flat.parameters]
        self.gradients = flat.parameter_views(cut_result)
        self._buffers = [
            (b, b.tensor, view)
            for b, view in zip(flat.buffers, flat.buffer_views(cut_result, result.layout), strict=True)
        ]
        for _, tensor, view in self._buffers:
            tensor.data = view
        self._calls: Counter[nn.Module] = Counter()  # in this job, of the layers that count no steps themselves
        spans = result.layout.spans
        self._uncounted = [
            (b, result.raw[spans[b.name]], read.raw[spans[b.name]], result.raw[spans[b.steps]].view(np.int64))
            for b in flat.buffers
            if b.steps and b.has_own_counter
        ]
        for layer in {b.module for b, *_ in self._uncounted if isinstance(b.module, _NormBase)}:
            self.hooks.enter_context(layer.register_forward_hook(self._note_call))

    def before_job(self) -> None:
        if self.copies:
            self.copies.upload()
        for target, source in self._uploads:
            target.copy_(source)
        self._calls.clear()

    def undo_pass(self) -> None:
        """Forget a pass's gradients, and whatever it did to the buffers."""
        for parameter, data, _ in self._parameters:
            parameter.grad, parameter.data = None, data
        for buffer, tensor, view in self._buffers:
            buffer.module._buffers[buffer.attribute], tensor.data = tensor, view
        if self.copies:
            self.copies.wait()
        self._result.state[:] = self._read.state
        self.before_job()

    def after_job(self) -> None:
        """Move the gradients from the parameters into the result."""
        gradients = []
        plain = True
        for parameter, data, address in self._parameters:
            if parameter.data_ptr() != address:  # the forward pass assigned to its .data
                parameter.data = data
            gradient, parameter.grad = parameter.grad, None
            gradients.append(gradient)
            plain = plain and gradient is not None and not gradient.is_sparse
        if plain and gradients:
            private.copy_all(self.gradients, gradients)
            self._result.marks.fill(DENSE)
        else:
            self._store_uneven(gradients)
        self.finish()

    def marks_for(self, used: list[bool]) -> np.ndarray:
        """Of a result whose gradients are all dense."""
        marks = np.full_like(self._result.marks, DENSE * all(used))
        marks[: len(used)] = np.multiply(used, DENSE)
        return marks

    def finish(self) -> None:
        """Once the gradients are in the result: the buffers follow."""
        for buffer, tensor, view in self._buffers:
            if (assigned := buffer.module._buffers[buffer.attribute]) is not tensor:
                if assigned is None or assigned.shape != view.shape:
                    raise InputError(f"buffer {buffer.name} changed its shape; register it with persistent=False")
                view.copy_(assigned.detach())
                buffer.module._buffers[buffer.attribute] = tensor
            elif tensor.data_ptr() != view.data_ptr():  # the module assigned to its .data
                view.copy_(tensor)
                tensor.data = view
        if self.copies:
            self.square = self.copies.download()
        for buffer, written, read, steps in self._uncounted:
            if not np.array_equal(written, read):
                steps += max(1, self._calls[buffer.module])

    def clear_gradient(self) -> None:
        for gradient in self.gradients:
            gradient.zero_()
        if self.copies:
            self.square = self.copies.download()

    def _note_call(self, layer: nn.Module, *_: object) -> None:
        self._calls[layer] += layer.training

    def _store_uneven(self, gradients: list[torch.Tensor | None]) -> None:
        marks = self._result.marks
        marks.fill(0)
        for place, (slot, view, gradient) in enumerate(zip(self._flat.slots, self.gradients, gradients, strict=True)):
            if gradient is None:
                view.zero_()
            elif not gradient.is_sparse:
                view.copy_(gradient)
                marks[place] = DENSE
            else:
                gradient = gradient.coalesce()
                view.zero_().add_(gradient)
                marks[place] = SPARSE if slot.row_marks else DENSE
                if slot.row_marks:
                    marks[slot.row_marks][gradient.indices()[0].cpu().numpy()] = 1
