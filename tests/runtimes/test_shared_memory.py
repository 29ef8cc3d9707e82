from contextlib import closing

import numpy as np

from psgd.core.layout import Layout, Segment, Vector
from psgd.runtimes.mpi.protocol import COMPUTE, EVALUATE
from psgd.runtimes.mpi.shared_memory import SharedMemoryServer, SharedMemoryWorker


def test_under_hogwild_a_job_reads_the_iterate_and_an_evaluation_keeps_the_servers_snapshot():
    layout = Layout([Segment("x", (3,), np.dtype(np.float64))])
    with (
        closing(SharedMemoryServer(layout, {0: 0}, with_iterate=True, share_cores=False)) as server,
        closing(SharedMemoryWorker(server.invitation, layout, 0)) as worker,
    ):
        server.reads[0].values[:] = 1
        Vector(layout, server.region.iterate).values[:] = 2  # written by others since
        for order, seen in ((EVALUATE, 1), (COMPUTE, 2)):
            server.send(0, order)
            worker.receive()
            assert worker.read.values.tolist() == [seen] * 3
