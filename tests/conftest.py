import os

import pytest

# The tests start hundreds of processes, and each would otherwise compile psgd's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_ignore_collect(collection_path, config):
    # Without ranks pytest-mpi would skip these in silence. test_mpi_suite.py runs them under mpiexec.
    if collection_path.name == "on_ranks" and not config.getoption("--with-mpi"):
        return True


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_inductor(monkeypatch):
    """A graph counts as compiled, and runs as it is. Compiling one takes many seconds."""
    import torch

    monkeypatch.setattr("psgd.pytorch.private.by_inductor", lambda graph, *others, **settings: torch.no_grad()(graph))


def pytest_terminal_summary(terminalreporter):
    from tests.pytorch.models import DEVICES

    terminalreporter.line(
        "The device tests use CUDA." if "cuda" in DEVICES else "No GPU: the device tests use the CPU."
    )
