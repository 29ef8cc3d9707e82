"""The server's side of a run, around its loop: the run folder, checkpoints, and the user's requests."""

import dataclasses
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from psgd.assembly.spec import Plan
from psgd.core.coordinator import DIVERGED, FAILED, INTERRUPTED, STOPPED, Coordinator, Workers
from psgd.core.limits import Interval
from psgd.errors import WriteFailed
from psgd.host import provenance
from psgd.options.parsing import parse_span
from psgd.runs import files
from psgd.runs.folder import RunFolder, fresh_path
from psgd.runs.writer import RunWriter, mark_ended
from psgd.runtimes.outcome import REFUSED, Outcome, failure
from psgd.runtimes.watcher import Progress, Watcher
from psgd.training.resuming import restore

TICK = 0.05  # seconds; Open MPI kills a rank a quarter of a second after Ctrl-C
_CHECKPOINTS_SHARE = 0.01  # of the time, under auto


def describe(plan: Plan) -> dict[str, Any]:
    """config.json, but for the ranks and the probe."""
    return {
        "problem": plan.name,
        "options": plan.options.record(),
        "samples": plan.objective.samples,
        "data": plan.objective.fingerprint(),
        "model": plan.layout.describe(),
        "structure": plan.objective.structure(),
        "settings": plan.objective.settings,
        "libraries": provenance.libraries(plan),
    }


