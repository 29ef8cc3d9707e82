"""A worker's life during a run: take an order, answer it."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from psgd.core.layout import Wanted
from psgd.core.worker import JobWorker
from psgd.runtimes.mpi.patience import wait_for
from psgd.runtimes.mpi.process import PROCESS
from psgd.runtimes.mpi.protocol import COMPUTE, EVALUATE, FAILURE, METRICS, RESULT, STOP, WorkerEnd
from psgd.runtimes.mpi.world import World
from psgd.runtimes.outcome import failure


def work(world: World, link: WorkerEnd, worker: JobWorker, index: int, job_seconds: Iterator[float] | None) -> None:
    """`index` is the worker's number."""

    began = 0.0

    def slowed(*job: int) -> tuple[int, float]:
        assert job_seconds
        finish, answer = time.monotonic() + next(job_seconds), worker.compute(*job)
        time.sleep(max(0.0, finish - time.monotonic()))
        return answer

    def fetch(wanted: Wanted) -> list[np.ndarray]:
        nonlocal began
        asked, rows = clock(), link.fetch(wanted)
        began += clock() - asked  # that was no computing
        return rows

    link.read.fetch = fetch
    compute, clock = link.carrying_on(slowed if job_seconds else worker.compute), time.perf_counter
    evaluate = link.carrying_on(lambda version: worker.evaluate(version))
    while True:
        try:
            kind, number, turn, _, _ = link.receive()
        except EOFError:
            PROCESS.abort(1)  # the launcher reports the server's death, but under ULFM takes its status from here
        began = clock()
        try:
            if kind == COMPUTE:
                samples, loss = compute(number, turn, index)
                link.reply(RESULT, samples, loss, clock() - began)
            elif kind == EVALUATE:
                _reply_with(world, link, METRICS, evaluate(number), clock() - began)
            elif kind == STOP:
                link.read.fetch = None
                return
        except BaseException as error:
            _reply_with(world, link, FAILURE, failure(error, world.rank), 0.0)


def _reply_with(world: World, link: WorkerEnd, kind: int, value: Any, seconds: float) -> None:
    sent = world.post(0, value)
    link.reply(kind, 0, 0.0, seconds)
    wait_for(sent)
