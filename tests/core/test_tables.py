import random

import numpy as np
import pytest
import scipy.sparse

import psgd
from psgd.core.layout import TableRows
from psgd.core.tables import RowMethod, Tables
from psgd.problems.least_squares import LeastSquares
from psgd.problems.linear_model import Rows
from psgd.problems.logistic import Logistic, PlainLogistic
from tests.support import simulate


@pytest.mark.parametrize("seed", range(5))
def test_any_held_version_reads_exactly_and_what_else_is_held_changes_no_step(seed):
    rng, choices = np.random.default_rng(seed), random.Random(seed)
    first = rng.standard_normal((30, 3))
    tables, hoarder, versions = Tables([first.copy()]), Tables([first.copy()]), []
    tables.held["an evaluation"] = 0
    for version in range(600):
        versions.append(tables.arrays[0].copy())
        tables.held[choices.randrange(4)] = hoarder.held[version] = version
        ids = rng.choice(30, choices.randrange(8), replace=False)
        gradient, read = TableRows(0, ids, rng.standard_normal((len(ids), 3))), choices.choice([*tables.held.values()])
        for each in (tables, hoarder):
            each.step(gradient, RowMethod(0.1), version, read)
        for held in tables.held.values():
            assert np.array_equal(tables.as_of(held)[0], versions[held])
    assert np.array_equal(tables.arrays[0], hoarder.arrays[0])
    assert len(tables._tables[0].old) < len(hoarder._tables[0].old) / 4


def test_a_row_makes_its_share_by_the_overlap_rule_and_an_unchanged_one_its_whole_step():
    tables, ids = Tables([np.zeros((3, 1))]), np.arange(3)
    tables.held["job"] = 0
    tables.step(TableRows(0, ids[:2], np.array([[0.25], [5.0]])), RowMethod(1.0), 0, 0)
    tables.step(TableRows(0, ids, np.ones((3, 1))), RowMethod(1.0), 1, 0)
    assert tables.arrays[0][:, 0] == pytest.approx([-0.25 - (1 - 0.25 / 0.5), -5 - 1 / 3, -1])


def wide(kind):
    rng = np.random.default_rng(0)
    features = scipy.sparse.csr_array((rng.standard_normal(600), rng.integers(40, size=600) ** 3, range(0, 601, 3)))
    features.resize(200, 64_000)
    features.sum_duplicates()
    rows = Rows(features, np.sign(features @ rng.standard_normal(64_000)))
    return kind(rows, rows)


@pytest.mark.parametrize("kind", [LeastSquares, PlainLogistic])
def test_a_wide_linear_problem_is_a_table_and_ends_where_the_dense_run_does(kind):
    options = {"workers": 5, "aggregate": 2, "worker_time": "exponential:1", "updates": 30, "clip_grad_norm": 0.2}
    sparse, dense = simulate(wide(kind), **options), simulate(wide(kind), **options, tables="")
    assert sparse.config["options"]["tables"] == "x" and sparse.metrics.loss.iloc[-1] < 0.95 * sparse.metrics.loss[0]
    np.testing.assert_allclose(sparse.weights["x"], dense.weights["x"], atol=1e-12)
    np.testing.assert_allclose(sparse.metrics, dense.metrics)
    assert psgd.replay(sparse, wide(kind)).identical


def test_a_penalty_or_momentum_moves_every_coordinate_and_so_needs_the_whole_vector():
    assert not simulate(wide(Logistic), updates=1).config["options"]["tables"]
    assert not simulate(wide(LeastSquares), updates=1, momentum=0.9).config["options"]["tables"]


@pytest.mark.parametrize(
    ("named", "message"),
    [([1, 1], "each coordinate once"), ([64_000], "id 64000 .* table x"), ([0.5], "whole numbers")],
)
def test_bad_coordinates_are_named(named, message):
    (problem := wide(LeastSquares)).coordinates = lambda rows: named
    with pytest.raises(psgd.InputError, match=message):
        simulate(problem, updates=1)
