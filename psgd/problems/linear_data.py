"""The rows of a linear problem: read from files, or else generated."""

from collections.abc import Callable

import numpy as np

from psgd.config import flag_name
from psgd.errors import InputError
from psgd.problems.data.table import Table
from psgd.problems.data.tables import read_tables
from psgd.problems.linear_model import Rows
from psgd.problems.size_limit import check_fits_in_memory

_SAMPLES, _DIMENSION, _NOISE = 2000, 20, 0.1


def linear_rows(
    labelling: Callable[[Table, Table], np.ndarray],
    *,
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
