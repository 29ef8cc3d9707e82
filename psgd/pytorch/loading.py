"""Loading a DataLoader's batches, early and in other processes if it has `num_workers`.

Each batch has a seed of its own, so it is the same whichever process loads it, and in a replay.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from psgd.core.sampling import Batch, Feed
from psgd.pytorch.batches import Batches, fetched
from psgd.pytorch.contents import Contents, copied_apart
from psgd.pytorch.loaders import Drawn, Loader, forking
from psgd.pytorch.problem import TorchProblem
from psgd.pytorch.seeding import loading_seed, seeded

Request = tuple[np.ndarray, int]  # a batch's keys, and its seed


class Source:
    """A map-style data set, and how its batches are made."""

    def __init__(self, dataset: Any, loader: Loader, problem: TorchProblem) -> None:
        self.dataset, self.loader, self._problem = dataset, loader, problem
        is_forked = loader.processes and not problem.before_job  # whose changes would not reach the processes
        # A file that a data set opens on first use must not be open yet when they start, or all share one position.
        self._here = dataset = copied_apart(dataset) if is_forked else dataset
        has_rows = loader.is_batched and isinstance(dataset, Sized)
        self.by_row = Batches(dataset, loader.collate_fn, problem.float_dtype) if has_rows else None
        self.is_plain = bool(self.by_row and self.by_row.is_plain)
        self.processes = loader.processes if is_forked and not self.is_plain else 0  # a gather is quicker than the trip
        self._owners = [owner for _, owner in Contents({"": dataset}).owners()]

    def for_a_process(self) -> "Source":
        """One that reads the data set itself."""
        return Source(self.dataset, self.loader._replace(processes=0), self._problem)

    def load(self, keys: np.ndarray, seed: int) -> Any:
        if self.is_plain and keys.dtype != object:
            return self._batch(keys)
        threads = torch.get_num_threads()
        try:
            if self.processes and threads > 1:  # as in those processes, since a sum's bits depend on it
                torch.set_num_threads(1)
            with seeded(seed, self._owners):
                return self._batch(keys)
        finally:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)

    def in_turn(self, parts: Sequence[np.ndarray], size_of: Callable[[np.ndarray], int] = len) -> Iterator[Batch]:
        """For an evaluation."""
        with closing(ReadAhead(self, lambda place: (parts[place], loading_seed("evaluation", place)))) as ahead:
            ahead.expect(range(len(parts) if len(parts) > 1 else 0))
            for place, keys in enumerate(parts):
                yield self.batch_of(keys, size_of(keys), functools.partial(ahead.take, place))

    def batch_of(self, keys: np.ndarray, size: int, make: Callable[[], Any]) -> Batch:
        return Batch(size, make, keys if self.loader.sampling else None)

    def _batch(self, keys: np.ndarray) -> Any:
        if self.by_row and keys.dtype != object:
            return self.by_row[keys]
        samples = fetched(self._here, keys.tolist()) if self.loader.is_batched else self._here[keys[0]]
        return (self.loader.collate_fn or default_collate)(samples)


class ReadAhead:
    """Numbered batches. Those that are expected load in a DataLoader's processes, and any other on the spot."""

    def __init__(self, source: Source, request: Callable[[int], Request]) -> None:
        self._source, self._request = source, request
        self._unsent: deque[int] = deque()
        self.expected: set[int] = set()
        self._loaded: Iterator[Any] | None = None

    def expect(self, numbers: Iterable[int]) -> None:
        new = [number for number in numbers if number not in self.expected] if self._source.processes else []
        self._unsent += new
        self.expected.update(new)

    def take(self, number: int) -> Any:
        """Any that were expected before this one are no longer wanted."""
        while number in self.expected:
            if self._loaded is None:
                self._loaded = self._start()
            try:
                found, batch = next(self._loaded)
            except BaseException:
                self.close()  # or a second try would wait for ever for the batch that failed
                raise
            self.expected.discard(found)
            if found == number:
                return batch
        return self._source.load(*self._request(number))

    def close(self) -> None:
        self._loaded = None  # which ends its processes
        self._unsent.clear()
        self.expected.clear()

    def _start(self) -> Iterator[Any]:
        loader, unsent, request = self._source.loader, self._unsent, self._request

        def requests() -> Iterator[Any]:
            """A DataLoader asks again only as it hands a batch over, so blanks keep its places open."""
            while True:
                yield (number := unsent.popleft(), *request(number)) if unsent else None

        processes: DataLoader = DataLoader(
            _Requested(self._source.for_a_process()), None, sampler=requests(), collate_fn=lambda batch: batch,  # type: ignore[arg-type]
            num_workers=loader.processes, prefetch_factor=loader.ahead // loader.processes, worker_init_fn=loader.init,
            generator=torch.Generator(),
        )  # fmt: skip
        with forking():
            return iter(processes)


class _Requested:
    """To a `worker_init_fn`, it looks like the user's data set."""

    def __init__(self, source: Source) -> None:
        self._psgd_source = source

    def __getitem__(self, request: tuple[int, np.ndarray, int] | None) -> tuple[int | None, Any]:
        return (request[0], self._psgd_source.load(*request[1:])) if request else (None, None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._psgd_source.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_psgd_source":
            super().__setattr__(name, value)
        else:
            setattr(self._psgd_source.dataset, name, value)


class LoadedFeed(Feed):
    """Loads the rows that `draws` names. If it `is_in_order`, each shard's turns come one after another."""

    def __init__(self, draws: Feed, source: Source, seed: int, is_in_order: bool) -> None:
        self._draws, self._source = draws, source
        self.sizes, self.lengths, self.batches = draws.sizes, draws.lengths, draws.batches
        self._depth = source.loader.ahead if source.processes else 0
        self._is_in_order, self.ahead = is_in_order, 0 if is_in_order else self._depth
        self._size_of = draws.size_of if isinstance(draws, Drawn) else len
        self._shard = 0  # a worker that loads early has only one

        def request(turn: int) -> Request:
            return self._keys(turn), loading_seed("batch", seed, self._shard, turn)

        self._reads = ReadAhead(source, request)

    def rows(self, shard: int, turn: int) -> Batch:
        self._shard = shard
        if self._is_in_order:
            self.expect(range(turn, turn + 1), range(turn + 1, turn + 1 + self._depth))
        keys = self._keys(turn)
        return self._source.batch_of(keys, self._size_of(keys), functools.partial(self._reads.take, turn))

    def expect(self, turns: range, coming: range) -> None:
        if not self.loads_early:
            return
        if not self._reads.expected:  # otherwise they are under way, or would have to wait behind the others
            self._reads.expect(turns)
        self._reads.expect(coming)

    def short_batch(self) -> int:
        return self._draws.short_batch()

    def close(self) -> None:
        self._reads.close()

    def _keys(self, turn: int) -> np.ndarray:
        return self._draws.rows(self._shard, turn)  # type: ignore[return-value]
