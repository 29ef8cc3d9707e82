"""A worker's life during a run: take an order, answer it."""

import time
from typing import Any

import numpy as np

from psgd.assembly.spec import Spec
from psgd.core.layout import Wanted
from psgd.core.worker import JobWorker, Worker
from psgd.runtimes.mpi.patience import wait_for
from psgd.runtimes.mpi.process import PROCESS
from psgd.runtimes.mpi.protocol import COMPUTE, EVALUATE, FAILURE, METRICS, NEWS, RESULT, SEEK, STOP, WorkerEnd
from psgd.runtimes.mpi.shared_memory import TwoSlotWorker
from psgd.runtimes.mpi.world import World
from psgd.runtimes.outcome import failure


def work(world: World, link: WorkerEnd, worker: JobWorker, spec: Spec) -> None:
    index, times, began = spec.topology.worker_at(world.rank), spec.worker_times(world.rank), 0.0
    job_seconds, feed, streams, steps = times and times(index), spec.feed, spec.streams, spec.options.local_steps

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
    if isinstance(link, TwoSlotWorker) and isinstance(worker, Worker):  # any other works on the values in the host
        link.staging = worker.engine.staging
    compute, clock = link.carrying_on(slowed if job_seconds else worker.compute), time.perf_counter
    evaluate = link.carrying_on(lambda version: worker.evaluate(version))
    while True:
        try:
            kind, number, turn, _, _, first, end = link.receive()
        except EOFError:
            PROCESS.abort(1)  # the launcher reports the server's death, but under ULFM takes its status from here
        began = clock()
        try:
            if kind == COMPUTE:
                if feed.ahead:
                    feed.expect(range(turn * steps, (turn + 1) * steps), range(first * steps, end * steps))
                samples, loss = compute(number, turn, index)
                if streams and (news := streams.news(index)):
                    _reply_with(world, link, NEWS, news, 0.0)
                link.reply(RESULT, samples, loss, clock() - began)
            elif kind == EVALUATE:
                _reply_with(world, link, METRICS, evaluate(number), clock() - began)
            elif kind == SEEK and streams:
                streams.seek(index, world.receive(0))
            elif kind == STOP:
                link.read.fetch = None
                return
        except BaseException as error:
            _reply_with(world, link, FAILURE, failure(error, world.rank), 0.0)


def _reply_with(world: World, link: WorkerEnd, kind: int, value: Any, seconds: float) -> None:
    sent = world.post(0, value)
    link.reply(kind, 0, 0.0, seconds)
    wait_for(sent)
