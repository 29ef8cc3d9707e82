"""initial.safetensors. Once a run has ended, it leaves out large frozen weights, which model.safetensors has too."""

from collections.abc import Iterable, Mapping

import numpy as np

from psgd.runs import files
from psgd.runs.folder import RunFolder

_LEFT_OUT = "the rest is in"
_WORTH_LEAVING_OUT = 1 << 20  # bytes


def read_first_weights(folder: RunFolder) -> dict[str, np.ndarray]:
    is_partial = _LEFT_OUT in files.read_metadata(folder.initial)
    return (files.read_weights(folder.model) if is_partial else {}) | files.read_weights(folder.initial)


def leave_out(folder: RunFolder, frozen: Iterable[str], last: Mapping[str, np.ndarray]) -> None:
    """Once model.safetensors holds the `last` weights."""
    names = [name for name in frozen if name in last]
    if sum(last[name].nbytes for name in names) >= _WORTH_LEAVING_OUT:
        first = files.read_weights(folder.initial)
        same = {name for name in names if name in first and first[name].tobytes() == last[name].tobytes()}
        files.sync(folder.model)
        kept = {name: array for name, array in first.items() if name not in same}
        files.write_weights(folder.initial, kept, durable=True, metadata={_LEFT_OUT: folder.model.name})


def make_whole(folder: RunFolder) -> None:
    """Before a resume, which replaces model.safetensors."""
    if _LEFT_OUT in files.read_metadata(folder.initial):
        files.write_weights(folder.initial, read_first_weights(folder), durable=True)
