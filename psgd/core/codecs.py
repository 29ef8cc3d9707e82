"""The narrow number format of `--wire bfloat16`.

Every worker rounds its read and its gradient, whatever its transport. So a job's result still does not
depend on who runs it, and the simulator and replay see what a cluster saw.
"""

import numpy as np

_AT_ONCE = 1 << 16


def bfloat16() -> np.dtype:
    """NumPy knows the type from the first call on. The import takes longer than NumPy's own."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def round_to_wire(values: np.ndarray) -> None:
    narrow = bfloat16()
    for start in range(0, len(values), _AT_ONCE):
        part = values[start : start + _AT_ONCE]
        part[:] = part.astype(narrow)
