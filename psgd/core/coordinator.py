"""Joins the scheduler's decisions to the server's updates, from the first job to the last evaluation.

A runtime calls `hand_out` and `arrive` in turn until the run is `done`, and tells the time with each call.
"""

import math
from typing import Any, Protocol

from psgd.core.job import APPLIED, DROPPED, LOST, Job
from psgd.core.layout import Vector
from psgd.core.limits import Budget, Interval
from psgd.core.scheduler import Scheduler
from psgd.core.server import Server

FINISHED, STOPPED, DIVERGED, INTERRUPTED, FAILED = "finished", "stopped", "diverged", "interrupted", "failed"


class Workers(Protocol):
    """A runtime's workers, as the server sees them."""

    def send(self, job: Job) -> None:
        """Let the job's worker read the iterate and start."""

    def fetch(self, job: Job) -> tuple[Vector, Vector]:
        """An arrived job's result and its read. By now its `samples` and `loss` are set."""

    def evaluate(self, version: int) -> None:
        """Measure the iterate as it is now. The answer, at once or later, is a call of `evaluated`."""

    def snapshot(self, version: int) -> Vector:
        """The iterate of the evaluation that is being reported. Kept only for a run with a callback."""

    def now(self) -> float:
        """The run's clock."""

    def finish_writes(self) -> None:
        """Return once the iterate holds every update, where workers write to it themselves."""


class Journal(Protocol):
    def decided(self, job: Job, version: int, outcome: str, now: float) -> None: ...

    def evaluated(self, row: dict[str, float]) -> None: ...

    def updated(self, now: float) -> None:
        """Called after an update, when `Coordinator.notify_after_update` asks for it."""


