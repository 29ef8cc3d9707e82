"""The server's life during a run: hand out jobs, collect results, and in the end dismiss the workers."""

import time
from typing import Any

from psgd.assembly.spec import Plan
from psgd.core.coordinator import FAILED, FINISHED, STOPPED, Coordinator
from psgd.runtimes.mpi.process import PROCESS
from psgd.runtimes.mpi.protocol import FAILURE, FIGURES, STOP, WRITTEN, ServerEnd
from psgd.runtimes.mpi.remote_workers import Hogwild, InconsistentReads, RemoteWorkers
from psgd.runtimes.mpi.world import GRACE, World
from psgd.runtimes.outcome import Outcome, failure
from psgd.runtimes.watcher import Watcher
from psgd.training.recorder import TICK, Recorder

_LAST_CHANCE = 4  # further deadlines that a run waits, when only silent workers could move it on


def serve(
    world: World,
    link: ServerEnd,
    plan: Plan,
    coordinator: Coordinator,
    config: dict[str, Any],
    watcher: Watcher,
) -> Outcome:
    reads = {"hogwild": Hogwild, "incon": InconsistentReads}.get(plan.options.algorithm, RemoteWorkers)
    workers = reads(world, link, plan, coordinator)
    try:
        recorder = Recorder(plan, coordinator, config, watcher)
    except BaseException as error:
        outcome = failure(error, 0)
    else:
        outcome = recorder.record(workers, lambda: _loop(coordinator, workers, recorder, watcher))
    PROCESS.absent |= _dismiss(world, link, workers, in_haste=outcome.status not in (FINISHED, STOPPED))
    return outcome


def _loop(coordinator: Coordinator, workers: RemoteWorkers, recorder: Recorder, watcher: Watcher) -> Outcome | None:
    """Returns the failure that ended the run, if one did."""
    # The first evaluation comes before the clock starts, so that all workers start level.
    while coordinator.evaluating and not coordinator.done and not workers.failure:
        workers.collect(TICK)
        recorder.tick(coordinator.train_seconds)
        _look_for_silence(workers, watcher)
    workers.start_clock()
    next_tick = 0.0
    while not workers.failure:
        now = workers.now()
        if now >= next_tick:
            next_tick = now + TICK
            recorder.tick(now)
            _look_for_silence(workers, watcher)
        more = coordinator.hand_out(now)
        if coordinator.status and coordinator.done:
            return None
        workers.collect(0 if more else TICK)
    coordinator.halt(FAILED, workers.failure.reason, workers.now())
    return workers.failure


def _look_for_silence(workers: RemoteWorkers, watcher: Watcher) -> None:
    now = workers.now()
    for worker in workers.give_up_on_overdue(now):
        watcher.notice(f"rank {worker + 1} does not answer; the run goes on without it until it does")
    if workers.busy.keys() <= workers.overdue.keys() and (silent := workers.silent()):
        since = max([workers.last_heard, *workers.overdue.values()])
        if now - since > _LAST_CHANCE * max(map(workers.deadlines.for_job, silent)):
            ranks = ", ".join(f"rank {worker + 1}" for worker in silent)
            workers.failure = Outcome(FAILED, f"no answer from {ranks}, and no other worker can take over")


def _dismiss(world: World, link: ServerEnd, workers: RemoteWorkers, in_haste: bool) -> set[int]:
    """Stop the workers, and discard what they still send. Returns the ranks that do not answer in time."""
    for worker in link.reads:
        link.send(worker, STOP)
    # After a good run a slow worker may finish its dropped job, so that the script can go on with all ranks.
    patience = {
        worker: GRACE if in_haste or worker in workers.overdue else workers.deadlines.for_job(worker)
        for worker in workers.busy
    }
    began = time.monotonic()
    while patience and time.monotonic() - began < max(patience.values()):
        for worker, kind, _, _ in link.receive(TICK):
            if kind in (FIGURES, FAILURE):
                world.receive(worker + 1)
            if kind != WRITTEN:
                patience.pop(worker, None)
    return {worker + 1 for worker in patience}
