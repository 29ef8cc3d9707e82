"""LIBSVM files: on each line a label, then INDEX:VALUE for each feature that is not 0."""

import functools
import io
import itertools
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from psgd.errors import InputError
from psgd.problems.data.files import line_error, opened_text
from psgd.problems.data.table import Label, Table, shown, to_label

MAX_INDEX = 2**26
_LINES_AT_ONCE = 2048
_OTHER_FORMATS = "a file is read as LIBSVM unless its name ends in .csv, .tsv or .npz"


class _Fault(Exception):
    """What is wrong with some lines, without saying which."""


def read_libsvm(path: Path) -> Table:
    """Column j holds index j as written, so a file that counts from 1 has an empty first column."""
    import scipy.sparse

    blocks, lines = [], array("q")
    labels: list[Label] = []
    label_of = functools.lru_cache(64)(to_label)
    with opened_text(path) as file:
        rows = _rows(path, file)
        while block := list(itertools.islice(rows, _LINES_AT_ONCE)):
            numbers, words, pairs = zip(*block, strict=True)
            blocks.append(_parse_block(path, numbers, pairs))
            lines.extend(numbers)
            labels.extend(map(label_of, words))
    if not blocks:
        raise InputError(f"{path} holds no rows")
    width = max(matrix.shape[1] for matrix in blocks)
    for matrix in blocks:
        matrix.resize(matrix.shape[0], width)
    return Table(path, scipy.sparse.csr_array(scipy.sparse.vstack(blocks, "csr")), labels, lines)


def _rows(path: Path, file: Iterable[str]) -> Iterator[tuple[int, str, str]]:
    """Each row's line, label and pairs. The label is split off because scikit-learn takes no text for one."""
    for number, line in enumerate(file, 1):
        if words := line.partition("#")[0].split(None, 1):
            label = words[0]
            if ":" in label or "," in label or ";" in label:
                raise line_error(path, number, f"{shown(label)} is not one label; {_OTHER_FORMATS}")
            yield number, label, words[1].rstrip() if len(words) > 1 else ""


def _parse_block(path: Path, numbers: tuple[int, ...], pairs: tuple[str, ...]) -> Any:
    try:
        return _parse(pairs)
    except _Fault as fault:
        if len(pairs) == 1:
            raise line_error(path, numbers[0], str(fault)) from None
    # scikit-learn names no line, so halve the block until the first bad one is alone.
    half = len(pairs) // 2
    _parse_block(path, numbers[:half], pairs[:half])
    return _parse_block(path, numbers[half:], pairs[half:])


def _parse(pairs: tuple[str, ...]) -> Any:
    from sklearn.datasets import load_svmlight_file

    too_large = _Fault(f"a feature index is past the limit of {MAX_INDEX:,}")
    text = "0 " + "\n0 ".join(pairs)
    try:
        matrix, _ = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)
    except OverflowError:
        raise too_large from None
    except ValueError as error:
        raise _Fault(f"expected INDEX:VALUE pairs with rising indices ({str(error)[:100]}); {_OTHER_FORMATS}") from None
    if matrix.shape[1] > MAX_INDEX + 1:
        raise too_large
    if not np.isfinite(matrix.data).all():
        raise _Fault("a value is not finite")
    return matrix
