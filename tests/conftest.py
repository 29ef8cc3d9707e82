from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--libsvm-data", type=Path, help="a folder with LIBSVM's heart_scale and w8a, which adds SMG's cases on them"
    )


def pytest_report_header(config):
    if not config.getoption("--libsvm-data"):
        return "SMG's two reference cases on heart_scale and w8a run only with --libsvm-data=DIR"


def pytest_ignore_collect(collection_path, config):
    # Without ranks pytest-mpi would skip these in silence. test_mpi_suite.py runs them under mpiexec.
    if collection_path.name == "on_ranks" and not config.getoption("--with-mpi"):
        return True


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
