"""Exact constants against their definitions, and estimates against exact constants."""

import numpy as np
import pytest
import scipy.sparse
import torch
from pytest import approx
from torch import nn

import psgd
from psgd.analysis.theory.case import case_of_problem
from psgd.problems.kl_examples import Sine, Softplus, Square
from psgd.problems.least_squares import LeastSquares, least_squares
from psgd.problems.linear_model import Rows
from psgd.problems.logistic import Logistic
from psgd.problems.quadratic import quadratic
from tests.support import GOLDEN, Line, simulate


class Hidden:
    """The same gradients, with no formula to be found."""

    def __init__(self, problem):
        self.samples, self.initial, self.gradient = problem.samples, problem.initial, problem.gradient


def constants(problem, estimated=None, **options):
    found = psgd.theory(problem, **options)["constants"]
    return {name: each["value"] for name, each in found.items() if estimated in (None, each["estimated"])}


def row_gradients(problem, x):
    gradients = np.empty((problem.samples, len(x)))
    for row, out in enumerate(gradients):
        problem.gradient(x, np.array([row]), None, out)
    return gradients


def test_least_squares_against_the_reference():
    reference = GOLDEN["problem"]
    problem = LeastSquares(Rows(np.array(reference["A"]), np.array(reference["b"])))
    problem.initial = lambda rng: np.array(reference["x0"])
    expected = {
        "smoothness": reference["L_of_F"],
        "coordinate_smoothness": reference["L_max"],
        "sample_smoothness": reference["L_component"],
        "gap": reference["F_x0"] - reference["F_star"],
        "sample_gap": reference["F_x0"],
        "initial_grad_norm": np.linalg.norm(reference["grad_F_x0"]),
    }
    exact = constants(problem, estimated=False)
    assert {name: exact[name] for name in expected} == approx(expected)
    assert exact["coercive"] and exact["bounded_variance"] is False and "variance" not in exact
    assert problem.evaluate(np.array(reference["x_star"]) + np.array([3, 4]))["distance"] == approx(5)


@pytest.mark.parametrize("matrix", [np.asarray, scipy.sparse.csr_array])
def test_the_growth_condition_of_singular_least_squares_holds_and_is_nearly_tight(matrix):
    rng = np.random.default_rng(0)
    columns = rng.standard_normal((12, 2)) * [1, 3]
    problem = LeastSquares(Rows(matrix(columns[:, [0, 1, 1]]), rng.standard_normal(12)))
    found, shares = constants(problem), []
    for x in rng.standard_normal((300, 3)) * 10 ** rng.uniform(-2, 2, (300, 1)):
        gradients = row_gradients(problem, x)
        allowed = found["growth_factor"] * np.square(gradients.mean(0)).sum() + found["growth_offset"]
        shares.append(np.square(gradients).sum(1).mean() / allowed)
    assert 0.45 < max(shares) <= 1
    assert found["coercive"] is False
    fit = np.linalg.lstsq(columns, problem.labels)[0]
    assert problem.evaluate(np.array([fit[0], fit[1] + 9, -9]))["distance"] == approx(0, abs=1e-9)


def test_logistic_by_hand():
    problem = Logistic(Rows(np.array([[3.0, 0], [0, 4], [0, 2]]), np.array([1.0, 1, -1])))
    found = constants(problem)
    assert [found["smoothness"], found["sample_smoothness"]] == approx([20 / 12 + 0.01, 4.01])
    assert [found["variance"], found["growth_factor"], found["gap"]] == approx([29 / 3, 1, np.log(2)])
    assert found["coercive"] is False
    assert psgd.theory(problem)["largest_lr"]["smg_cap"] == approx(1 / (3 * 4.01 * 27**0.5))


def test_wide_sparse_data_needs_no_square_matrix():
    diagonal = np.arange(1.0, 41)
    features = scipy.sparse.csr_array((diagonal, (np.arange(40), 2000 * np.arange(40))), (40, 100_000))
    problem = LeastSquares(Rows(features, np.ones(40)))
    assert case_of_problem(problem, {}).constants["smoothness"] == approx(40)
    assert problem.evaluate(np.zeros(100_000)) == {}


