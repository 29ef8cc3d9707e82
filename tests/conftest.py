import pytest


def pytest_ignore_collect(collection_path, config):
    # Without ranks pytest-mpi would skip these in silence. test_mpi_suite.py runs them under mpiexec.
    if collection_path.name == "on_ranks" and not config.getoption("--with-mpi"):
        return True


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_terminal_summary(terminalreporter):
    from tests.pytorch.models import DEVICES

    terminalreporter.line(
        "The device tests use CUDA." if "cuda" in DEVICES else "No GPU: the device tests use the CPU."
    )
