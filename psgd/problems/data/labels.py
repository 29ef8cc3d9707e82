"""From a file's labels to the numbers that a problem fits."""

import functools
from collections import Counter

import numpy as np

from psgd.errors import InputError
from psgd.problems.data.table import Table, is_missing, shown


def real_labels(table: Table) -> np.ndarray:
    _refuse_missing(table)
    for row, label in enumerate(table.labels):
        if isinstance(label, str):
            raise table.error(row, f"the label {shown(label)} is not a number{table.advice}")
    return np.array(table.labels, np.float64)


def signed_labels(table: Table, training: Table) -> np.ndarray:
    """+1 for the training file's larger label, or the one later in the alphabet, and −1 for its other."""
    _refuse_missing(table)
    # The two commonest, so that a stray label is the one to be blamed even if it comes first.
    pair = [label for label, _ in Counter(training.labels).most_common(2)]
    if len(pair) < 2:
        raise InputError(f"{training.path} has the one label {shown(pair[0])}, not two{training.advice}")
    low, high = sorted(pair, key=lambda label: (isinstance(label, str), label))
    signs = {low: -1.0, high: 1.0}
    labels = np.array([signs.get(label, 0.0) for label in table.labels])
    if not labels.all():
        row = int(np.argmin(labels != 0))
        raise table.error(
            row,
            f"{shown(table.labels[row])} is a third label, beside {shown(low)} and {shown(high)} "
            f"in the training rows; there must be two{table.advice}",
        )
    return labels


def _refuse_missing(table: Table) -> None:
    missing = functools.lru_cache(64)(is_missing)
    for row, label in enumerate(table.labels):
        if missing(label):
            raise table.error(row, f"the label is missing or not finite: {shown(label)}")
