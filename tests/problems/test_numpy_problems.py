import collections
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

from psgd.errors import InputError
from psgd.options.resolution import resolve
from psgd.problems import BUILT_IN, least_squares, logistic
from psgd.problems.linear_model import Rows
from psgd.problems.loading import find, load_problem
from psgd.problems.quadratic import quadratic

KINDS = [logistic.Logistic, least_squares.LeastSquares]


def at(problem, x, rows=None):
    rows, gradient = np.arange(problem.samples) if rows is None else np.array(rows), np.full_like(x, np.nan)
    return problem.gradient(x, rows, np.random.default_rng(0), gradient), gradient


def random_rows(scale=1.0):
    """Half of the entries are 0, and so is all of row 3."""
    rng = np.random.default_rng(1)
    features = scale * rng.standard_normal((40, 6)) * (rng.random((40, 6)) < 0.5)
    features[3] = 0
    return Rows(features, np.where(features.sum(1) > 0, 1.0, -1.0))


def delayed_descent(problem, updates, batch_size):
    rng, gradient = np.random.default_rng(0), problem.initial(None)
    history = collections.deque([problem.initial(None)], maxlen=19)
    for rows in rng.integers(problem.samples, size=(updates, batch_size)):
        problem.gradient(history[0], rows, rng, gradient)
        history.append(history[-1] - problem.defaults["lr"] * gradient)
    return history[-1]


@pytest.mark.parametrize("problem", [*(kind(random_rows()) for kind in KINDS), quadratic(6, noise=0)])
def test_gradients_match_finite_differences(problem):
    x, rows = np.random.default_rng(2).standard_normal(6), [5, 3, 17, 5]
    changes = [at(problem, x + step, rows)[0] - at(problem, x - step, rows)[0] for step in 1e-6 * np.eye(6)]
    np.testing.assert_allclose(at(problem, x, rows)[1], np.array(changes) / 2e-6, atol=1e-8)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [[7], [3], [3, 39, 0, 3, 39], list(range(40)) * 20])
def test_sparse_rows_act_as_dense_ones(kind, rows):
    features, labels = random_rows()
    dense, sparse = kind(Rows(features, labels)), kind(Rows(scipy.sparse.csr_array(features), labels))
    x = np.linspace(-1, 2, 6)
    np.testing.assert_allclose(np.hstack(at(sparse, x, rows)), np.hstack(at(dense, x, rows)), atol=1e-13)
    assert sparse.defaults == dense.defaults


def test_losses_and_test_metrics_by_formula():
    rows, x = Rows(np.array([[1.0, 2.0], [0.0, 1.0]]), np.array([1.0, -1.0])), np.array([-1.0, 2.0])
    fit = (math.log1p(math.exp(-3)) + math.log1p(math.exp(2))) / 2
    assert at(logistic.Logistic(rows), x)[0] == pytest.approx(fit + 0.005 * (1 / 2 + 4 / 5))
    assert logistic.Logistic(rows, rows).evaluate(x) == pytest.approx({"test_loss": fit, "test_accuracy": 0.5})
    assert least_squares.LeastSquares(rows, rows).evaluate(x) == pytest.approx(
        {"test_loss": (4 + 9) / 4, "distance": 5}
    )
    assert least_squares.LeastSquares(rows).evaluate(x) == pytest.approx({"distance": 5})


@pytest.mark.parametrize("module", [logistic, least_squares])
def test_elementwise_functions_take_scalars_and_never_overflow(module):
    values = np.array([-1e4, -0.3, 0.0, 2.0, 1e4])
    with np.errstate(over="raise"):
        np.testing.assert_allclose(
            module.loss_gradient(values, -1.0), [module.loss_gradient(p, -1.0) for p in values.tolist()]
        )
        np.testing.assert_allclose(module.penalty_gradient(values), [*map(module.penalty_gradient, values.tolist())])


@pytest.mark.parametrize("name", ["logistic", "least-squares", "quadratic"])
def test_defaults_converge_at_a_delay_of_18(name):
    problem = load_problem(name, {})
    options = resolve({}, problem.defaults)
    x = delayed_descent(problem, 4000, options.batch_size)
    assert np.linalg.norm(at(problem, x)[1]) < 0.1 * np.linalg.norm(at(problem, problem.initial(None))[1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1.0, 1e6])
def test_the_default_step_suits_any_scale_even_one_row_at_a_time(kind, scale):
    problem = kind(random_rows(scale))
    assert at(problem, delayed_descent(problem, 1000, 1))[0] < 0.7 * at(problem, np.zeros(6))[0]


@pytest.mark.parametrize(("scale", "cause"), [(0.0, "nothing to fit"), (1e200, "rescale")])
def test_features_without_a_usable_scale_are_refused(scale, cause):
    with pytest.raises(InputError, match=cause):
        least_squares.LeastSquares(random_rows(scale))


def test_generated_rows_ignore_the_seed_and_obey_their_options():
    first, second = (
        load_problem("least-squares", {"samples": 50, "dimension": 3, "noise": 0, "seed": seed}) for seed in (0, 1)
    )
    assert first.features.shape == (50, 3)
    np.testing.assert_array_equal(first.labels, second.labels)
    assert at(first, np.linalg.lstsq(first.features, first.labels)[0])[0] < 1e-25


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": "a.csv", "samples": 5}, "--samples is for generated rows"),
        ({"test_data": "a.csv"}, "--test-data needs --data"),
        ({"samples": 10**15}, "the limit is"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        load_problem("logistic", options)


def test_the_quadratics_eigenvalues_end_at_one():
    assert quadratic(1).eigenvalues.tolist() == [1.0]
    assert quadratic(4).eigenvalues.tolist() == [0.25, 0.5, 0.75, 1.0]


@pytest.mark.parametrize("batch_size", [1, 16])
def test_the_quadratics_noise_shrinks_with_the_batch_and_spares_the_loss(batch_size):
    problem, x = quadratic(40_000, noise=3.0), np.full(40_000, 2.0)
    loss, gradient = at(problem, x, range(batch_size))
    assert loss == pytest.approx(40_001)
    assert np.std(gradient - 2 * problem.eigenvalues) == pytest.approx(3 / math.sqrt(batch_size), rel=0.02)


def test_ranks_unpickle_a_problem_without_the_heavy_libraries(write):
    problem = pickle.dumps(logistic.logistic(write("a.svm", "1 1:2\n-1 2:1\n")))
    script = "import pickle, sys; pickle.load(sys.stdin.buffer); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], input=problem, capture_output=True, check=True)
    assert not {"torch", "sklearn", "pandas", "pooch"} & set(modules.stdout.decode().split())


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_listed_name_is_a_function(name):
    assert callable(find(BUILT_IN[name]))
