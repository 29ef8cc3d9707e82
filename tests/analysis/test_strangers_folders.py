"""Looking at a run or a sweep runs only the code that the caller names."""

import json
import sys
from pathlib import Path

import pooch
import pytest

import psgd
from psgd.analysis.theory.guides import exact_curvature
from psgd.cli import main
from psgd.problems import BUILT_IN
from tests.support import simulate

pytestmark = pytest.mark.usefixtures("without_pool", "without_drawing")

CODE = """
import pathlib, psgd
from psgd.problems.kl_examples import Square
pathlib.Path("ran").touch()

class Own(Square): pass
class Other(Square): pass
class Gentle(psgd.Rule): pass
"""
RAN = Path("ran")
BOUNDED = {"workers": 1, "lr": 0.01, "updates": 20, "eval_every": 5}
MAP = """
simulate = true
updates = 20
[grid]
delay = ["fixed:0", "fixed:2"]
lr = [0.01, 0.1]
"""


@pytest.fixture(autouse=True)
def their_code(in_scratch_folder, monkeypatch):
    Path("theirs.py").write_text(CODE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("theirs", None)


def handed_over():
    RAN.unlink()
    sys.modules.pop("theirs", None)


def swept(head):
    Path("s.toml").write_text(head + MAP)
    assert main(["sweep", "s.toml", "--out", "out", "--report", "--quiet"]) == 0


def limits_drawn():
    return Path("out/report.html").read_text().count("[stability limit]")


@pytest.mark.parametrize("name", ["theirs.py:Own", "theirs:Own"])
def test_a_runs_problem_runs_only_when_it_is_given(name, capsys):
    simulate(name, out="run", **BOUNDED)
    handed_over()
    assert main(["report", "run"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "--problem" in line and line.endswith(name)
    assert "--problem" in (page := Path("run/report.html").read_text()) and "theory.pdf" not in page
    assert main(["theory", "run"]) == 2 and "--problem" in capsys.readouterr().err
    assert not RAN.exists()
    assert main(["report", "run", "--problem", name]) == 0 and main(["theory", "run", "--problem", name]) == 0
    assert "theory.pdf" in Path("run/report.html").read_text() and not capsys.readouterr().err


@pytest.mark.parametrize("rule", ["theirs.py:Gentle", "theirs:Gentle"])
def test_a_runs_rule_never_runs(rule):
    run = simulate("kl-square", rule=rule, **BOUNDED)
    handed_over()
    assert psgd.theory(run.path)["theorems"]["async_theorem1"]["fails"] == ["--rule changes the update"]
    psgd.report(run.path)
    assert not RAN.exists()


@pytest.mark.parametrize(("name", "message"), [("absent.py:Own", "no file"), ("quadratic", "model has changed")])
def test_a_wrong_problem_is_refused(name, message):
    with pytest.raises(psgd.InputError, match=message):
        psgd.report(simulate("theirs.py:Own", **BOUNDED), problem=name)


def test_a_sweep_has_its_limits_from_its_file_or_from_the_problem_given(capsys):
    swept('problem = "theirs.py:Own"')
    assert limits_drawn() == 1
    handed_over()
    assert main(["report", "out"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "--problem" in line and limits_drawn() == 0 and not RAN.exists()
    Path("theirs.py").rename("moved.py")
    assert main(["report", "out", "--problem", "moved.py:Own"]) == 0 and limits_drawn() == 1


def test_sweeping_into_a_folder_trusts_the_file_and_not_the_folder():
    swept('problem = "kl-square"')
    for path in Path("out").glob("cells/*/config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"problem": "theirs.py:Own"}))
    swept('problem = "kl-square"')
    assert limits_drawn() == 1 and not RAN.exists()


def test_of_several_problems_the_one_given_serves_only_its_own_cells():
    Path("s.toml").write_text(MAP + 'problem = ["theirs.py:Own", "theirs.py:Other"]')
    psgd.sweep("s.toml", "out", quiet=True)
    assert "theirs.py:Other" in psgd.report("out", problem="theirs.py:Own").read_text().partition("leaves out")[2]
    assert limits_drawn() == 1
    with pytest.raises(psgd.InputError, match="several problems"):
        psgd.report("out", problem="theirs.py:Third")


def test_no_built_in_problem_is_downloaded_for_a_report(monkeypatch):
    asked = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    monkeypatch.setattr(pooch, "retrieve", lambda url, *_: asked.append(url))
    run = simulate("kl-square", **BOUNDED)
    for name in BUILT_IN:
        run.config["problem"] = name
        run.config["options"]["samples"] = 10 if name == "synthetic-mlp" else None
        exact_curvature(run)
    assert not asked
