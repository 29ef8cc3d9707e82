"""The gradient of a convolution that is max-pooled, from the windows' winners alone.

Only the largest value of a window has a grad. Torch spreads those over a tensor of zeros and convolves all of
it, which for windows of 2×2 is four times the arithmetic. With s the grad of filter f's winner at some place:

    weight_grad[f] += s × the input's patch at that place        input_grad's patch at that place += s × weight[f]

Channels-last, each row of a patch is contiguous, and is cut into pieces of one vector each. A row's last piece
overhangs it. In `weight_grad` that part is ignored, and in `weight` it holds zeros.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from psgd.compiling import compiled
from psgd.pytorch.graphs.pieces import LANES, PIECES, add_pieces

_at = np.uint64  # an unsigned index spares the check for a negative one

# The kernels take flat vectors of padded images and filters. `in_patch` and `in_filter` are the offsets of a
# patch's and a filter's pieces, and `corners` those of the patches within an image.


@compiled
def _by_weight(out: Any, in_filter: Any, images: Any, in_patch: Any, corners: Any, grad: Any, winners: Any) -> None:
    count, windows, filters = grad.shape
    starts, factors = np.empty(windows, np.int64), np.empty(windows, np.float32)
    for image in range(count):
        image_start = image * ((len(images) - LANES) // count)
        for f in range(filters):
            filter_start, found = f * len(in_filter) * LANES, 0
            for window in range(windows):
                starts[_at(found)] = image_start + corners[_at(winners[image, window, f])]
                factors[_at(found)] = grad[image, window, f]
                found += grad[image, window, f] != 0  # half are zero behind a ReLU, too many for a branch
            for piece in range(0, len(in_patch), PIECES):
                add_pieces(out, filter_start, in_filter, images, in_patch, piece, starts, factors, 0, found)


@compiled
def _by_input(out: Any, in_patch: Any, weight: Any, in_filter: Any, corners: Any, grad: Any, winners: Any) -> None:
    count, windows, filters = grad.shape
    starts, factors = np.empty(windows * filters, np.int64), np.empty(windows * filters, np.float32)
    begins, ends = np.empty_like(corners), np.empty_like(corners)
    for image in range(count):
        image_start = image * ((len(out) - LANES) // count)
        # A counting sort of the winners by their place.
        ends[:] = total = 0
        for place in winners[image].flat:
            ends[_at(place)] += 1
        for place in range(len(corners)):
            begins[place], ends[place], total = total, total, total + ends[place]
        for window in range(windows):
            for f in range(filters):
                end = ends[_at(winners[image, window, f])]
                starts[_at(end)], factors[_at(end)] = f * len(in_filter) * LANES, grad[image, window, f]
                ends[_at(winners[image, window, f])] += grad[image, window, f] != 0
        for piece in range(0, len(in_patch), PIECES):
            for place in range(len(corners)):
                patch_start, begin, end = image_start + corners[place], begins[place], ends[place]
                add_pieces(out, patch_start, in_patch, weight, in_filter, piece, starts, factors, begin, end)


def gradients(
    grad: Tensor, winners: Tensor, x: Tensor, weight: Tensor, stride: list[int], padding: list[int], of_input: bool
) -> tuple[Tensor, Tensor]:
    """Of the input, if that is wanted, and of the weight. `grad` is that of the pooled values."""
    return _convolution(x.shape, weight.shape, tuple(stride), tuple(padding))(grad, winners, x, weight, of_input)


@functools.cache
def _convolution(*geometry: Any) -> "_Convolution":
    return _Convolution(*geometry)


class _Convolution:
    def __init__(self, inputs: torch.Size, weight: torch.Size, stride: Sequence[int], padding: Sequence[int]) -> None:
        (count, channels, height, width), (filters, _, rows, columns) = inputs, weight
        outputs = [(inputs[2 + axis] + 2 * padding[axis] - weight[2 + axis]) // stride[axis] + 1 for axis in (0, 1)]
        line = (width + 2 * padding[1]) * channels
        image = (height + 2 * padding[0]) * line
        down, across = np.arange(outputs[0]) * stride[0] * line, np.arange(outputs[1]) * stride[1] * channels
        self._corners = np.add.outer(down, across).ravel()
        in_patch = np.add.outer(np.arange(rows) * line, np.arange(0, columns * channels, LANES))
        self._in_patch = np.pad(in_patch.ravel(), (0, -in_patch.size % PIECES))
        self._in_filter = np.arange(len(self._in_patch)) * LANES
        filter_size, filter_row = len(self._in_filter) * LANES, in_patch.shape[1] * LANES
        first_pixel = padding[0] * line + padding[1] * channels
        self._images = _Padded(count * image + LANES, inputs, (image, 1, line, channels), first_pixel)
        self._filters = _Padded(filters * filter_size, weight, (filter_size, 1, filter_row, channels), 0)

    def __call__(
        self, grad: Tensor, winners: Tensor, x: Tensor, weight: Tensor, of_input: bool
    ) -> tuple[Tensor, Tensor]:
        found = (
            self._corners,
            *(each.permute(0, 2, 3, 1).flatten(1, 2).contiguous().numpy() for each in (grad, winners)),
        )
        out, weight_grad = self._filters.zeros()
        _by_weight(out, self._in_filter, self._images.holding(x), self._in_patch, *found)
        input_grad = x.new_empty(0)
        if of_input:
            out, padded = self._images.zeros()
            _by_input(out, self._in_patch, self._filters.holding(weight), self._in_filter, *found)
            input_grad = torch.empty_like(x, memory_format=torch.channels_last).copy_(padded)
        return input_grad, torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight_grad)


class _Padded(NamedTuple):
    """Where a tensor lies in a flat vector that is zero elsewhere."""

    size: int
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def zeros(self) -> tuple[np.ndarray, Tensor]:
        flat = torch.zeros(self.size, dtype=torch.float32)
        return flat.numpy(), flat.as_strided(self.shape, self.strides, self.offset)

    def holding(self, tensor: Tensor) -> np.ndarray:
        flat, view = self.zeros()
        view.copy_(tensor)
        return flat
