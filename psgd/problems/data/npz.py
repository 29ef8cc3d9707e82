"""NumPy's .npz archives, with one array of features and one of labels. Nothing is unpickled."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from psgd.errors import InputError
from psgd.problems.data.files import opened
from psgd.problems.data.table import Label, Table, to_label

_FEATURE_NAMES = ("X", "features", "data", "A", "arr_0")
_LABEL_NAMES = ("y", "label", "labels", "target", "b", "arr_1")


def read_npz(path: Path) -> Table:
    features, labels = _load(path)
    if features.dtype.kind not in "fiub" or features.ndim not in (1, 2) or not features.size:
        raise InputError(
            f"{path}: the features must be a matrix of real numbers, not {features.dtype}{list(features.shape)}"
        )
    count = len(features)
    if labels.dtype.kind not in "fiubSU" or labels.shape not in ((count,), (count, 1)):
        raise InputError(f"{path}: {count:,} rows need as many labels, not {labels.dtype}{list(labels.shape)}")
    table = Table(path, np.ascontiguousarray(features.reshape(count, -1), np.float64), _listed(labels.ravel()))
    finite = np.isfinite(table.features).all(1)
    if not finite.all():
        raise table.error(int(finite.argmin()), "a value is not finite")
    return table


def _load(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with opened(path) as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                names = [_find(path, archive.files, wanted) for wanted in (_FEATURE_NAMES, _LABEL_NAMES)]
                return np.asarray(archive[names[0]]), np.asarray(archive[names[1]])
        except InputError:
            raise
        except (ValueError, zipfile.BadZipFile, RuntimeError) as error:  # the last for a password or a method
            raise InputError(f"{path} is not an .npz archive of plain arrays: {error}") from None


def _find(path: Path, names: Sequence[str], wanted: Sequence[str]) -> str:
    found = [name for name in names if name.lower() in map(str.lower, wanted)]
    if len(found) != 1:
        raise InputError(
            f"{path} must hold exactly one array of the names {', '.join(wanted)}; "
            f"it holds {', '.join(names) or 'none'}"
        )
    return found[0]


def _listed(labels: np.ndarray) -> list[Label]:
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, errors="backslashreplace")
    return list(map(to_label, labels.tolist())) if labels.dtype.kind == "U" else labels.astype(float).tolist()
