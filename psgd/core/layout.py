"""The flat memory that weights and results live in.

values   = parameters, then extras   one dtype; what rules and averaging work on
buffers                              raw bytes; an applied job overwrites them
counters                             integers; an applied job adds its increments
marks                                results only: which parameters have a gradient
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Vectorised kernels round differently at different alignments, which would break exact replay.
ALIGNMENT = 64


class Segment(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def allocate(nbytes: int) -> np.ndarray:
    """Zeroed bytes that start on an aligned address."""
    raw = np.zeros(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes]


class Layout:
    """Where each named segment lies. `spans` and the regions are slices of bytes."""

    def __init__(
        self,
        parameters: Sequence[Segment],
        buffers: Sequence[Segment] = (),
        counters: Sequence[Segment] = (),
        marks: int = 0,
        extras: int = 0,
    ) -> None:
        self.parameters, self.buffers, self.counters = tuple(parameters), tuple(buffers), tuple(counters)
        self.dtype = parameters[0].dtype
        self.dimension = sum(segment.size for segment in parameters)
        self.spans: dict[str, slice] = {}
        self.nbytes = 0
        self.value_region = self._place(parameters, spare=extras * self.dtype.itemsize)
        # Widest first, so that every segment is aligned to its own items without padding.
        self.buffer_region = self._place(sorted(buffers, key=lambda segment: -segment.dtype.itemsize))
        self.counter_regions = {
            dtype: self._place([segment for segment in counters if segment.dtype == dtype])
            for dtype in dict.fromkeys(segment.dtype for segment in counters)
        }
        self.mark_region = self._place((), spare=marks)

    def _place(self, segments: Sequence[Segment], spare: int = 0) -> slice:
        start = end = self.nbytes
        for segment in segments:
            self.spans[segment.name] = slice(end, end + segment.nbytes)
            end += segment.nbytes
        self.nbytes = aligned(end + spare)
        return slice(start, end + spare)

    def with_extras(self, extras: int) -> "Layout":
        return Layout(self.parameters, self.buffers, self.counters, extras=extras)

    def describe(self) -> dict[str, str]:
        """Each segment's dtype and shape by name, to tell one model from another."""
        segments = self.parameters + self.buffers + self.counters
        return {segment.name: f"{segment.dtype}{list(segment.shape)}" for segment in segments}

    def blocks(self, count: int) -> list[slice]:
        """The parameters cut into `count` near-equal slices, or into coordinates if those are fewer."""
        count = min(count, self.dimension)
        edges = [self.dimension * block // count for block in range(count + 1)]
        return [slice(start, end) for start, end in itertools.pairwise(edges)]


class Vector:
    """Typed views of one layout's worth of bytes, which may be shared memory."""

    def __init__(self, layout: Layout, raw: np.ndarray | None = None) -> None:
        self.layout = layout
        self.raw = allocate(layout.nbytes) if raw is None else raw
        self.values = self.raw[layout.value_region].view(layout.dtype)
        self.parameters = self.values[: layout.dimension]
        self.extras = self.values[layout.dimension :]
        self.buffers = self.raw[layout.buffer_region]
        self.counters = [self.raw[region].view(dtype) for dtype, region in layout.counter_regions.items()]
        self.marks = self.raw[layout.mark_region]
        self.state = self.raw[layout.buffer_region.start : layout.mark_region.start]
        self.has_state = self.state.size > 0

    def absorb_state(self, result: "Vector") -> None:
        """Take a result's buffers and counter increments.

        Adding the buffers' differences too would be a delayed recursion, which diverges at large delays.
        """
        self.buffers[:] = result.buffers
        for counter, increment in zip(self.counters, result.counters, strict=True):
            counter += increment

    def loss_if_finite(self, loss: float) -> float:
        """NaN unless both the loss and this result are finite. One dot product is the cheapest test."""
        return loss if math.isfinite(loss + float(self.values.dot(self.values))) else math.nan
