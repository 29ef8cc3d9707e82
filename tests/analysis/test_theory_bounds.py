"""Real simulations against the bounds, each with a companion that shows the comparison can fail."""

import numpy as np
import pytest
from pytest import approx

import psgd
from psgd.analysis.theory.guides import bound_curve
from psgd.analysis.theory.measured import fit_rate
from tests.support import simulate

# So many rows make the noise in an evaluation's gradient negligible.
NOISY = {"noise": 1.0, "samples": 4096, "eval_samples": "all", "sampling": "iid", "eval_every": 1}
COORDINATES = {"algorithm": "incon", "write": "coordinate"}
SMALL = {"samples": 8, "dimension": 2, "algorithm": "smg", "batch_size": 1}


def averaged(theorem, problem, seeds, **options):
    """The mean over seeds of the measured quantity, as a share of the bound."""
    verdicts = [psgd.theory(simulate(problem, seed=seed, **options))["theorems"][theorem] for seed in range(seeds)]
    assert all(verdict["applies"] and not verdict["estimated"] for verdict in verdicts)
    return np.mean([verdict["measured"] / verdict["bound"] for verdict in verdicts])


@pytest.mark.parametrize(
    "options",
    [
        {"delay": "fixed:0", "lr": 0.5},
        {"delay": "fixed:4", "lr": 0.15},
        {"delay": "uniform:3", "lr": 0.1, "batch_size": 2, "aggregate": 2},
        {"workers": 3, "max_delay": 4, "worker_time": "exponential:1", "lr": 0.15, "lr_schedule": "cosine"},
    ],
)
def test_asynchronous_theorem1(options):
    assert 0.1 < averaged("async_theorem1", "quadratic", 2, dimension=2, updates=600, **NOISY | options) < 1


def test_a_step_past_the_stability_limit_breaks_theorem1s_bound():
    options = {"dimension": 2, "updates": 600, "delay": "fixed:4", **NOISY}
    limit = psgd.theory("quadratic", simulate=True, **options)["largest_lr"]["stability"]
    inside, outside = (simulate("quadratic", lr=factor * limit, **options) for factor in (0.9, 1.1))
    assert inside.summary["distance"] < 10 < 100 < outside.summary["distance"]
    verdict = psgd.theory(outside)["theorems"]["async_theorem1"]
    assert "over the cap" in verdict["fails"][0] and verdict["bound"] is None and bound_curve(outside) is None
    admissible = psgd.theory("quadratic", simulate=True, lr=0.16, **options)["theorems"]["async_theorem1"]
    assert verdict["measured"] > 100 * admissible["bound"]


@pytest.mark.parametrize("options", [{"delay": "fixed:3", "lr": 0.25}, {"workers": 3, "lr": 0.2, "batch_size": 4}])
def test_asynchronous_theorem3(options):
    share = averaged("async_theorem3", "quadratic", 2, dimension=4, updates=600, **NOISY | COORDINATES | options)
    assert 0.1 < share < 1


@pytest.mark.parametrize(("name", "options"), [("corollary2", {}), ("corollary4", COORDINATES)])
def test_the_corollaries(name, options):
    options = {"dimension": 2, "updates": 600, "delay": "fixed:2", "lr_schedule": name, **NOISY, **options}
    assert 0.03 < averaged(f"async_{name}", "quadratic", 2, **options) < 1


def test_smg_theorem4():
    options = {"epochs": 50, "beta": 0.3, "lr_schedule": "theorem4", **SMALL}
    assert averaged("smg_theorem4", "least-squares", 3, **options) < 1
    # The bound is nearest after a few epochs, before the linear convergence of least squares leaves it behind.
    assert 0.004 < averaged("smg_theorem4", "least-squares", 3, **options | {"epochs": 20}) < 1
    bound = psgd.theory("least-squares", **options)["theorems"]["smg_theorem4"]["bound"]
    wild = psgd.theory(simulate("least-squares", epochs=5, beta=0.3, lr=5, **SMALL))["theorems"]["smg_theorem4"]
    assert not wild["applies"] and wild["measured"] > bound


def test_smg_theorem6s_rate_appears_and_depends_on_the_schedule():
    options = {"sampling": "ig", "epochs": 8000, "eval_every": 200, "beta": 0.3, **SMALL}
    findings = psgd.theory(simulate("least-squares", lr_schedule="theorem6", **options))
    assert findings["rates"]["distance"] == {"fitted": approx(-1, abs=0.05), "predicted": -1, "theorem": "smg_theorem6"}
    assert findings["rates"]["path_length"]["fitted"] == approx(0, abs=0.01)
    slower = simulate("least-squares", lr=0.15, lr_schedule="power:0.5", **options)
    assert psgd.theory(slower)["rates"]["distance"] == {
        "fitted": approx(-0.5, abs=0.05), "predicted": None, "theorem": None,
    }  # fmt: skip


def test_smg_theorem3s_rate_without_a_minimiser():
    run = simulate("kl-softplus", algorithm="smg", lr=0.7, lr_schedule="power:0.5", epochs=1000, eval_every=50)
    findings = psgd.theory(run)
    rate = findings["rates"]["min grad_norm^2"]
    assert rate["fitted"] < rate["predicted"] == -0.5
    assert [findings["theorems"][f"smg_theorem{n}"]["applies"] for n in range(1, 7)] == [True] * 3 + [False] * 3
    assert "distance" not in run.metrics


def test_the_measured_mean_is_weighted_by_the_steps_and_leaves_out_the_last_iterate():
    run = simulate("quadratic", dimension=2, updates=30, lr_schedule="inv:1,1", **NOISY)
    expected = np.average(run.metrics.grad_norm[:-1] ** 2, weights=run.metrics.lr[:-1])
    assert psgd.theory(run)["measured"]["mean grad_norm^2"] == approx(expected)


def test_sparse_evaluations_do_not_spread_the_first_gradient_over_an_epoch():
    findings = psgd.theory(simulate("quadratic", sampling="iid", epochs=3, lr=0.1))
    assert findings["theorems"]["async_theorem1"]["measured"] < findings["theorems"]["async_theorem1"]["bound"]
    assert any("rests on 4 evaluations" in note for note in findings["notes"])


def test_bound_curve():
    run = simulate("quadratic", dimension=2, updates=40, delay="fixed:0", lr=0.1, **NOISY | {"eval_every": 10})
    label, _, versions, bounds, measured = bound_curve(run)
    assert "Theorem 1" in label and versions.tolist() == [10, 20, 30, 40]
    assert bounds == approx(2 * 0.75 / (0.1 * versions) + 0.1 * 2)
    assert measured[-1] == psgd.theory(run)["measured"]["mean grad_norm^2"]
    assert bound_curve(simulate("quadratic", updates=5)) is None


def test_fit_rate():
    x = np.arange(10.0)
    assert fit_rate([*x, 11, 12], [7, *3 * x[1:] ** -1.5, 0, np.nan]) == approx(-1.5)
    assert np.isnan(fit_rate([2, 2], [1, 3])) and np.isnan(fit_rate([], []))
