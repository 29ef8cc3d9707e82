import gc

import pytest
import torch
from mpi4py import MPI

import psgd
from psgd.host import provenance

torch.set_num_threads(1)  # outside a run too, since the ranks outnumber the cores


@pytest.fixture(autouse=True, scope="session")
def imports_frozen():
    """Each full collection would otherwise walk torch's million objects, on every rank."""
    gc.disable()
    import torch._dynamo  # noqa: F401  (the first optimizer would)

    gc.freeze()
    gc.enable()


@pytest.fixture
def rank():
    return MPI.COMM_WORLD.rank


@pytest.fixture
def train(monkeypatch, rank):
    """`psgd.train`, where transport="mixed" puts ranks 3 and 4 on another host in name."""

    def train(problem, transport="auto", **options):
        if transport == "mixed":
            monkeypatch.setattr(provenance, "host_name", lambda: "far" if rank >= 3 else "near")
        return psgd.train(problem, quiet=True, transport="auto" if transport == "mixed" else transport, **options)

    return train


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """A failure on one rank would leave the others waiting in the next run."""
    report = yield
    if report.failed:
        print(f"rank {MPI.COMM_WORLD.rank}: {report.nodeid}\n{report.longreprtext}", flush=True)
        MPI.COMM_WORLD.Abort(1)
    return report
