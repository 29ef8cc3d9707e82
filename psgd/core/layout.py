"""The flat memory that weights and results live in.

    values   = parameters, then extras   one dtype; what rules and averaging work on
    settings                             reads only: the step sizes for a job of local steps
    buffers                              raw bytes; an applied job overwrites those that it changed
    averages                             running averages; an applied job continues them
    counters                             an applied job adds its increments
    marks                                results only: which parameters have a gradient
    count                                results only: how many terms the loss is a mean of

Tables are no part of it: a read can `fetch` their rows, and a result has the gradient's `rows` beside it.

Buffers, averages and counters together are the `state`. A job that takes k steps of a running average b
returns r = (b_new − K b_read) / G, and the server sets b ← K b + G r. For a moving average K = decay^k and G = 1.
For the plain mean of all n steps so far, G = k / n and K = 1 − G. That is the serial recurrence at any delay.
Overwriting b would slow it by a factor of the delay, and adding b_new − b_read would diverge.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from psgd.host.allocator import ALIGNMENT, allocate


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

    @property
    def width(self) -> int:
        return self.shape[1] if len(self.shape) > 1 else 1


class TableRows(NamedTuple):
    table: int  # its place in the layout
    ids: np.ndarray
    values: np.ndarray  # a row for each


Wanted = Sequence[tuple[int, np.ndarray]]  # tables, each with distinct ids
Fetch = Callable[[Wanted], list[np.ndarray]]


class Average(NamedTuple):
    segment: Segment
    decay: float | None  # None for the plain mean of all steps
    counter: str  # the int64 counter of its steps


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Layout:
    """Where each named segment lies. `spans` and the regions are slices of bytes."""

    def __init__(
        self,
        parameters: Sequence[Segment],
        buffers: Sequence[Segment] = (),
        counters: Sequence[Segment] = (),
        averages: Sequence[Average] = (),
        marks: int = 0,
        extras: int = 0,
        overwrites_unchanged: bool = False,
        settings: int = 0,
        tables: Sequence[Segment] = (),
    ) -> None:
        self.parameters, self.buffers, self.counters = tuple(parameters), tuple(buffers), tuple(counters)
        self.averages, self.overwrites_unchanged = tuple(averages), overwrites_unchanged
        self.tables, self.dtype = tuple(tables), (*parameters, *tables)[0].dtype
        self.dimension = sum(segment.size for segment in parameters)
        self.spans: dict[str, slice] = {}
        self.nbytes = 0
        self.value_region = self._place(parameters, spare=extras * self.dtype.itemsize)
        self.settings_region = self._place((), spare=8 * settings)
        # Widest first, so that every segment is aligned to its own items without padding.
        self.buffer_region = self._place(sorted(buffers, key=lambda segment: -segment.dtype.itemsize))
        self.counter_regions = self._place_by_dtype(counters)
        self.average_regions = self._place_by_dtype([average.segment for average in averages])
        self.mark_region = self._place((), spare=marks)
        self.count_region = self._place((), spare=8 if marks else 0)
        self.state_region = slice(self.buffer_region.start, self.mark_region.start)
        self.nbytes = self.nbytes or ALIGNMENT
        # What travels as it is, beside the values.
        self.rest_of_read = slice(self.settings_region.start, self.state_region.stop)
        self.rest_of_result = slice(self.state_region.start, self.nbytes)
        self._decays = [
            self._per_element(dtype, lambda average: math.nan if average.decay is None else average.decay)
            for dtype in self.average_regions
        ]
        self._has_plain_means = any(average.decay is None for average in averages)
        self._steps_at = [
            self._per_element(dtype, lambda average: self.spans[average.counter].start // 8)
            for dtype in self.average_regions
        ]

    def recurrences(self, result: np.ndarray, before: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
        """K and G for each region of averages, from two vectors' bytes: their counters are k and n − k."""
        for decays, places in zip(self._decays, self._steps_at, strict=True):
            steps = result.view(np.int64)[places]
            if self._has_plain_means:
                is_plain, share = np.isnan(decays), steps / np.maximum(before.view(np.int64)[places] + steps, 1)
                yield np.where(is_plain, 1 - share, decays**steps), np.where(is_plain, share, 1)
            else:
                yield decays**steps, 1.0

    def _per_element(self, dtype: np.dtype, figure: Callable[[Average], float]) -> np.ndarray:
        chosen = [average for average in self.averages if average.segment.dtype == dtype]
        return np.repeat(list(map(figure, chosen)), [average.segment.size for average in chosen])

    def _place_by_dtype(self, segments: Sequence[Segment]) -> dict[np.dtype, slice]:
        dtypes = dict.fromkeys(segment.dtype for segment in segments)
        return {dtype: self._place([segment for segment in segments if segment.dtype == dtype]) for dtype in dtypes}

    def _place(self, segments: Sequence[Segment], spare: int = 0) -> slice:
        start = end = self.nbytes
        for segment in segments:
            self.spans[segment.name] = slice(end, end + segment.nbytes)
            end += segment.nbytes
        self.nbytes = aligned(end + spare)
        return slice(start, end + spare)

    def for_local_steps(self, extras: int = 0, settings: int = 0) -> "Layout":
        """Such a job's result has no marks and no count."""
        segments = self.parameters, self.buffers, self.counters, self.averages
        return Layout(*segments, 0, extras, self.overwrites_unchanged, settings)

    def describe(self) -> dict[str, str]:
        """Each segment's dtype and shape by name, to tell one model from another."""
        averages = (average.segment for average in self.averages)
        segments = (*self.parameters, *self.tables, *self.buffers, *self.counters, *averages)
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
        self.settings = self.raw[layout.settings_region].view(np.float64)
        self.buffers = self.raw[layout.buffer_region]
        self.counters = [self.raw[region].view(dtype) for dtype, region in layout.counter_regions.items()]
        self.averages = [self.raw[region].view(dtype) for dtype, region in layout.average_regions.items()]
        self.marks = self.raw[layout.mark_region]
        self.count = self.raw[layout.count_region].view(np.float64)  # empty where the samples are the count
        self.state = self.raw[layout.state_region]
        self.has_state = self.state.size > 0
        self.rows: list[TableRows] = []
        self.fetch: Any = None  # a `Fetch`, while this is a job's read

    def absorb_state(self, result: "Vector") -> None:
        self.buffers[:] = result.buffers
        recurrences = result.layout.recurrences(result.raw, self.raw)
        for average, (kept, gain), news in zip(self.averages, recurrences, result.averages, strict=True):
            average[:] = kept * average + gain * news
        for counter, increment in zip(self.counters, result.counters, strict=True):
            counter += increment

    def state_since(self, read: "Vector") -> None:
        """Turn the state that a job left into what `absorb_state` takes."""
        for counter, start in zip(self.counters, read.counters, strict=True):
            counter -= start
        recurrences = self.layout.recurrences(self.raw, read.raw)
        for average, (kept, gain), start in zip(self.averages, recurrences, read.averages, strict=True):
            average[:] = (average - kept * start) / np.where(gain, gain, 1)

    def take_unchanged_buffers(self, read: "Vector", current: "Vector") -> list[str]:
        """A late job must not undo what others wrote meanwhile. Returns the buffers that it did change."""
        changed = []
        for segment in self.layout.buffers:
            span = self.layout.spans[segment.name]
            if not np.array_equal(self.raw[span], read.raw[span]):
                changed.append(segment.name)
            elif not self.layout.overwrites_unchanged:
                self.raw[span] = current.raw[span]
        return changed

    def loss_if_finite(self, loss: float, square: float | None = None) -> float:
        """NaN unless both the loss and this result are finite. The values' `square` is the cheapest test."""
        square = float(self.values.dot(self.values)) if square is None else square
        for _, _, values in self.rows:
            square += float(np.vdot(values, values))
        return loss if math.isfinite(loss + square) else math.nan