class Coordinator:
    def __init__(self, scheduler: Scheduler, server: Server, budget: Budget, evaluations: Interval) -> None:
        self.scheduler, self.server, self.budget = scheduler, server, budget
        self.status: str | None = None  # set once no more updates will be made
        self.reason = ""
        self.train_seconds = 0.0
        self.waited = [0.0] * scheduler.workers
        self.notify_after_update = False
        self._evaluations = evaluations
        self._deadline = math.inf if budget.seconds is None else budget.seconds
        self._ending: str | None = None  # the status to end with at the fence
        self._free_since = [0.0] * scheduler.workers
        self._rows: dict[int, dict[str, float]] = {}  # evaluations that are not yet reported, by version
        self._last_evaluated = -1
        self._halted_at = 0.0
        # The ledger's rows since the open update began. Its jobs are applied only once it is made.
        self._pending: list[tuple[Job, int, str, float]] = []
        self.is_consistent = True  # False after an error in the midst of an update

    @property
    def evaluating(self) -> bool:
        return bool(self._rows)

    @property
    def done(self) -> bool:
        if self.status is None:
            return False
        if self.status in (INTERRUPTED, FAILED):
            return True
        return self._last_evaluated == self.server.version and not self._rows

    def begin(self, workers: Workers, journal: Journal) -> None:
        self._workers, self._journal = workers, journal
        self._free_since = [self.train_seconds] * self.scheduler.workers
        self._evaluations.due(self.server.version, self.server.applied, self.train_seconds)
        self._move_fence()
        if self._last_evaluated < 0:
            self._evaluate()

    def end(self) -> None:
        """Let go of the runtime, which refers back to this, so that its vectors are freed at once."""
        del self._workers, self._journal
        self.scheduler.visible, self.server.stepper = None, self.server.rule

    def hand_out(self, now: float, most: int = 0) -> bool:
        """Start a job on each worker that is free now, or on `most`. Returns whether more might start at once."""
        if now >= self._deadline:
            self.stop(FINISHED)
        scheduler = self.scheduler
        # Counted first, since results may arrive within `send`, and the runtime has chores of its own.
        left = most or len(scheduler.free)
        while left and self.status is None:
            job = scheduler.start()
            if job is None:
                return False
            job.started = now
            if now > self._free_since[job.worker]:
                self.waited[job.worker] += now - self._free_since[job.worker]
            self._workers.send(job)
            left -= 1
        if self.status is None:
            return bool(scheduler.free)
        if not self.done and scheduler.free:
            self._evaluate()
        return False

    def arrive(self, job: Job, now: float) -> None:
        job.arrived = self._free_since[job.worker] = now
        self._apply(self.scheduler.arrive(job), now)

    def lose(self, job: Job, now: float) -> None:
        """Give up on a job whose worker does not answer."""
        if self.scheduler.undecided.get(job.worker) is job:
            self.scheduler.lose(job)
            self._decided(job, self.server.version, LOST, now)
            self._apply(self.scheduler.next_held(), now)

    def give_back(self, worker: int, now: float) -> None:
        """A worker that was borrowed for an evaluation is free again."""
        self._free_since[worker] = max(now, self._free_since[worker])
        self.scheduler.give_back(worker)

    def evaluated(self, version: int, figures: dict[str, float] | None) -> None:
        """`figures` is None for an evaluation that was given up. Rows are reported in order of version."""
        if figures is None:
            del self._rows[version]
            if self._last_evaluated == version:
                self._last_evaluated = -1
        else:
            self._rows[version].update(figures)
        while self._rows and "loss" in self._rows[first := next(iter(self._rows))]:
            row = self._rows.pop(first)
            if not math.isfinite(row["loss"]):
                self.halt(DIVERGED, f"the loss of version {first} is {row['loss']}", self.train_seconds)
            elif first > 0:
                self.server.observe(row)
            self._journal.evaluated(row)

    def stop(self, status: str) -> None:
        """Start no new job, and end once those under way are applied."""
        if self.status is None and self._ending is None:
            self._ending = status
            self.scheduler.wind_down()
            if self.scheduler.update_ready:
                self._update(self.train_seconds)
            elif self.scheduler.drained:
                self.status = status

    def halt(self, status: str, reason: str, now: float) -> None:
        """End now. The open update is given up, so that a resume makes it whole."""
        if self.status in (DIVERGED, INTERRUPTED, FAILED) and status == DIVERGED:
            return
        if self.status == DIVERGED and status == INTERRUPTED:  # only the last evaluation is cut short
            self._rows.clear()
            self._last_evaluated = self.server.version
            return
        self.status, self.reason, self._halted_at = status, reason, now
        pending, self._pending = self._pending, []
        self.scheduler.abandon([job for job, _, outcome, _ in pending if outcome == APPLIED])
        self.server.discard_open_update()
        for job, version, outcome, when in pending:
            self._decided(job, version, LOST if outcome == APPLIED else outcome, when)
        for job in list(self.scheduler.undecided.values()):
            if not math.isnan(job.arrived):
                self.scheduler.give_back(job.worker)
            self.scheduler.lose(job)
            self._decided(job, self.server.version, LOST, now)

    def save_state(self) -> dict[str, Any]:
        """Valid between updates."""
        return {
            "scheduler": self.scheduler.save_state(),
            "server": self.server.save_state(),
            "seconds": max(self.train_seconds, self._halted_at),  # no earlier than the ledger's last row
            "waited": self.waited,
            # An evaluation that is still out is made again after a resume.
            "last_evaluated": -1 if self._rows else self._last_evaluated,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state(state["scheduler"])
        self.server.load_state(state["server"])
        self.train_seconds, self._last_evaluated = state["seconds"], state["last_evaluated"]
        self.waited[: len(state["waited"])] = state["waited"]

    def _decided(self, job: Job, version: int, outcome: str, now: float) -> None:
        if self._pending:
            self._pending.append((job, version, outcome, now))
        else:
            self._journal.decided(job, version, outcome, now)

    def _apply(self, job: Job | None, now: float) -> None:
        scheduler, server = self.scheduler, self.server
        while job is not None:
            self._pending.append((job, server.version, APPLIED, now))
            result, read = self._workers.fetch(job)
            if math.isnan(job.loss):
                self._pending[-1] = job, server.version, DROPPED, now
                self.halt(DIVERGED, f"job {job.number} gave a loss or a gradient that is not finite", now)
                return
            self.is_consistent = False
            server.take(job, result, read)
            self.is_consistent = True
            if scheduler.filled == scheduler.aggregate or scheduler.update_ready:
                self._update(now)
            job = scheduler.next_held()

    def _update(self, now: float) -> None:
        scheduler, server = self.scheduler, self.server
        self.is_consistent = False
        server.update()
        self.train_seconds = now
        pending, self._pending = self._pending, []
        for row in pending:
            self._journal.decided(*row)
        for late in scheduler.advance():
            self._decided(late, server.version, DROPPED, now)
        self.is_consistent = True
        if self.status is not None:
            return
        if not scheduler.undecided and scheduler.drained:
            self._move_fence()
        if self._evaluations.due(server.version, server.applied, now) and scheduler.free:
            self._evaluate()
        if self.notify_after_update:
            self._journal.updated(now)

    def _move_fence(self) -> None:
        fence = self.budget.fence(self.server.version, self.server.applied)
        if fence <= self.server.applied:
            self.status = FINISHED
        elif self._ending:
            self.status = self._ending
        else:
            self.scheduler.move_fence(fence)

    def _evaluate(self) -> None:
        server = self.server
        if self._last_evaluated == server.version:
            return
        self._last_evaluated = server.version
        self._rows[server.version] = {
            "version": server.version,
            "epoch": server.applied / server.jobs_per_epoch,
            "seconds": self.train_seconds,
            "lr": server.stepper.effective_lr(server.lr),
            **server.figures(),
        }
        self._workers.evaluate(server.version)