class Recorder:
    """Opens the run folder, and on a resume restores the coordinator. `record` then runs a runtime's loop."""

    def __init__(self, plan: Plan, coordinator: Coordinator, config: dict[str, Any], watcher: Watcher) -> None:
        self._plan, self._coordinator, self._server, self._watcher = plan, coordinator, coordinator.server, watcher
        options = dataclasses.replace(plan.options, out=plan.options.out or fresh_path(plan.name))
        self._checkpointing = options.checkpoint_every != "never"
        self._by_cost = options.checkpoint_every == "auto"
        span = parse_span("1s" if self._by_cost else options.checkpoint_every)
        self._checkpoints = Interval(span, plan.budget.jobs_per_epoch)
        self._by_wall_clock = span.unit == "seconds"
        self._logged: Any = plan.stepper if plan.logs_optimizer else None  # a `TorchOptimizer`
        assert options.out is not None
        self._writer = RunWriter(RunFolder(options.out), options.resume)
        try:
            self._open(config | {"options": options.record()})
        except BaseException as error:
            if isinstance(error, WriteFailed):
                mark_ended(options.out, FAILED, str(error))
            self._writer.close()
            raise
        self._told_of: set[str] = set(getattr(plan.problem, "buffers", ()))
        self.decided = self._writer.ledger.append
        self.error: BaseException | None = None  # raised in this process, by the loop

    def record(self, workers: Workers, loop: Callable[[], Outcome | None]) -> Outcome:
        """Run `loop`, which returns a worker's failure if it meets one, and complete the folder however it ends."""
        coordinator, self._workers = self._coordinator, workers
        try:
            try:
                coordinator.begin(workers, self)
                self.tick(coordinator.train_seconds)
                failed = loop()
                self._finish_files(checkpoint=coordinator.status != DIVERGED)
            except BaseException as error:
                self.error, failed = error, failure(error, 0)
                self._save_what_is_left(error, failed)
            outcome = self._summarise(failed or Outcome(coordinator.status or FAILED, coordinator.reason))
        finally:
            coordinator.end()
            self._writer.close()
        self._watcher.ended(outcome)
        return outcome

    def evaluated(self, row: dict[str, float]) -> None:
        if self._plan.options.shuffling_momentum:
            row["min_grad_norm"] = min(self._writer.metrics.last.get("min_grad_norm", math.inf), row["grad_norm"])
        self._writer.metrics.append(row)
        if self._plan.shows_weights:
            self._plan.objective.unpack(self._workers.snapshot(int(row["version"])))
            self._watcher.snapshot(self._plan.objective.weights())
        self._watcher.evaluated(dict(row))
        if self._watcher.request == STOPPED:
            self._coordinator.stop(STOPPED)

    def updated(self, now: float) -> None:
        server = self._server
        if self._by_wall_clock or self._checkpoints.due(server.version, server.applied, 0):
            self._coordinator.notify_after_update = not self._by_wall_clock
            self._checkpoint()

    def tick(self, now: float) -> None:
        """The chores that need no haste. Call it every `TICK`, between the coordinator's other calls."""
        self._flush()
        self._report_progress()
        if self._watcher.request == INTERRUPTED:
            self._coordinator.halt(INTERRUPTED, "", now)
        elif self._watcher.request == STOPPED:
            self._coordinator.stop(STOPPED)
        if self._by_wall_clock:
            elapsed = time.monotonic() - self._began
            if elapsed >= self._affordable_at if self._by_cost else self._checkpoints.due(0, 0, elapsed):
                self._coordinator.notify_after_update = True

    def _open(self, config: dict[str, Any]) -> None:
        plan, writer, server = self._plan, self._writer, self._server
        if writer.saved:
            restore(plan, self._coordinator, writer.folder, writer.saved)
            writer.saved = None
        if self._checkpointing:
            server.check_state()
        if kept := writer.set_aside_later_weights(server.version):
            self._watcher.notice(f"resuming from update {server.version:,}; the later weights are kept as {kept.name}")
        writer.begin(config, server.version, plan.objective.weights(), plan.options.algorithm == "incon")
        if self._logged and self._logged.first_state:
            if not server.version:
                files.write_tree(writer.folder.initial_optimizer, self._logged.first_state)
            self._logged.first_state = None
        self._affordable_at = 0.0  # the first one tells the cost, and whether the state can be held
        self._checkpoints.due(server.version, server.applied, 0)
        self._coordinator.notify_after_update = self._checkpointing and not self._by_wall_clock
        self._began = time.monotonic()
        self._watcher.opened(str(writer.folder.path))
        if advice := plan.advice():
            self._watcher.notice(advice)

    def _tell_of_overwritten_buffers(self) -> None:
        names = [name for name in self._server.overwritten if name not in self._told_of]
        self._told_of.update(names)
        if names and (self._plan.options.workers > 1 or self._plan.options.delay):
            listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
            self._watcher.notice(
                f"each applied job overwrites the changing buffers {listed}; "
                'TorchProblem(buffers={name: "sum" or a decay}) merges them instead, and "last" confirms this'
            )

    def _flush(self) -> None:
        self._writer.ledger.flush()
        if self._logged:
            self._writer.log_optimizer(self._logged.log)

    def _report_progress(self) -> None:
        self._tell_of_overwritten_buffers()
        ledger = self._writer.ledger
        total = self._plan.budget.total_updates()
        self._watcher.progress(Progress(self._server.version, total, *ledger.recent, ledger.tally.max_delay))

    def _checkpoint(self) -> None:
        began = time.monotonic()
        self._workers.finish_writes()
        values = self._server.x.values
        if self._checkpointing and np.isfinite(values.min()) and np.isfinite(values.max()):
            self._flush()
            self._server.check_state()
            self._writer.checkpoint(self._coordinator.save_state())
        self._affordable_at = began - self._began + (time.monotonic() - began) / _CHECKPOINTS_SHARE

    def _finish_files(self, checkpoint: bool) -> None:
        self._flush()
        self._workers.finish_writes()
        self._plan.objective.unpack(self._server.evaluated_iterate())
        files.write_weights(self._writer.folder.model, self._plan.objective.weights())
        if checkpoint:
            self._checkpoint()
        self._report_progress()

    def _save_what_is_left(self, error: BaseException, failed: Outcome) -> None:
        """The state is fit for a checkpoint unless the error came within an update, a write, or just anywhere."""
        coordinator = self._coordinator
        is_healthy = coordinator.is_consistent and isinstance(error, Exception) and not isinstance(error, WriteFailed)
        is_healthy = is_healthy and coordinator.status != DIVERGED
        with suppress(Exception):  # most likely the first fault again, which is the one to report
            coordinator.halt(FAILED, failed.reason, self._workers.now())
            self._finish_files(checkpoint=is_healthy)

    def _summarise(self, outcome: Outcome) -> Outcome:
        coordinator, server, writer = self._coordinator, self._server, self._writer
        progress = {
            "updates": server.version,
            "epochs": server.applied / server.jobs_per_epoch,
            "train_seconds": coordinator.train_seconds,
        }
        status = FAILED if outcome.status == REFUSED else outcome.status
        try:
            summary = writer.summarise(status, outcome.reason, progress, coordinator.waited)
        except OSError as error:
            outcome = outcome if status == FAILED else failure(error, 0)
            mark_ended(str(writer.folder.path), FAILED, outcome.reason)
            return outcome
        state = self._logged.state_for_user() if self._plan.has_built_optimizer and not outcome.is_bad else None
        return outcome._replace(
            path=str(writer.folder.path), config=writer.config, summary=summary, optimizer_state=state
        )
