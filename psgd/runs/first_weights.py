"""initial.safetensors. Once a run has ended, it leaves out large frozen weights, which model.safetensors has too."""

from collections.abc import Iterable, Mapping

import numpy as np

from psgd.core.fingerprint import digest
from psgd.errors import InputError
from psgd.runs import files
from psgd.runs.folder import RunFolder

_LEFT_OUT = "digest with the frozen weights"
_WORTH_LEAVING_OUT = 1 << 20  # bytes


def read_first_weights(folder: RunFolder) -> dict[str, np.ndarray]:
    first, expected = files.read_weights(folder.initial), files.read_metadata(folder.initial).get(_LEFT_OUT)
    if expected is None:
        return first
    whole = (files.read_weights(folder.model) if folder.model.exists() else {}) | first
    if digest(whole) != expected:
        raise InputError(f"{folder.model} had the run's only copy of its frozen weights; put it back as it was")
    return whole


def leave_out(folder: RunFolder, frozen: Iterable[str], last: Mapping[str, np.ndarray]) -> None:
    """Once model.safetensors holds the `last` weights."""
    names = [name for name in frozen if name in last]
    if sum(last[name].nbytes for name in names) >= _WORTH_LEAVING_OUT:
        first = read_first_weights(folder)
        same = {name for name in names if name in first and first[name].tobytes() == last[name].tobytes()}
        files.sync(folder.model)
        kept = {name: array for name, array in first.items() if name not in same}
        files.write_weights(folder.initial, kept, durable=True, metadata={_LEFT_OUT: digest(first)})


def make_whole(folder: RunFolder) -> None:
    """Before a resume, which replaces model.safetensors."""
    if _LEFT_OUT in files.read_metadata(folder.initial):
        files.write_weights(folder.initial, read_first_weights(folder), durable=True)
