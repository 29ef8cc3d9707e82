"""Cutting the rows into one shard for each worker."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from psgd.core.randomness import Purpose, Streams
from psgd.errors import InputError
from psgd.options.parsing import build_from_spec, positive


class _Rows(NamedTuple):
    samples: int
    workers: int
    labels: Callable[[], np.ndarray]
    rng: np.random.Generator


def _shared(rows: _Rows) -> list[np.ndarray]:
    return [np.arange(rows.samples)]


def _iid(rows: _Rows) -> list[np.ndarray]:
    return np.array_split(rows.rng.permutation(rows.samples), rows.workers)


def _label(rows: _Rows) -> list[np.ndarray]:
    """Equal shards of the rows sorted by label, so that each worker sees as few labels as possible."""
    return np.array_split(np.argsort(rows.labels(), kind="stable"), rows.workers)


def _dirichlet(rows: _Rows, alpha: float) -> list[np.ndarray]:
    """Each label is shared out in Dirichlet(alpha) proportions; a small alpha gives unlike shards."""
    labels, concentration = rows.labels(), np.full(rows.workers, positive(alpha))
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise InputError("--partition dirichlet needs class labels, and these are real numbers; try label")
    owners = np.empty(rows.samples, np.int64)
    for members in _group(np.unique(labels, return_inverse=True)[1]):
        owners[members] = rows.rng.choice(rows.workers, len(members), p=rows.rng.dirichlet(concentration))
    owners[rows.rng.choice(rows.samples, rows.workers, replace=False)] = range(rows.workers)  # none is empty
    return _group(owners)


def _group(keys: np.ndarray) -> list[np.ndarray]:
    return np.split(np.argsort(keys, kind="stable"), np.cumsum(np.bincount(keys))[:-1])


PARTITIONS: dict[str, Callable[..., list[np.ndarray]]] = {
    "shared": _shared,
    "iid": _iid,
    "label": _label,
    "dirichlet": _dirichlet,
}


def partition(spec: str, samples: int, workers: int, labels: Callable[[], np.ndarray], seed: int) -> list[np.ndarray]:
    """Each shard's rows, in file order."""
    if spec != "shared" and samples < workers:
        raise InputError(f"--partition {spec} needs a row for each of {workers} workers, and there are {samples}")
    rows = _Rows(samples, workers, labels, Streams(seed, Purpose.PARTITION).at())
    return [np.sort(shard) for shard in build_from_spec("--partition", spec, PARTITIONS, rows)]
