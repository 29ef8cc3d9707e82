"""Which rows a job uses. That depends on the seed, its shard and its turn, and never on who runs it."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from psgd.core.randomness import Purpose, Streams
from psgd.errors import InputError

_IID_BATCHES_AT_ONCE = 64
_CACHED_ROWS = 1 << 20


class Batch:
    """Stands for rows where the data makes its own batches, as a stream does. `make` may be called again."""

    def __init__(self, size: int, make: Callable[[], Any], rows: np.ndarray | None = None) -> None:
        self._size, self.make, self.rows = size, make, rows

    def __len__(self) -> int:
        return self._size


Rows = np.ndarray | Batch


def numbers_of(rows: Rows) -> np.ndarray | None:
    return rows.rows if isinstance(rows, Batch) else rows


class Feed:
    """Each shard's batches, by their turn. Without a partition there is one shard, which all workers draw from."""

    # For each shard: its rows, and the rows and the batches in an epoch of it.
    sizes: list[int]
    lengths: list[int]
    batches: list[int]
    loads_early = False  # for a runtime to set, if this process has one worker's jobs alone
    ahead = 0  # batches that a worker would load early, if it were told their turns

    def rows(self, shard: int, turn: int) -> Rows:
        raise NotImplementedError

    def epoch(self, shard: int, turn: int) -> int:
        """Just after `rows`."""
        return turn // self.batches[shard]

    def is_over_at(self, shard: int, turn: int) -> bool:
        """Just after the turn before it: whether the run's last epoch of a stream has ended."""
        return False

    def expect(self, turns: range, coming: range) -> None:
        """Under `ahead`: the turns of the job at hand, and those that have newly been promised to this worker."""

    def short_batch(self) -> int:
        """The rows of the smallest batch that ends an epoch, if that is known to be short."""
        return 0

    def close(self) -> None:
        """Let go of files and processes, until the next batch."""


class Sampler(Feed):
    def __init__(
        self, shards: Sequence[np.ndarray], batch_size: int, sampling: str, seed: int, drop_last: bool = False
    ) -> None:
        self.shards, self.batch_size, self.sampling = shards, batch_size, sampling
        self.sizes = list(map(len, shards))
        self.lengths = [len(shard) - drop_last * (len(shard) % batch_size) for shard in shards]
        if not all(self.lengths):
            raise InputError(f"--drop-last leaves no batch of {batch_size} in {min(map(len, shards))} rows")
        self.batches = [-(-length // batch_size) for length in self.lengths]
        self._rounds = [_IID_BATCHES_AT_ONCE] * len(shards) if sampling == "iid" else self.batches
        self._streams = Streams(seed, Purpose.ROWS)
        self._orders: OrderedDict[tuple[int, int], np.ndarray] = OrderedDict()
        # Jobs of neighbouring epochs overlap, so the last few orders are kept.
        longest = max(self._rounds) * batch_size if sampling == "iid" else max(map(len, shards))
        self._orders_kept = max(3 * len(shards), _CACHED_ROWS // max(longest, 256))

    def rows(self, shard: int, turn: int) -> np.ndarray:
        round_number, batch = divmod(turn, self._rounds[shard])
        order = self._orders.get((shard, round_number))
        if order is None:
            order = self._orders[shard, round_number] = self.order(shard, round_number)
            order.flags.writeable = False
            if len(self._orders) > self._orders_kept:
                self._orders.popitem(last=False)
        return order[batch * self.batch_size : (batch + 1) * self.batch_size]

    def short_batch(self) -> int:
        rests = [length % self.batch_size for length in self.lengths if self.sampling != "iid"]
        return min(filter(None, rests), default=0)

    def order(self, shard: int, round_number: int) -> np.ndarray:
        """The rows of one epoch, or under iid of a run of batches."""
        rows = self.shards[shard]
        if self.sampling == "ig":
            return rows[: self.lengths[shard]]
        rng = self._streams.at(0 if self.sampling == "so" else round_number, shard)
        if self.sampling == "iid":
            return rows[rng.integers(len(rows), size=_IID_BATCHES_AT_ONCE * self.batch_size)]
        return rng.permutation(rows)[: self.lengths[shard]]


def evaluation_rows(samples: int, wanted: int | str, seed: int) -> np.ndarray:
    """The fixed part of the training set that evaluations use."""
    if isinstance(wanted, str) or wanted >= samples:
        return np.arange(samples)
    return np.sort(Streams(seed, Purpose.EVALUATION).at().choice(samples, wanted, replace=False))
