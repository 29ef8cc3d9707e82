"""How a vector's values travel, by `--wire`.

Where nothing travels, as in shared memory, the simulator and replay, values are rounded as their trip would round
them. So a job's result does not depend on who runs it.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from psgd.core.randomness import Purpose, Streams

_AT_ONCE = 1 << 16


def bfloat16() -> np.dtype:
    """NumPy knows the type from the first call on. The import takes longer than NumPy's own."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


class Codec:
    """The base class is exact, and sends the values from where they lie."""

    is_exact = True

    def nbytes(self, values: np.ndarray) -> int:
        return values.nbytes

    def room_for(self, values: np.ndarray) -> np.ndarray:
        """The bytes that these values are encoded into, and decoded from."""
        return values.view(np.uint8) if self.is_exact else np.empty(self.nbytes(values), np.uint8)

    def encode(self, values: np.ndarray, room: np.ndarray, job: int) -> None:
        pass

    def decode(self, room: np.ndarray, values: np.ndarray) -> None:
        pass

    def round(self, values: np.ndarray, job: int = 0) -> None:
        """Change the values as their trip would."""


class Bfloat16(Codec):
    is_exact = False

    def __init__(self) -> None:
        self._dtype = bfloat16()

    def nbytes(self, values: np.ndarray) -> int:
        return 2 * len(values)

    def encode(self, values: np.ndarray, room: np.ndarray, job: int) -> None:
        np.copyto(room.view(self._dtype), values, "unsafe")

    def decode(self, room: np.ndarray, values: np.ndarray) -> None:
        np.copyto(values, room.view(self._dtype), "unsafe")

    def round(self, values: np.ndarray, job: int = 0) -> None:
        for start in range(0, len(values), _AT_ONCE):
            part = values[start : start + _AT_ONCE]
            part[:] = part.astype(self._dtype)


class Integers(Codec):
    """A scale for each block, in the values' own type, and then a whole number of `bits` for each value.

    A result is rounded up or down at random, by the job's number, so that it is right on average. Weights would be
    spoilt by so few bits, so a read travels as its change instead: see `HeldCopies`.
    """

    is_exact = False

    def __init__(self, bits: int, seed: int) -> None:
        from psgd.core import codec_kernels  # it loads Numba

        self._kernels, self._seeds = codec_kernels, Streams(seed, Purpose.WIRE)
        self._block, self._width = codec_kernels.BLOCK, codec_kernels.BLOCK * bits // 8  # in values, and in bytes

    def nbytes(self, values: np.ndarray) -> int:
        return -(-len(values) // self._block) * (values.itemsize + self._width)

    def room_for(self, values: np.ndarray) -> np.ndarray:
        self.round(values[:0])  # the kernels are loaded now, before the clock starts
        return super().room_for(values)

    def encode(self, values: np.ndarray, room: np.ndarray, job: int) -> None:
        self._encode(values, values[:0], room, self._seeds.small_seed(job))

    def decode(self, room: np.ndarray, values: np.ndarray) -> None:
        self._kernels.decode(*self._parts(room, values), False, values)

    def round(self, values: np.ndarray, job: int = 0) -> None:
        self.encode(values, room := np.empty(self.nbytes(values), np.uint8), job)
        self.decode(room, values)

    def encode_change(self, values: np.ndarray, held: np.ndarray, room: np.ndarray) -> None:
        """To the nearest, since the next change makes good what this one misses."""
        self._encode(values, held, room, 0)

    def add_change(self, room: np.ndarray, held: np.ndarray) -> None:
        self._kernels.decode(*self._parts(room, held), True, held)

    def _encode(self, values: np.ndarray, held: np.ndarray, room: np.ndarray, seed: int) -> None:
        block = np.empty(self._block, values.dtype)
        self._kernels.encode(values, held, seed, block, block.view(f"u{block.itemsize}"), *self._parts(room, values))

    def _parts(self, room: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        edge = -(-len(values) // self._block) * values.itemsize
        return room[:edge].view(values.dtype), room[edge:].reshape(-1, self._width)


class InParts(Integers):
    """Each server's part has blocks of its own. This is for a process that stands for all of them."""

    def __init__(self, codec: Integers, spans: Sequence[slice]) -> None:
        self._codec, self._spans = codec, spans

    def nbytes(self, values: np.ndarray) -> int:
        return sum(self._codec.nbytes(values[span]) for span in self._spans)

    def encode(self, values: np.ndarray, room: np.ndarray, job: int) -> None:
        for span, own in self._rooms(values, room):
            self._codec.encode(values[span], own, job)

    def decode(self, room: np.ndarray, values: np.ndarray) -> None:
        for span, own in self._rooms(values, room):
            self._codec.decode(own, values[span])

    def encode_change(self, values: np.ndarray, held: np.ndarray, room: np.ndarray) -> None:
        for span, own in self._rooms(values, room):
            self._codec.encode_change(values[span], held[span], own)

    def add_change(self, room: np.ndarray, held: np.ndarray) -> None:
        for span, own in self._rooms(held, room):
            self._codec.add_change(own, held[span])

    def _rooms(self, values: np.ndarray, room: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        end = 0
        for span in self._spans:
            yield span, room[end : (end := end + self._codec.nbytes(values[span]))]


class HeldCopies:
    """The server's record of the weights that each worker holds, where reads travel as changes.

    All start as the iterate, when a run starts or resumes. A read moves its worker's copy by the coded difference
    from the iterate, so errors do not add up. A second read of one version moves nothing, which makes a copy depend
    on the ledger's read versions alone.
    """

    def __init__(self, codec: Integers, values: np.ndarray, version: int) -> None:
        self._codec, self._first = codec, (values.copy(), version)
        self._held: dict[int, tuple[np.ndarray, int]] = {}

    def read(self, worker: int, version: int, values: np.ndarray, room: np.ndarray) -> np.ndarray:
        """Turn that version's `values` into what the worker will see, and return the part of `room` to send."""
        held, held_version = self._held.get(worker) or (self._first[0].copy(), self._first[1])
        if version != held_version:
            self._codec.encode_change(values, held, room)
            self._codec.add_change(room, held)
        self._held[worker], values[:] = (held, version), held
        return room if version != held_version else room[:0]


EXACT = Codec()
# From the run's seed.
CODECS = {
    "exact": lambda seed: EXACT,
    "bfloat16": lambda seed: Bfloat16(),
    "int8": lambda seed: Integers(8, seed),
    "int4": lambda seed: Integers(4, seed),
}
