"""A worker's life during a run: take an order, answer it."""

import time
from collections.abc import Iterator
from typing import Any

from psgd.runtimes.mpi.patience import wait_for
from psgd.runtimes.mpi.process import PROCESS
from psgd.runtimes.mpi.protocol import (
    COMPUTE,
    EVALUATE,
    FAILURE,
    METRICS,
    RESULT,
    STOP,
    WorkerEnd,
)
from psgd.runtimes.mpi.world import World
from psgd.runtimes.outcome import failure


def work(world: World, link: WorkerEnd, worker: Any, index: int, job_seconds: Iterator[float] | None) -> None:
    """`worker` is a `Worker` or an `EpochWorker`, and `index` its number."""
    while True:
        try:
            kind, number, turn, _ = link.receive()
        except EOFError:
            PROCESS.abort(1)  # the launcher reports the server's death, but under ULFM takes its status from here
        try:
            if kind == COMPUTE:
                finish = job_seconds and time.monotonic() + next(job_seconds)
                samples, loss = worker.compute(number, turn, index)
                if finish:
                    time.sleep(max(0.0, finish - time.monotonic()))
                link.reply(RESULT, samples, loss)
            elif kind == EVALUATE:
                _reply_with(world, link, METRICS, worker.evaluate(number))
            elif kind == STOP:
                return
        except BaseException as error:
            _reply_with(world, link, FAILURE, failure(error, world.rank))


def _reply_with(world: World, link: WorkerEnd, kind: int, value: Any) -> None:
    sent = world.post(0, value)
    link.reply(kind, 0, 0.0)
    wait_for(sent)
