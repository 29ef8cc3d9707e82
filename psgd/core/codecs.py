"""How a vector's values travel, by `--wire`.

Every worker rounds its read and its result as the codec would, whatever its transport. So a job's result does not
depend on who runs it, and the simulator and replay see what a cluster saw.
"""

import numpy as np

_AT_ONCE = 1 << 16


def bfloat16() -> np.dtype:
    """NumPy knows the type from the first call on. The import takes longer than NumPy's own."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


class Codec:
    """The base class is exact, and sends the values from where they lie."""

    is_exact = True

    def room_for(self, values: np.ndarray) -> np.ndarray:
        """Bytes that are enough for any encoding of these values."""
        return values.view(np.uint8)

    def encode(self, values: np.ndarray, room: np.ndarray) -> int:
        """Returns how many of the room's bytes to send."""
        return len(room)

    def decode(self, received: np.ndarray, values: np.ndarray) -> None:
        pass

    def round(self, values: np.ndarray) -> None:
        """Change the values as their trip would."""


class Bfloat16(Codec):
    is_exact = False

    def __init__(self) -> None:
        self._dtype = bfloat16()

    def room_for(self, values: np.ndarray) -> np.ndarray:
        return np.empty(len(values), self._dtype).view(np.uint8)

    def encode(self, values: np.ndarray, room: np.ndarray) -> int:
        np.copyto(room.view(self._dtype), values, "unsafe")
        return len(room)

    def decode(self, received: np.ndarray, values: np.ndarray) -> None:
        np.copyto(values, received.view(self._dtype), "unsafe")

    def round(self, values: np.ndarray) -> None:
        for start in range(0, len(values), _AT_ONCE):
            part = values[start : start + _AT_ONCE]
            part[:] = part.astype(self._dtype)


EXACT = Codec()
CODECS: dict[str, type[Codec]] = {"exact": Codec, "bfloat16": Bfloat16}
