"""Which rows a job uses. That depends on the seed, its shard and its turn, and never on who runs it."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from psgd.core.randomness import Purpose, Streams
from psgd.errors import InputError

_IID_BATCHES_AT_ONCE = 64
_CACHED_ROWS = 1 << 20


class Sampler:
    """Batches from each shard. Without a partition there is one shard, which all workers draw from."""

    def __init__(
        self, shards: Sequence[np.ndarray], batch_size: int, sampling: str, seed: int, drop_last: bool = False
    ) -> None:
        self.shards, self.batch_size, self.sampling = shards, batch_size, sampling
        # The rows, and the batches, in an epoch of each shard.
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
