import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from psgd.assembly.settling import checked_spec
from psgd.core.layout import Layout, Segment
from psgd.runtimes.mpi.process import PROCESS
from psgd.runtimes.mpi.protocol import COMPUTE
from psgd.runtimes.mpi.shared_memory import SharedMemoryServer, SharedMemoryWorker
from psgd.runtimes.mpi.worker_loop import work
from tests.support import Line

pytestmark = pytest.mark.mpi


def test_a_worker_whose_server_dies_during_its_job_aborts_as_failed(monkeypatch):
    """Under ULFM nothing else ends it, and its status becomes mpiexec's."""
    monkeypatch.setattr(PROCESS, "abort", lambda status: sys.exit(f"aborted with {status}"))
    layout = Layout([Segment("x", (3,), np.dtype(np.float32))])
    server = SharedMemoryServer(layout, {0: 0}, with_iterate=False, share_cores=False)
    server.send(0, COMPUTE)
    worker = SimpleNamespace(compute=lambda *job: server.close() or (1, 0.0))
    with closing(SharedMemoryWorker(server.invitation, layout, 0)) as link, pytest.raises(SystemExit, match="with 1"):
        work(SimpleNamespace(rank=1), link, worker, checked_spec(Line(), {}))
