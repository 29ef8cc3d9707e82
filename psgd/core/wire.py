"""The narrow number format of `--wire bfloat16`.

Every worker rounds its read and its gradient, whatever its transport. So a job's result still does not
depend on who runs it, and the simulator and replay see what a cluster saw.
"""

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_AT_ONCE = 1 << 16


def round_to_wire(values: np.ndarray) -> None:
    for start in range(0, len(values), _AT_ONCE):
        part = values[start : start + _AT_ONCE]
        part[:] = part.astype(BFLOAT16)
