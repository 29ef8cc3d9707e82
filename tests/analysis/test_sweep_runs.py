import csv
import importlib
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import psgd
from psgd.analysis.sweeps.cell_runs import forget_data, run_cell
from psgd.analysis.sweeps.cells import Cell
from psgd.analysis.sweeps.folder import SweepFolder
from psgd.cli import main
from tests.support import PSGD, Command, Line, run_command, simulate

SMALL = {"problem": "quadratic", "dimension": 3, "simulate": True, "updates": 40}
MOODY = """
import os, pathlib, time
import numpy as np

class Moody:
    samples = 10
    def __init__(self, dimension=1): self.mood = dimension
    def initial(self, rng): return np.ones(2)
    def gradient(self, x, rows, rng, out):
        if self.mood == 2 and not pathlib.Path("mended").exists(): raise RuntimeError("<b>bad luck</b>\\n  again")
        if self.mood == 3: os._exit(9)
        if self.mood == 4 and not pathlib.Path("mended").exists(): time.sleep(0.05)
        out[:] = x
        return np.inf if self.mood == 5 else x @ x / 2
"""


def rows_of(folder):
    with Path(folder, "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).glob("cells/*/ledger.csv")}


def moody_sweep(moods, more=""):
    Path("moody.py").write_text(MOODY)
    Path("s.toml").write_text(f'problem = "moody.py:Moody"\nsimulate = true\n{more}\n[grid]\ndimension = {moods}')


def test_a_cell_is_the_run_that_train_makes_and_it_replays():
    sweep = psgd.sweep(SMALL, "out", grid={"max_delay": [1, "none"], "seed": [0, 1]}, quiet=True)
    alone = simulate("quadratic", dimension=3, updates=40, max_delay=None, seed=1)
    assert np.array_equal(sweep.runs[3].weights["x"], alone.weights["x"])
    assert psgd.replay(sweep.runs[3].path).identical
    rows = rows_of("out")
    assert [(row["max_delay"], row["seed"]) for row in rows] == [("1", "0"), ("1", "1"), ("none", "0"), ("none", "1")]
    assert (rows[3]["status"], rows[3]["updates"], rows[3]["lr"]) == ("finished", "40", "0.04")
    assert float(rows[3]["loss"]) == alone.summary["loss"]
    assert psgd.load_sweep("out").results.equals(sweep.results)


@pytest.mark.usefixtures("without_pool")
def test_only_new_or_changed_cells_run_and_nothing_is_deleted():
    psgd.sweep(SMALL, "out", grid={"lr": [0.1]}, quiet=True)
    before = stamps("out")
    Path("out/notes.txt").write_text("mine")
    grown = psgd.sweep(SMALL, "out", grid={"seed": [0, 1], "lr": [0.2, 0.1]}, quiet=True)
    assert len(stamps("out")) == len(grown) == 4
    changed = psgd.sweep(SMALL, "out", grid={"lr": [0.1]}, updates=50, quiet=True)
    assert changed.results.updates.tolist() == [50]
    assert before.items() <= stamps("out").items()
    assert Path("out/notes.txt").read_text() == "mine"


@pytest.mark.usefixtures("without_drawing")
def test_bad_cells_are_recorded_and_only_failed_ones_are_tried_again(capsys):
    moody_sweep([2, 3, 5, 1], '[[variant]]\nname = "=1+1;@2"')
    assert main(["sweep", "s.toml", "--out", "out", "--processes", "1", "--report"]) == 1
    assert "2 of 4 cells failed" in capsys.readouterr().err
    rows = rows_of("out")
    assert [row["status"] for row in rows] == ["failed", "failed", "diverged", "finished"]
    assert rows[0]["reason"] == "RuntimeError: <b>bad luck</b> again" and "crashed" in rows[1]["reason"]
    assert rows[0]["variant"] == "'=1+1;'@2"
    page = Path("out/report.html").read_text()
    assert "&lt;b&gt;bad luck" in page and "<b>" not in page

    before = stamps("out")
    Path("mended").touch()
    assert main(["sweep", "s.toml", "--out", "out", "--set", "grid.dimension=[2, 5, 1]", "--quiet"]) == 0
    assert [row["status"] for row in rows_of("out")] == ["finished", "diverged", "finished"]
    assert sum(stamps("out")[path] != stamp for path, stamp in before.items()) == 1


@pytest.mark.usefixtures("without_pool")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_ended_sweep_keeps_its_results_leaves_no_process_and_goes_on(number):
    moody_sweep([1, 4], "updates = 500")
    with Command([*PSGD, "sweep", "s.toml", "--out", "out", "--processes", "1"]) as command:
        command.until(lambda: list(Path("out").glob("cells/dimension=4*/config.json")))
        command.until(lambda: rows_of("out")[0]["status"] == "finished")
        command.process.send_signal(number)
        command.finish()
    if number == signal.SIGINT:
        assert command.status == 130 and "Traceback" not in command.stderr
        assert [row["status"] for row in rows_of("out")] == ["finished", "interrupted"]
    Path("mended").touch()
    assert psgd.sweep("s.toml", "out", quiet=True).results.updates.tolist() == [500, 500]


def test_a_cell_runs_the_code_that_is_on_disk_and_not_a_notebooks_older_import(monkeypatch):
    Path("start.py").write_text("FIRST = 1")
    Path("far.py").write_text("import start\n" + MOODY.replace("np.ones(2)", "np.ones(2) * start.FIRST"))
    monkeypatch.syspath_prepend(Path.cwd())
    older = importlib.import_module("start")
    Path("start.py").write_text("FIRST = 20")
    (run,) = psgd.sweep("far.py:Moody", "out", algorithm="smg", epochs=1, quiet=True).runs
    assert run.initial_weights["x"].tolist() == [20, 20]
    assert sys.modules.pop("start") is older


def test_no_cell_runs_code_that_was_edited_during_the_sweep():
    Path("moody.py").write_text(MOODY)

    def edit(row):
        Path("moody.py").write_text(MOODY + "# edited")

    sweep = psgd.sweep("moody.py:Moody", "out", algorithm="smg", callback=edit, grid={"seed": [0, 1]}, quiet=True)
    assert sweep.results.status.tolist() == ["finished", "failed"]
    assert "moody.py was changed during the sweep" in sweep.results.reason[1]


def test_a_plain_script_sweeps_its_own_class_and_skips_it_the_second_time():
    script = "print('script ran')\nimport psgd\n" + MOODY
    script += "psgd.sweep(Moody(), out='out', simulate=True, grid={'seed': [0, 1]}, processes=1, quiet=True)"
    Path("script.py").write_text(script)
    first = run_command([sys.executable, "script.py"])
    assert (first.status, first.stdout, first.stderr) == (0, "script ran\n", "")
    before = stamps("out")
    assert run_command([sys.executable, "script.py"]).status == 0
    assert stamps("out") == before and len(before) == 2


def test_a_real_cell_runs_on_mpi_ranks():
    (run,) = psgd.sweep(Line(), "out", workers=2, updates=30, quiet=True).runs
    assert (run.status, run.summary["updates"], len(run.config["ranks"])) == ("finished", 30, 3)


def test_each_cell_starts_from_the_users_own_model():
    import torch

    model = torch.nn.Linear(2, 1)
    problem = psgd.TorchProblem(model, torch.nn.MSELoss(), (torch.ones(8, 2), torch.ones(8, 1)))
    first = model.weight.detach().numpy().copy()
    for name in "ab":
        assert run_cell(Cell("", problem, {"simulate": True}, {}), Path(name)) is None
        assert np.array_equal(psgd.load_run(name).initial_weights["weight"], first)
    assert np.array_equal(model.weight.detach(), first)


def test_a_notebooks_class_still_sees_its_variables_after_a_sweep():
    notebook = {"__name__": "__main__", "FIRST": 1}
    exec(MOODY.replace("np.ones(2)", "np.ones(2) * FIRST"), notebook)
    for first in (1, 2):
        notebook["FIRST"] = first
        (run,) = psgd.sweep(notebook["Moody"](), "out", algorithm="smg", epochs=1, quiet=True).runs
        assert run.initial_weights["x"][0] == first


@pytest.mark.usefixtures("without_pool")
def test_a_metric_with_an_options_name_keeps_a_column():
    problem = Line()
    problem.evaluate = lambda x: {"beta": 7.0}
    results = psgd.sweep({"problem": problem, "simulate": True, "updates": 4}, out="s").results
    assert results[["beta", "last_beta"]].values.tolist() == [[0.5, 7.0]]


def test_cells_share_a_built_in_problems_data(monkeypatch):
    from psgd.problems import quadratic

    built, original = [], quadratic.Quadratic
    monkeypatch.setattr(quadratic, "Quadratic", lambda *sizes: built.append(sizes) or original(*sizes))
    for seed, dimension in enumerate([2, 2, 3]):
        options = {"simulate": True, "updates": 5, "seed": seed, "dimension": dimension}
        assert run_cell(Cell("", "quadratic", options, {}), Path(str(seed))) is None
    forget_data()
    assert [sizes[0] for sizes in built] == [2, 3]


def test_a_folder_that_is_not_the_sweeps_to_use_is_refused():
    Path("mine").mkdir()
    Path("mine/results.csv").write_text("precious")
    with pytest.raises(psgd.InputError, match="holds no sweep"):
        psgd.sweep(SMALL, "mine")
    assert Path("mine/results.csv").read_text() == "precious"
    with SweepFolder("busy").claimed(), pytest.raises(psgd.InputError, match="in use by another sweep"):
        psgd.sweep(SMALL, "busy")
