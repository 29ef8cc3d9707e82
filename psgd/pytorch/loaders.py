"""A DataLoader of a map-style Dataset, taken apart: which rows make each batch, and how they are loaded."""

import copy
import itertools
import multiprocessing
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from psgd.core.randomness import fresh_generator
from psgd.core.sampling import Feed
from psgd.errors import InputError
from psgd.pytorch.seeding import loading_seed, seeded

_DRAWN_AT_ONCE, _DRAWS_KEPT = 256, 16  # batches, and so many runs of them
_ENDLESS = 100  # batches for each row of the data set, from which a sampler without a length is taken to have no end


class Loader(NamedTuple):
    sampling: str | None  # psgd's own that does the same as `sampler`, if there is one
    sampler: Any
    batch_size: int | None  # None if the sampler yields whole batches
    drop_last: bool
    collate_fn: Callable[[Any], Any] | None
    is_batched: bool = True  # False if the Dataset's own items are batches
    processes: int = 0
    ahead: int = 0  # batches
    init: Callable[[int], None] | None = None

    @property
    def defaults(self) -> dict[str, Any]:
        options = {"sampling": self.sampling, "batch_size": self.batch_size, "drop_last": self.drop_last}
        return {name: value for name, value in options.items() if value}


@contextmanager
def forking() -> Iterator[None]:
    """Around a DataLoader's start. Python's default way would import the script again, and so train again."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(before, force=True)


def taken_apart(name: str, loader: DataLoader, is_for_all: bool = True) -> Loader:
    """One that `is_for_all` workers must yield all the data, and not one rank's share."""
    batching: Any = loader.batch_sampler
    is_stock = type(batching) is BatchSampler
    sampler = batching.sampler if is_stock else loader.sampler if batching is None else batching
    sampling = _sampling_like(sampler, loader.dataset, is_for_all) if is_stock else None
    for part in _with_inner(sampler) if is_for_all and not sampling else ():
        if isinstance(part, DistributedSampler) and part.num_replicas > 1:
            raise InputError(
                f"the sampler of {name} yields one of {part.num_replicas} parts of the data, and psgd deals out the "
                "batches itself; build it with num_replicas=1 and rank=0"
            )
    collate_fn = None if loader.collate_fn is default_collate else loader.collate_fn
    size, drop_last = (batching.batch_size, batching.drop_last) if is_stock else (None, False)
    ahead = loader.num_workers * (loader.prefetch_factor or 0)
    return Loader(
        sampling, None if sampling else sampler, size, drop_last, collate_fn, batching is not None,
        loader.num_workers, ahead, loader.worker_init_fn,
    )  # fmt: skip


def _sampling_like(sampler: Any, dataset: Any, is_for_all: bool) -> str | None:
    if type(sampler) is DistributedSampler and is_for_all:
        return "rr" if sampler.shuffle else "ig"
    if not (isinstance(dataset, Sized) and type(sampler) in (SequentialSampler, RandomSampler)):
        return None
    if not len(sampler) == len(sampler.data_source) == len(dataset):
        return None
    return "ig" if type(sampler) is SequentialSampler else "iid" if sampler.replacement else "rr"


def _with_inner(sampler: Any) -> list[Any]:
    """With the samplers that it wraps."""
    found = [sampler]
    for outer in found:
        parts = getattr(outer, "__dict__", {}).values()
        inner = (part for part in parts if hasattr(part, "__iter__") and not hasattr(part, "__getitem__"))
        found += [part for part in inner if all(part is not known for known in found)]
    return found


class Drawn(Feed):
    """The batches of the user's sampler, epoch after epoch. Each is an array of row numbers, or of other keys.

    Every process runs a seeded copy of the sampler from its start, so one that counts its own epochs works too.
    The first epoch sets the length of all.
    """

    def __init__(self, loader: Loader, dataset: Any, seed: int) -> None:
        self._loader, self._dataset, self._seed = loader, dataset, seed
        self._restart()
        rows = len(dataset) if isinstance(dataset, Sized) else 10**5
        self.first_epoch: list[np.ndarray] = []
        for turn in itertools.count():
            if self._at(turn)[0]:
                break
            self.first_epoch.append(self.rows(0, turn))
            if turn > _ENDLESS + rows and not isinstance(loader.sampler, Sized):
                del self.first_epoch[1 + np.cumsum(list(map(len, self.first_epoch))).searchsorted(rows) :]
                break
        self.sizes = self.lengths = [sum(map(self.size_of, self.first_epoch))]
        self.batches = [len(self.first_epoch)]

    def rows(self, shard: int, turn: int) -> np.ndarray:
        return self._at(turn)[1]

    def size_of(self, keys: np.ndarray) -> int:
        return len(keys[0] if not self._loader.is_batched and isinstance(keys[0], list) else keys)

    def short_batch(self) -> int:
        return self.lengths[0] % self._loader.batch_size if self._loader.batch_size else 0

    def _at(self, turn: int) -> tuple[int, np.ndarray]:
        run, place = divmod(turn, _DRAWN_AT_ONCE)
        if run < self._runs - len(self._kept):
            self._restart()
        while run >= self._runs:
            with seeded(loading_seed("draws", self._seed, self._runs)):
                self._kept.append(list(itertools.islice(self._draws, _DRAWN_AT_ONCE)))
            self._runs += 1
        return self._kept[run - self._runs][place]

    def _restart(self) -> None:
        self._draws, self._runs = self._epochs(), 0
        self._kept: deque[list[tuple[int, np.ndarray]]] = deque(maxlen=_DRAWS_KEPT)

    def _epochs(self) -> Iterator[tuple[int, np.ndarray]]:
        loader = self._loader
        try:
            sampler = copy.deepcopy(loader.sampler, {id(self._dataset): self._dataset})
        except TypeError as error:
            raise InputError(f"each worker needs a copy of the DataLoader's sampler, but {error}") from None
        parts = _with_inner(sampler)
        for place, part in enumerate(parts):
            for name, own in list(getattr(part, "__dict__", {}).items()):
                if fresh := fresh_generator(own, loading_seed("sampler", self._seed, place)):
                    setattr(part, name, fresh)
        batches = BatchSampler(sampler, loader.batch_size, loader.drop_last) if loader.batch_size else sampler
        for epoch in itertools.count():
            for part in parts:
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
            keys = None
            for keys in batches:
                yield epoch, _as_array(list(keys) if loader.is_batched else [keys], loader.is_batched)
            if keys is None:
                raise InputError(f"the DataLoader's sampler yields no batch in epoch {epoch}")


def _as_array(keys: list[Any], may_be_rows: bool) -> np.ndarray:
    are_rows = may_be_rows and all(isinstance(key, int | np.integer) and key >= 0 for key in keys)
    return np.fromiter(keys, np.int64 if are_rows else object, len(keys))
