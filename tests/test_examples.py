"""The examples that need no download, the notebook in a real kernel."""

import functools
import runpy
import sys
import threading
import time
from pathlib import Path

import nbformat
import psutil
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

import psgd
from tests.support import ROOT, mpiexec, run_command

EXAMPLES = ROOT / "examples"


@pytest.fixture
def without_ranks(monkeypatch):
    """Each would take longer to import torch than to train."""
    monkeypatch.setattr(psgd, "train", functools.partial(psgd.train, simulate=True, threads=1))


def test_the_cnn(without_ranks, capsys):
    runpy.run_path(EXAMPLES / "cnn_adam.py")
    assert float(capsys.readouterr().out.split()[-1]) > 0.95


def test_the_recommender(without_ranks):
    runpy.run_path(EXAMPLES / "recommender.py")
    run = psgd.load_run(*Path("runs").iterdir())
    assert run.summary["test_loss"] < 0.3 and run.config["options"]["tables"] == "users.weight items.weight"


def test_the_gpt_on_a_local_text_under_mpiexec():
    Path("text").write_text("The quick brown fox jumps over the lazy dog. " * 200)
    command = run_command([*mpiexec(2), sys.executable, EXAMPLES / "nanogpt.py", "text", "--steps", "120"])
    assert "fox jumps over the lazy dog" in command.stdout, command.stdout + command.stderr


def test_the_numpy_objective():
    command = run_command([sys.executable, EXAMPLES / "numpy_objective.py"])
    assert "identical=True" in command.stdout, command.stderr
    assert psgd.load_run(*Path("runs").iterdir()).summary["error"] < 0.2


def test_the_notebook_runs_and_an_interrupt_keeps_the_weights_and_leaves_no_rank():
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", 4)
    simulating = "import functools, psgd; real = psgd.train; psgd.train = functools.partial(real, simulate=True)"
    endless = """
try:
    real(problem, workers=1, epochs=10**6, out="endless")
except KeyboardInterrupt as interrupt:
    import psutil
    print(model.hidden.bias.tolist() == interrupt.run.weights["hidden.bias"].tolist(), psutil.Process().children())
"""
    notebook.cells = [nbformat.v4.new_code_cell(simulating), *notebook.cells, nbformat.v4.new_code_cell(endless)]

    def interrupt_once_training():
        deadline = time.monotonic() + 100
        while time.monotonic() < deadline and not (ledger.exists() and ledger.stat().st_size > 5000):
            time.sleep(0.05)
        client.km.interrupt_kernel()

    ledger, children = Path("endless/ledger.csv"), set(psutil.Process().children())
    client = NotebookClient(notebook, km=KernelManager(transport="ipc", ip="kernel"), timeout=100)
    threading.Thread(target=interrupt_once_training, daemon=True).start()
    client.execute(cleanup_kc=True)
    said = str([cell.get("outputs") for cell in notebook.cells])
    assert "identical=True" in said and "updates/s" in said and "True []" in said
    assert psgd.load_run("endless").status == "interrupted"
    assert set(psutil.Process().children()) <= children
