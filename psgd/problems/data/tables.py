"""Reading a training file and a test file, each in the format that its name says, with the same columns."""

from pathlib import Path

import numpy as np

from psgd.errors import InputError
from psgd.problems.data.csv_table import read_csv
from psgd.problems.data.files import format_suffix
from psgd.problems.data.libsvm import read_libsvm
from psgd.problems.data.npz import read_npz
from psgd.problems.data.table import Table

_CSV_SUFFIXES = (".csv", ".tsv")


def read_tables(
    data: str, test_data: str | None = None, target: str | None = None, header: str | None = None
) -> list[Table]:
    """The training table, then any test table. `target` and `header` are the options of those names."""
    paths = [Path(name) for name in (data, test_data) if name is not None]
    if (target or header) and not any(format_suffix(path) in _CSV_SUFFIXES for path in paths):
        raise InputError(f"--target and --header are for .csv and .tsv files, and {data} is neither")
    tables, columns = [], None
    for path in paths:
        if format_suffix(path) in _CSV_SUFFIXES:
            table, columns = read_csv(path, target, None if header is None else header == "yes", columns)
        else:
            table = read_npz(path) if format_suffix(path) == ".npz" else read_libsvm(path)
        tables.append(table)
    _line_up(tables)
    return tables


def _line_up(tables: list[Table]) -> None:
    """A sparse file leaves out its zeros, so only all files together show the first index and the width."""
    sparse = [table for table in tables if not isinstance(table.features, np.ndarray)]
    if sparse and sparse[0] is tables[0] and not tables[0].features.nnz:
        raise InputError(f"{tables[0].path} holds labels, but no INDEX:VALUE pairs")
    if all(table.features.indices.all() for table in sparse):
        for table in sparse:
            table.features = table.features[:, 1:]
    widest = max(tables, key=lambda table: table.features.shape[1])
    width = widest.features.shape[1]
    for table in sparse:
        table.features.resize(table.features.shape[0], width)
    for table in tables:
        if table.features.shape[1] != width:
            raise InputError(f"{table.path} has {table.features.shape[1]:,} features, but {widest.path} has {width:,}")
