import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import psgd
from psgd.cli import main
from psgd.options.declared import check
from psgd.options.resolution import resolve
from tests.support import ROOT


@pytest.fixture
def no_ranks(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *words, **settings: pytest.fail("a rank was started"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("digts", "did you mean 'digits'"),
        ("absent.py:problem", "there is no file absent.py"),
        ("absent:problem", "there is no module 'absent'"),
        ("math:pi", "expected a psgd.TorchProblem"),
        ("quadratic --max-dely 3", "did you mean '--max-delay'"),
        ("quadratic extra", "unexpected argument 'extra'"),
        ("quadratic --workers", "expected one argument"),
        ("quadratic --workers 0", "--workers must be a whole number of at least 1"),
        ("quadratic --workers 10001 --simulate", "at most 10,000"),
        ("quadratic --workers 1000", "use mpiexec or --simulate"),
        ("quadratic --lr nan", "--lr must be a positive number"),
        ("quadratic --updates 1.5", "whole number"),
        ("quadratic --max-delay -1", "or none"),
        ("quadratic --eval-every 3days", "2epochs"),
        ("quadratic --algorithm async", "one of con"),
        ("quadratic --algorithm sync --max-delay 2", "sync has no delay"),
        ("quadratic --algorithm hogwild --momentum 0.9", "plain SGD only"),
        ("quadratic --algorithm smg --sampling iid", "rr, so or ig"),
        ("quadratic --beta 0.9", "takes --momentum"),
        ("quadratic --delay fixed:3", "--delay needs --simulate"),
        ("quadratic --simulate --delay fixed:3 --max-delay 2", "would break"),
        ("quadratic --simulate --delay fixed", "write it as fixed:DELAY"),
        ("quadratic --write block", "needs --algorithm incon"),
        ("quadratic --lr-schedule cosin", "did you mean 'cosine'"),
        ("quadratic --lr-schedule cosine --seconds 3", "needs the run's length"),
        ("quadratic --worker-time 0.1,x", "--worker-time must be seconds"),
        ("quadratic --worker-time pareto:1,1", "above 1"),
        ("quadratic --worker-time ledger:absent", "not a run folder"),
        ("quadratic --rule dc-asgd --rule-arg lambda=1", "takes strength"),
        ("quadratic --partition label", "needs a problem with `labels`"),
        ("quadratic --simulate --worker-time 0 --seconds 1", "never moves the virtual clock"),
        ("quadratic --lr-schedule exp:1e200", "at most 1,000"),
        ("quadratic --worker-time lognormal:1,1e200", "at most 10"),
        ("quadratic --simulate --delay uniform:9223372036854775807", "at most 1,000,000,000"),
        ("quadratic --sampling iid --batch-size 1e12", "iid draws at most"),
        ("quadratic --rule builtins:int", "must be a psgd.Rule, not int"),
        ("quadratic --out a\0b", "--out must be a path"),
        ("quadratic --resume", "needs --out"),
        pytest.param(f"quadratic --simulate --out {'a' * 300}", "cannot be made", id="a long --out"),
        pytest.param(f"quadratic --lr {'9' * 400}", "--lr must be a positive number", id="a huge --lr"),
        ("lenet --data ~no-such-user/mnist", "~no-such-user"),
        ("quadratic --data somewhere", "takes no --data"),
        ("synthetic-mlp --samples 1e12", "the limit is"),
        ("lenet --data absent", "absent"),
    ],
)
def test_bad_input_is_one_line_and_exit_2_before_any_rank_starts(words, message, capsys, tmp_path, no_ranks):
    assert main(["train", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_an_existing_out_is_never_overwritten(capsys, no_ranks):
    assert main(["train", "quadratic", "--simulate", "--updates", "3", "--out", "run"]) == 0
    Path("notes").mkdir()
    Path("notes/thesis.tex").write_text("precious")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    for words in (["run"], ["notes"], ["notes", "--resume"], ["notes/thesis.tex"], ["notes/thesis.tex/run"]):
        assert main(["train", "quadratic", "--out", *words]) == 2
    assert capsys.readouterr().err.count("psgd: --out") == 5
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_divergence_is_exit_1_and_a_bound_that_idles_workers_is_pointed_out(capsys):
    assert main(["train", "quadratic", "--simulate", "--lr", "5", "--max-delay", "1", "--out", "run"]) == 1
    said = capsys.readouterr().err
    assert "diverged" in said and "at most 2 of the 4 workers" in said


def test_any_length_replaces_the_problems_own_and_the_bound_has_its_default():
    options = resolve(check({"updates": "1e3", "workers": 8, "aggregate": 2}), {"epochs": 3, "lr": 0.5})
    assert (options.updates, options.epochs, options.lr, options.max_delay) == (1000, None, 0.5, 21)
    assert resolve({"max_delay": None}).max_delay is resolve(check({"max_delay": "none"})).max_delay is None


def test_a_runs_options_can_be_given_again():
    first = psgd.train("quadratic", simulate=True, updates=20, worker_time="exponential:1", quiet=True)
    second = psgd.train("quadratic", **first.config["options"] | {"out": None})
    assert first.folder.model.read_bytes() == second.folder.model.read_bytes()


def test_a_file_that_seeds_nothing_builds_the_same_problem_again(monkeypatch):
    Path("mine.py").write_text("""
import numpy as np, psgd, torch
problem = psgd.TorchProblem(torch.nn.Linear(3, 1), torch.nn.MSELoss(), (torch.randn(20, 3), np.random.rand(20, 1)))
""")
    assert main(["train", "mine.py:problem", "--simulate", "--seed", "7", "--out", "run"]) == 0
    np.random.seed(None)  # as in another process, and another folder
    torch.seed()
    monkeypatch.chdir("run")
    assert main(["replay", "."]) == 0


def test_help_and_import_load_nothing_heavy():
    probe = "import sys, psgd.cli\ntry: psgd.cli.main(['train', '--help'])\nfinally: print(*sys.modules)"
    said = subprocess.check_output([sys.executable, "-c", probe], cwd=ROOT, text=True, timeout=60)
    assert "--max-delay" in said and not {"numpy", "torch", "mpi4py"} & set(said.splitlines()[-1].split())
