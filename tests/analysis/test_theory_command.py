"""`psgd theory`: the assumptions that it names, its text and its JSON."""

import json
from pathlib import Path

import pytest

import psgd
from psgd.analysis.theory.guides import Rebuilder, bound_curve, exact_curvature
from psgd.cli import main
from tests.support import Line, simulate

IID = {"sampling": "iid", "lr": 0.01}
ONE_ROW = {"algorithm": "smg", "batch_size": 1, "samples": 8, "dimension": 2, "lr": 1e-6}


def printed(capsys, *words):
    assert main(["theory", *map(str, words)]) == 0
    return capsys.readouterr().out


def strict(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.mark.parametrize(
    ("theorem", "problem", "options", "reason"),
    [
        ("async_theorem1", "quadratic", {"lr": 0.01}, "--sampling iid"),
        ("async_theorem1", "quadratic", IID | {"lr": 0.04}, "over the cap of 0.03852"),
        ("async_theorem1", "quadratic", IID | {"lr": 0.05, "lr_schedule": "cosine"}, "over the cap"),
        ("async_theorem1", "quadratic", IID | {"max_delay": None}, "no bound"),
        ("async_theorem1", "quadratic", IID | {"seconds": 1}, "length"),
        ("async_theorem1", "quadratic", IID | {"partition": "iid"}, "biased"),
        ("async_theorem1", "quadratic", IID | {"rule": "staleness-aware"}, "--rule"),
        ("async_theorem1", "quadratic", IID | {"momentum": 0.9, "lr": 1}, "not plain SGD"),
        ("async_theorem1", "least-squares", IID | {"samples": 50, "dimension": 2}, "no global sigma"),
        ("async_corollary2", "quadratic", IID, "needs 40,400 updates"),
        ("async_corollary2", "quadratic", IID | {"max_delay": 7}, "--lr-schedule corollary2"),
        ("async_theorem3", "quadratic", IID | {"algorithm": "incon"}, "the whole vector"),
        ("smg_theorem4", "least-squares", ONE_ROW | {"batch_size": 2}, "no minibatches"),
        ("smg_theorem4", "least-squares", ONE_ROW | {"sampling": "so"}, "--sampling rr"),
        ("smg_theorem4", "quadratic", ONE_ROW, "not a finite sum"),
        ("smg_theorem2", "least-squares", ONE_ROW | {"lr_schedule": "power:1.5"}, "p <= 1"),
        ("smg_theorem5", "kl-sine", {"algorithm": "smg", "lr_schedule": "power:0.5"}, "0.6 < p"),
        ("smg_theorem6", "kl-sine", {"algorithm": "smg", "lr_schedule": "theorem6:7"}, "below the problem's"),
        ("smg_theorem1", "kl-sine", {"algorithm": "async-smg"}, "no theorem covers async-smg"),
    ],
)
def test_the_one_assumption_that_fails_is_named(theorem, problem, options, reason):
    verdict = psgd.theory(problem, **options)["theorems"][theorem]
    (failure,) = verdict["fails"]
    assert reason in failure and not verdict["applies"] and verdict["bound"] is None


@pytest.mark.parametrize(("default", "analysed"), [("auto", "con"), ("smg", "smg")])
def test_a_problems_own_algorithm_is_analysed_unless_it_is_auto(default, analysed):
    problem = Line(samples=8, dimension=2)
    problem.defaults = {"algorithm": default}
    assert psgd.theory(problem)["setting"]["algorithm"] == analysed


def test_a_problem_as_text_and_as_json(capsys):
    words = ("quadratic", "--sampling", "iid", "--lr", "0.01")
    text, findings = printed(capsys, *words), strict(printed(capsys, *words, "--json"))
    assert findings == psgd.theory("quadratic", **IID)
    assert findings["linear_speedup"] == {"theorem": "async_corollary2", "largest_delay": 7, "lr": 0.025}
    for expected in ("0.03852", "up to a delay of 7", "Theorem 1: applies", "bound 0.5186", "needs 40,400 updates"):
        assert expected in text
    assert "estimated" not in text and not Path("runs").exists()


def test_a_run_as_text(capsys):
    run = simulate("quadratic", dimension=2, updates=100, eval_every=10, **IID)
    verdict, text = psgd.theory(run)["theorems"]["async_theorem1"], printed(capsys, run.path)
    assert f"bound {verdict['bound']:.4g}, measured {verdict['measured']:.4g}" in text and "predicted" in text


def test_a_diverged_run_is_still_strict_json(capsys):
    with pytest.raises(psgd.Diverged):
        simulate("kl-square", lr=1e30, out="run")
    assert strict(printed(capsys, "run", "--json"))["measured"]["grad_norm^2"] is None
    assert "diverged" in printed(capsys, "run")


def test_a_report_gets_the_curvature_only_of_the_data_that_was_trained_on():
    Path("rows.csv").write_text("a,y\n2,1\n-2,3\n")
    run = simulate("least-squares", data="rows.csv", updates=2)
    assert exact_curvature(run) == psgd.theory(run)["constants"]["smoothness"]["value"]
    Path("rows.csv").write_text("a,y\n5,1\n-7,4\n")
    assert exact_curvature(run) is None


def test_a_report_gets_no_curvature_that_could_only_be_estimated():
    run = simulate(problem := Line(samples=8, dimension=2), updates=1)
    assert psgd.theory(run, problem=problem)["constants"]["smoothness"]["value"] > 0
    assert exact_curvature(run, Rebuilder({run.path: problem}, insists=True)) is None


def test_the_run_of_an_object_needs_that_object():
    problem = Line(samples=8, dimension=2)
    run = simulate(problem, updates=10, seed=3, **IID)
    assert bound_curve(run) is None
    with pytest.raises(psgd.InputError, match="problem=problem"):
        psgd.theory(run)
    assert psgd.theory(run, problem=problem)["constants"] == psgd.theory(problem, seed=3)["constants"]
    with pytest.raises(psgd.InputError, match="the data has changed"):
        psgd.theory(run, problem=Line(samples=8, dimension=2, seed=1))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["quadratc"], "did you mean 'quadratic'"),
        (["runs/none"], "not a run folder"),
        (["run", "--lr", "1"], "--lr out"),
        (["quadratic", "--problem", "digits"], "no run was given"),
        (["."], "is a sweep; give one of its runs"),
    ],
)
def test_bad_input(capsys, words, message):
    simulate("kl-square", updates=1, out="run")
    Path("sweep.json").touch()
    assert main(["theory", *words]) == 2
    assert message in capsys.readouterr().err