@pytest.mark.parametrize("example", [Square(), Sine(), Softplus()])
def test_the_kl_examples_meet_their_constants(example):
    points, stated = np.linspace(-9, 9, 3600), constants(example, estimated=False)
    losses, gradients = example.loss_and_gradient(points)
    assert np.gradient(losses, points)[1:-1] == approx(gradients[1:-1], abs=1e-3)
    assert np.abs(np.gradient(gradients, points)).max() == approx(stated["smoothness"], rel=1e-3)
    if stated["coercive"]:
        assert (stated["kl_constant"] / (2 * np.sqrt(losses)) * np.abs(gradients)).min() >= 1


@pytest.mark.parametrize("name", ["kl-square", "kl-sine"])
def test_smg_reaches_the_minimiser_of_a_kl_example(name):
    distances = simulate(name, algorithm="smg", eval_every="never").metrics.distance
    assert distances.iloc[0] >= 2 and distances.iloc[-1] < 1e-6


@pytest.mark.parametrize("problem", [least_squares(samples=100, dimension=4), quadratic(dimension=30, samples=300)])
def test_estimates_are_near_the_exact_constants(problem):
    exact, estimated = constants(problem), constants(Hidden(problem), estimated=True)
    for name in ("smoothness", "coordinate_smoothness", "sample_smoothness", "gap", "initial_grad_norm", "finite_sum"):
        assert estimated[name] == approx(exact[name], rel=0.05)
    variance = 0.3 if hasattr(problem, "noise") else row_gradients(problem, np.zeros(4)).var(0).sum()
    assert estimated["variance"] == approx(variance, rel=0.05)


def network(*middle):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), *middle, nn.Linear(4, 1))
    return psgd.TorchProblem(model, nn.MSELoss(), (torch.randn(12, 3), torch.randn(12, 1)))


def test_a_torch_problems_estimates_match_those_of_the_same_least_squares():
    linear, model = least_squares(samples=20, dimension=3), nn.Linear(3, 1, bias=False)
    nn.init.zeros_(model.weight)
    data = torch.tensor(linear.features).float(), torch.tensor(linear.labels).float()[:, None]
    problem = psgd.TorchProblem(model, lambda output, target: (output - target).square().mean() / 2, data)
    found, exact = constants(problem), constants(linear)
    for name in ("smoothness", "sample_smoothness", "variance", "sample_gap"):
        assert found[name] == approx(exact[name], rel=0.03)
    assert not model.weight.any()


def test_kinks_and_dropout_are_noticed_and_the_model_is_left_alone():
    options = {"algorithm": "smg", "batch_size": 1, "lr": 1e-9}
    assert psgd.theory(network(nn.Tanh()), **options)["theorems"]["smg_theorem4"]["applies"]
    problem = network(nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout())
    before = {name: tensor.clone() for name, tensor in problem.model.state_dict().items()}
    findings = psgd.theory(problem, **options)
    smooth, finite = findings["theorems"]["smg_theorem4"]["fails"]
    assert "not smooth (relu)" in smooth and "not a finite sum" in finite
    assert findings == psgd.theory(problem, **options)
    assert all(torch.equal(before[name], tensor) for name, tensor in problem.model.state_dict().items())


def test_a_problem_may_state_its_own_constants():
    problem = Line()
    problem.constants = lambda x: {"smoothness": np.float32(4), "gap": x @ x}
    found = psgd.theory(problem, max_delay=0)
    assert found["constants"]["smoothness"] == {"value": 4, "estimated": False}
    assert found["constants"]["variance"]["estimated"] and found["largest_lr"]["async_theorem1"] == 0.25


@pytest.mark.parametrize(
    ("stated", "message"),
    [({"smoothnes": 1}, "did you mean"), ({"gap": -1}, "at least 0"), ([1], "must return a dict")],
)
def test_bad_constants_are_refused(stated, message):
    problem = Line()
    problem.constants = lambda x: stated
    with pytest.raises(psgd.InputError, match=message):
        psgd.theory(problem)
