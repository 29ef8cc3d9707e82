"""Reading a stream, which can only go forward, as batches that have turns."""

import copy
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from psgd.core.job import MOST_JOBS
from psgd.core.plain_state import can_hold
from psgd.core.sampling import Batch
from psgd.core.streams import Bookmark
from psgd.errors import InputError
from psgd.options.declared import Options
from psgd.pytorch.loaders import forking
from psgd.pytorch.seeding import loading_seed, seeded
from psgd.pytorch.tensors import map_leaves, to_arrays, to_tensor

_BOOKMARK_EVERY = 16  # batches; a resume reads up to so many again
_ARRAYS = (torch.Tensor, np.ndarray)


def is_stream(data: Any) -> bool:
    """A DataLoader with a loop of its own may do anything to its batches, so it can only be run."""
    if isinstance(data, DataLoader):
        return type(data).__iter__ is not DataLoader.__iter__ or isinstance(data.dataset, IterableDataset)
    has_rows = isinstance(data, Sized) and hasattr(data, "__getitem__")
    return isinstance(data, IterableDataset) or (isinstance(data, Iterable) and not has_rows)


def batches_of_stream(
    stream: Any, size: int, collate_fn: Callable[[Any], Any] | None, drop_last: bool = False
) -> Iterator[Batch]:
    """A DataLoader yields batches, and any other stream samples."""
    with closing(_batches(stream, size, collate_fn, drop_last)) as batches:
        while True:
            with forking():  # a loop of the user's may start a DataLoader at any batch
                batch = next(batches, None)
            if batch is None:
                return
            yield batch


def _batches(stream: Any, size: int, collate_fn: Callable[[Any], Any] | None, drop_last: bool) -> Generator[Batch]:
    if type(stream) is DataLoader and stream.batch_size:
        counting = copy.copy(stream)
        # Processes that the original has kept would collate without counting.
        vars(counting).update(collate_fn=functools.partial(_with_count, stream.collate_fn), persistent_workers=False)
        yield from itertools.starmap(held, counting)
        return
    items = iter(stream)
    if isinstance(stream, DataLoader):
        yield from (held(batch, _rows_of(batch, stream.batch_size)) for batch in items)
        return
    while len(samples := list(itertools.islice(items, size))) >= (size if drop_last else 1):
        yield held((collate_fn or default_collate)(samples), len(samples))


def _with_count(collate_fn: Callable[[Any], Any], samples: list[Any]) -> tuple[Any, int]:
    return collate_fn(samples), len(samples)


def held(batch: Any, size: int) -> Batch:
    """Each use gets a copy, since a loss may change its batch."""
    return Batch(size, functools.partial(copy.deepcopy, batch))


def _rows_of(batch: Any, most: int | None) -> int:
    """Where nothing counts its samples, the length of its first tensor stands in. Only its weight depends on that."""
    lengths: list[int] = []
    map_leaves(batch, _ARRAYS, lambda array: lengths.extend(array.shape[:1]))
    return max(1, min(filter(None, [*lengths[:1], most]), default=1))


class Stream:
    """One shard's batches, pass after pass. `open_pass` makes the stream anew for an epoch."""

    def __init__(
        self, open_pass: Callable[[int], Any], shard: int, options: Options, collate_fn: Callable[[Any], Any] | None
    ) -> None:
        self._open_pass, self._shard, self._options, self._collate_fn = open_pass, shard, options, collate_fn
        self.news: list[Bookmark] = []
        self.seek(Bookmark(0, 0))

    def seek(self, start: Bookmark) -> None:
        self._start, (self._turn, self._epoch, self._state) = start, start
        self._batches: Iterator[Batch] | None = None
        self._recent: dict[int, tuple[Batch, int]] = {}  # with their epochs; a dropped job comes again

    def at(self, turn: int) -> tuple[Batch, int]:
        steps, epochs = self._options.local_steps, self._options.epochs
        if turn < self._turn and turn not in self._recent:
            self.seek(self._start)
        last = (turn // steps + MOST_JOBS) * steps
        while self._turn <= turn or (self._turn <= last and (epochs is None or self._epoch < epochs)):
            self._read()
            self._recent.pop(self._turn - (2 * MOST_JOBS + 2) * steps, None)
        return self._recent[turn]

    def first_pass(self) -> Iterator[Batch]:
        with closing(self):  # its DataLoader's processes must not wait for the garbage collector
            self._read()
            while not self._epoch:
                yield self._recent.pop(self._turn - 1)[0]
                self._read()

    def is_over_at(self, turn: int) -> bool:
        """Just after the turn before it."""
        epochs = self._options.epochs
        return epochs is not None and self._recent.get(turn, (None, self._epoch))[1] >= epochs

    def close(self) -> None:
        self._stream = None
        self.seek(self._start)

    def _read(self) -> None:
        """The next batch, or the end of the pass."""
        is_fresh = self._batches is None
        if self._batches is None:
            self._stream = self._open_pass(self._epoch)
            self._batches = self._pass()
        # A stream may draw its order as it starts. It must draw the same one on every worker, and when it is resumed.
        use, place = ("pass", [self._epoch]) if is_fresh else ("batch", [self._shard, self._turn])
        with seeded(loading_seed(use, self._options.seed, *place)):
            batch = next(self._batches, None)
        if batch is not None:
            self._recent[self._turn] = batch, self._epoch
            self._turn += 1
            if self._turn % _BOOKMARK_EVERY == 0:
                self._make_bookmark()
        elif is_fresh and self._state is None:
            raise InputError(
                f"shard {self._shard} of train_data has no batch in epoch {self._epoch}; "
                "each call must return a stream that starts anew, and there must be data for every worker"
            )
        else:
            self._batches, self._state, self._epoch = None, None, self._epoch + 1
            self.news.append(Bookmark(self._turn, self._epoch))

    def _pass(self) -> Iterator[Batch]:
        if self._state is not None:
            state, were_tensors = self._state
            kinds = iter(were_tensors)
            self._keeper().load_state_dict(
                map_leaves(copy.deepcopy(state), np.ndarray, lambda array: to_tensor(array) if next(kinds) else array)
            )
        options = self._options
        yield from batches_of_stream(self._stream, options.batch_size, self._collate_fn, options.drop_last)

    def _keeper(self) -> Any:
        """What knows the stream's place. A DataLoader's processes have their own copies of its data set."""
        stream = self._stream
        parts = [stream, stream.dataset] if type(stream) is DataLoader and not stream.num_workers else [stream]
        return next((part for part in parts if hasattr(part, "state_dict") and hasattr(part, "load_state_dict")), None)

    def _make_bookmark(self) -> None:
        if (keeper := self._keeper()) is not None:
            state, were_tensors = keeper.state_dict(), list[bool]()
            map_leaves(state, _ARRAYS, lambda array: were_tensors.append(isinstance(array, torch.Tensor)))
            if can_hold(state := to_arrays(state)):
                self.news.append(Bookmark(self._turn, self._epoch, (copy.deepcopy(state), were_tensors)))
