"""A run's course, from the first job to the last evaluation. Events in, actions out; no vector and no clock.

Each public method is an event, and returns the actions that follow from it, to be executed in order before the
next event. A runtime calls `begin`, and then `hand_out` and `arrived` in turn until the run is `done`.
"""

import math
from collections.abc import Callable
from typing import Any

from psgd.core.actions import COMPUTE, DISCARD, EVALUATE, READ, RECORD, REPORT, SAVE, TAKE, UPDATE, Action, LedgerRow
from psgd.core.dispatch import Dispatch
from psgd.core.job import APPLIED, DROPPED, LOST, Job
from psgd.core.limits import Budget, Interval
from psgd.core.scheduler import Scheduler
from psgd.core.streams import Bookmark, StreamBook
from psgd.core.time_sheet import TimeSheet

FINISHED, STOPPED, DIVERGED, INTERRUPTED, FAILED = "finished", "stopped", "diverged", "interrupted", "failed"


class Coordinator:
    def __init__(
        self,
        scheduler: Scheduler,
        budget: Budget,
        evaluations: Interval,
        checkpoints: Interval | None,
        lends_workers: bool,
        dispatch: Dispatch | None = None,
        streams: StreamBook | None = None,
    ) -> None:
        """Under `lends_workers` an evaluation occupies a worker, until the runtime reports it `returned`."""
        self._scheduler, self._budget, self._lends_workers = scheduler, budget, lends_workers
        self._evaluations, self._checkpoints = evaluations, checkpoints
        self.streams = streams
        self.status: str | None = None  # set once no more updates will be made
        self.reason = ""
        self.train_seconds = 0.0
        self.sheet, self._dispatch = TimeSheet(scheduler.workers), dispatch
        self.keeps_times = dispatch is not None  # so that `next_due` is worth asking
        self._last_round = -math.inf  # when every free worker was last offered a job
        self._applied = 0  # jobs in the updates made so far
        self._deadline = math.inf if budget.seconds is None else budget.seconds
        self._ending: str | None = None  # the status to end with at the fence
        self._open: list[LedgerRow] = []  # since the open update began; its jobs are applied only once it is made
        self._computing: Job | None = None
        self._rows: dict[int, dict[str, float]] = {}  # evaluations that are not yet reported, by version
        self._last_evaluated = -1
        self._closing = 0  # a version that is evaluated only as the last, which a longer run's rules would not see
        self._halted_at = 0.0
        self._wants_checkpoint = False

    @property
    def version(self) -> int:
        return self._scheduler.version

    @property
    def epochs(self) -> float:
        if self.streams:
            return float(self.streams.whole_epochs(self._unapplied_turns()))
        return float(self._applied / self._budget.jobs_per_epoch)

    @property
    def evaluating(self) -> bool:
        return bool(self._rows)

    @property
    def done(self) -> bool:
        if self.status is None:
            return False
        return self.status in (INTERRUPTED, FAILED) or (self._last_evaluated == self.version and not self._rows)

    @property
    def next_due(self) -> float:
        """When `hand_out` may have a job to start, although nothing has arrived."""
        return self._dispatch.next_due if self._dispatch and self.status is None else math.inf

    def begin(self) -> list[Action]:
        self.sheet.start(self.train_seconds)
        for interval in filter(None, (self._evaluations, self._checkpoints)):
            interval.due(self.version, self._applied, self.train_seconds)
        self._move_fence()
        return self._evaluate() if self._last_evaluated < 0 else []

    def hand_out(self, now: float, most: int = -1, visible: Callable[[int], int] | None = None) -> list[Action]:
        """Start a job on each worker that is free, or on `most`. `visible` is as in `Scheduler.start`."""
        scheduler, actions = self._scheduler, self.stop(FINISHED) if now >= self._deadline else []
        if self.status is not None:
            scheduler.reinstate()
            if (self._dispatch.has_idle_taker() if self._dispatch else scheduler.free) and (
                closing := self._evaluate() if not self.done else []
            ):
                self._closing = self.version
                actions += closing
            return actions
        sheet, dispatch = self.sheet, self._dispatch
        while most and (dispatch.has_taker(now) if dispatch else scheduler.free) and (job := scheduler.start(visible)):
            job.started, free_since = now, sheet.last_answers[job.worker]
            waited_for_link = dispatch and dispatch.started(job)
            if dispatch and dispatch.out[job.worker] > 1:
                sheet.pipelined += 1
            elif now > free_since:
                sheet.waited[job.worker] += now - free_since
                if waited_for_link:
                    sheet.traffic.seconds += now - free_since
                elif free_since <= self._last_round:
                    sheet.bound += now - free_since
            actions.append((READ, job))
            most -= 1
        if most:
            self._last_round = now
        return actions

    def arrived(self, job: Job, now: float) -> list[Action]:
        """A job that has no `samples` yet is asked for by COMPUTE, if and when it is needed."""
        job.arrived = self.sheet.last_answers[job.worker] = now
        self.sheet.computing += job.seconds
        if self._dispatch:
            self._dispatch.arrived(job)
        return self._apply(self._scheduler.arrive(job), now, [])

    def computed(self, job: Job, now: float) -> list[Action]:
        is_wanted, self._computing = self._computing is job, None
        if not is_wanted:  # the run was cut short meanwhile
            return []
        self._open.pop()
        return self._apply(job, now, [])

    def heard(self, worker: int, news: list[Bookmark]) -> None:
        """Of its stream, before the result of the job that read that far."""
        assert self.streams
        self.streams.hear(worker, news, self._unapplied_turns()[worker])
        self._scheduler.end_turns(worker, self.streams.jobs(worker))

    def lost(self, job: Job, now: float) -> list[Action]:
        """Its worker does not answer."""
        if self._dispatch:
            self._dispatch.fell_silent(job.worker)
        if job not in self._scheduler.undecided:
            return []
        self._scheduler.lose(job)
        row = job, self.version, LOST, now
        if self._open:
            self._open.append(row)
        return self._apply(self._scheduler.next_held(), now, [] if self._open else [(RECORD, [row])])

    def returned(self, slot: int, now: float, seconds: float = 0.0) -> None:
        """From an evaluation that took so many seconds."""
        worker = slot % self._scheduler.workers
        if self.status is None:
            self.sheet.last_answers[worker] = now
            self.sheet.evaluating += seconds
        self._scheduler.give_back(slot)
        if self._dispatch:
            self._dispatch.returned(worker)

    def evaluated(self, version: int, metrics: dict[str, float] | None) -> list[Action]:
        """`metrics` is None for an evaluation that was given up. Rows are reported in order of version."""
        if metrics is None:
            del self._rows[version]
            if self._last_evaluated == version:
                self._last_evaluated = -1
        else:
            self._rows[version].update(metrics)
        actions: list[Action] = []
        while self._rows and "loss" in self._rows[first := next(iter(self._rows))]:
            row = self._rows.pop(first)
            if not (is_finite := math.isfinite(row["loss"])):
                actions += self.halt(DIVERGED, f"the loss of version {first} is {row['loss']}", self.train_seconds)
            actions.append((REPORT, (row, is_finite and first not in (0, self._closing))))
        return actions

    def checkpoint_soon(self) -> None:
        """After the next update."""
        self._wants_checkpoint = True

    def stop(self, status: str) -> list[Action]:
        """Start no new job, and end once those under way are applied."""
        actions: list[Action] = []
        if self.status is None and self._ending is None:
            self._ending = status
            self._scheduler.wind_down()
            if self._computing is None and self._scheduler.update_ready:
                self._update(self.train_seconds, actions)
            elif self._computing is None and self._scheduler.drained:
                self.status = status
        return actions

    def halt(self, status: str, reason: str, now: float) -> list[Action]:
        """End now. The open update is given up, so that a resume makes it whole."""
        if self.status in (DIVERGED, INTERRUPTED, FAILED) and status == DIVERGED:
            return []
        if self.status == DIVERGED and status == INTERRUPTED:  # only the last evaluation is cut short
            self._rows.clear()
            self._last_evaluated = self.version
            return []
        self.status, self.reason, self._halted_at, self._computing = status, reason, now, None
        scheduler, opened, self._open = self._scheduler, self._open, []
        scheduler.abandon([job for job, _, outcome, _ in opened if outcome == APPLIED])
        rows = [(job, version, LOST if outcome == APPLIED else outcome, when) for job, version, outcome, when in opened]
        for job in list(scheduler.undecided):
            if not math.isnan(job.arrived):
                scheduler.give_back(job.slot)
            scheduler.lose(job)
            rows.append((job, self.version, LOST, now))
        return [(DISCARD, None), (RECORD, rows)]

    def save_state(self) -> dict[str, Any]:
        """Valid between updates."""
        return {
            "scheduler": self._scheduler.save_state(),
            "seconds": max(self.train_seconds, self._halted_at),  # no earlier than the ledger's last row
            **self.sheet.save_state(),
            # An evaluation that is still out is made again after a resume.
            "last_evaluated": -1 if self._rows else self._last_evaluated,
        } | ({"streams": self.streams.save_state(self._unapplied_turns())} if self.streams else {})

    def load_state(self, state: dict[str, Any]) -> None:
        self._scheduler.load_state(jobs := state["scheduler"])
        self._applied = jobs["next"] - len(jobs["unapplied"])
        self.train_seconds, self._last_evaluated = state["seconds"], state["last_evaluated"]
        self.sheet.load_state(state)
        if self.streams:
            self.streams.load_state(state["streams"])
            for worker in range(self._scheduler.workers):
                self._scheduler.end_turns(worker, self.streams.jobs(worker))

    def _unapplied_turns(self) -> list[int]:
        return self._scheduler.first_unapplied_turns([job for job, *_ in self._open])

    def _apply(self, job: Job | None, now: float, actions: list[Action]) -> list[Action]:
        """`job` has joined the open update, and held ones may follow."""
        scheduler = self._scheduler
        while job is not None:
            if job.samples and math.isnan(job.loss):
                self._open.append((job, scheduler.version, DROPPED, now))
                reason = f"job {job.number} gave a loss or a gradient that is not finite"
                return actions + self.halt(DIVERGED, reason, now)
            self._open.append((job, scheduler.version, APPLIED, now))
            if not job.samples:
                self._computing = job
                actions.append((COMPUTE, job))
                break
            actions.append((TAKE, job))
            if scheduler.filled == scheduler.aggregate or scheduler.update_ready:
                self._update(now, actions)
            job = scheduler.next_held()
        return actions

    def _update(self, now: float, actions: list[Action]) -> None:
        scheduler, rows, self._open = self._scheduler, self._open, []
        self._applied += scheduler.filled
        self.train_seconds = now
        for late in scheduler.advance():
            rows.append((late, scheduler.version, DROPPED, now))
        actions.append((UPDATE, rows))
        # A round that lacks a stream is short, and so moves the fence of `updates`.
        if not scheduler.undecided and (scheduler.drained or (self.streams and not self._ending)):
            self._move_fence()
        if self._evaluations.due(scheduler.version, self._applied, now) and scheduler.free:
            actions += self._evaluate()
        if self._wants_checkpoint or (
            self._checkpoints and self._checkpoints.due(scheduler.version, self._applied, now)
        ):
            self._wants_checkpoint = False
            actions.append((SAVE, self.save_state()))

    def _move_fence(self) -> None:
        fence = self._budget.fence(self.version, self._applied)
        if fence <= self._applied or self._scheduler.is_exhausted:
            self.status = FINISHED
        elif self._ending:
            self.status = self._ending
        else:
            self._scheduler.move_fence(fence)

    def _evaluate(self) -> list[Action]:
        if self._last_evaluated == (version := self.version):
            return []
        self._last_evaluated = version
        self._rows[version] = {"version": version, "epoch": self.epochs, "seconds": self.train_seconds}
        slot = self._scheduler.borrow_slot() if self._lends_workers else None
        if self._dispatch and slot is not None:
            self._dispatch.lent(slot)
        return [(EVALUATE, (version, slot))]
