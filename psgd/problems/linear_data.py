"""The rows of a linear problem: read from files, or else generated."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from psgd.errors import InputError
from psgd.options.declared import flag_name
from psgd.problems import check_fits_in_memory
from psgd.problems.data.csv_table import read_csv
from psgd.problems.data.files import format_suffix
from psgd.problems.data.libsvm import read_libsvm
from psgd.problems.data.npz import read_npz
from psgd.problems.data.table import Table
from psgd.problems.linear_model import Rows

_SAMPLES, _DIMENSION, _NOISE = 2000, 20, 0.1
_CSV_SUFFIXES = (".csv", ".tsv")


def linear_rows(
    labelling: Callable[[Table, Table], np.ndarray],
    data: str | None,
    test_data: str | None,
    target: str | None,
    header: str | None,
    samples: int | None,
    dimension: int | None,
    noise: float | None,
) -> list[Rows]:
    """The training rows, then any test rows. `labelling(table, training_table)` gives a file's labels."""
    if data is None:
        _refuse("needs --data", test_data=test_data, target=target, header=header)
        return [_generate(samples or _SAMPLES, dimension or _DIMENSION, _NOISE if noise is None else noise)]
    _refuse("is for generated rows; leave it out with --data", samples=samples, dimension=dimension, noise=noise)
    tables = read_tables(data, test_data, target, header)
    return [Rows(table.features, labelling(table, tables[0])) for table in tables]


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


def _generate(samples: int, dimension: int, noise: float) -> Rows:
    """Gaussian features, and a linear teacher's outputs plus Gaussian noise. They ignore the run's seed."""
    check_fits_in_memory(f"--samples {samples} with --dimension {dimension}", 8 * samples * (dimension + 1))
    rng = np.random.Generator(np.random.SFC64(2021))
    teacher = rng.standard_normal(dimension) / np.sqrt(dimension)
    features = rng.standard_normal((samples, dimension))
    # Not a matrix product, whose last bits depend on the processor and on the number of threads.
    clean = np.zeros(samples)
    for column, weight in zip(features.T, teacher, strict=True):
        clean += weight * column
    return Rows(features, clean + noise * rng.standard_normal(samples))


def _refuse(reason: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{flag_name(name)} {reason}")
