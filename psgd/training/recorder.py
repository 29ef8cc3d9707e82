"""The server's side of a run, around its loop: the run folder, checkpoints, and the user's requests."""

import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from psgd.assembly.builders import build_coordinator
from psgd.assembly.spec import Spec
from psgd.core.actions import Action, Executor, Journal
from psgd.core.coordinator import DIVERGED, FAILED, INTERRUPTED, STOPPED
from psgd.core.server import Server
from psgd.core.table_server import executor_for
from psgd.core.time_sheet import Links
from psgd.errors import WriteFailed
from psgd.host.chore import Chore
from psgd.options.parsing import parse_goal, parse_span
from psgd.runs import files, first_weights
from psgd.runs.best import BestWeights
from psgd.runs.folder import RunFolder, fresh_path
from psgd.runs.ledger import BLOCKS, SHARE
from psgd.runs.writer import RunWriter, mark_ended
from psgd.runtimes.outcome import REFUSED, Outcome, failure
from psgd.runtimes.runtime import Runtime
from psgd.runtimes.watcher import Progress, Watcher
from psgd.training.resuming import restore_server

_CHECKPOINTS_SHARE = 0.01  # of the time, under auto
_NEGLIGIBLE = 0.05  # seconds; a first checkpoint that is as quick comes at once


class Recorder(Journal):
    """Opens the run folder, and on a resume restores the server and the `coordinator`. `record` then makes the run."""

    def __init__(self, spec: Spec, server: Server, config: dict[str, Any], watcher: Watcher, links: Links) -> None:
        self._spec, self._server, self._watcher = spec, server, watcher
        self.coordinator = build_coordinator(spec, links)
        if spec.options.checkpoint_every != "never":
            server.check_state()
        began, self._found_folder = time.monotonic(), os.path.exists(spec.options.out or "")
        out = spec.options.out or fresh_path(spec.name)
        self._logged: Any = server.stepper if spec.options.logs_optimizer else None  # a `TorchOptimizer`
        self._writer = RunWriter(RunFolder(out), spec.options.resume)
        try:
            self._open(config | {"options": config["options"] | {"out": out}})
        except BaseException as error:
            if isinstance(error, WriteFailed):
                mark_ended(out, FAILED, str(error))
            self._writer.close()
            raise
        self._told_of: set[str] = set(getattr(spec.problem, "buffers", ()))
        cost = time.monotonic() - began  # of reading or writing the weights once
        self._checkpoints = _checkpoints_by_clock(spec.options.checkpoint_every)
        self._checkpoints.took(cost * (cost > _NEGLIGIBLE))
        self.decided = self._writer.ledger.append  # type: ignore[method-assign]
        self.error: BaseException | None = None  # raised in this process, during the run

    @contextmanager
    def abandoned_on_error(self) -> Iterator[None]:
        """Around whatever may fail before `record`, so that the folder neither stays claimed nor seems to run."""
        try:
            yield
        except BaseException as error:
            failed = failure(error, 0)
            mark_ended(str(self._writer.folder.path), _in_folder(failed.status), failed.reason)
            self._writer.close()
            raise

    def describe_again(self, **parts: Any) -> None:
        """Before `record`: amend config.json."""
        self._writer.config |= parts
        files.write_json(self._writer.folder.config, self._writer.config, durable=True)

    def record(self, runtime: Runtime) -> Outcome:
        """Make the run, and complete the folder however it ends."""
        coordinator, self._runtime = self.coordinator, runtime
        executor = executor_for(self._server, bool(self._spec.layout.tables), runtime, self)
        try:
            try:
                failed = runtime.run(executor.execute, self._tick)
                self._finish_files(checkpoint=coordinator.status != DIVERGED)
            except BaseException as error:
                self.error, failed = error, failure(error, 0)
                self._save_what_is_left(executor, error, failed)
            outcome = failed or Outcome(coordinator.status or FAILED, coordinator.reason)
            if outcome.status == REFUSED and self._holds_nothing():  # or the mended command would find it in its way
                self._writer.folder.remove(keeps_folder=self._found_folder)
            else:
                outcome = self._summarise(outcome)
        finally:
            self._writer.close()
        self._watcher.ended(outcome)
        return outcome

    def evaluated(self, row: dict[str, float]) -> Iterable[Action]:
        if self._spec.options.shuffling_momentum:
            row["min_grad_norm"] = min(self._writer.metrics.last.get("min_grad_norm", math.inf), row["grad_norm"])
        if self._best:
            self._best.check(row)
        self._writer.metrics.append(row)
        if self._spec.shows_weights or self._best:
            self._show_weights(row)
        self._watcher.evaluated({name: row[name] for name in self._writer.metrics.columns if name in row})
        return self.coordinator.stop(STOPPED) if self._watcher.request == STOPPED else ()

    def save(self, state: dict[str, Any]) -> None:
        began = time.monotonic()
        self._runtime.finish_writes()
        if self._server.is_finite():
            self._flush()
            self._server.check_state()
            self._writer.checkpoint(state | {"server": self._server.save_state()})
            if self._best:
                self._best.settle()
        self._checkpoints.took(time.monotonic() - began)

    def _holds_nothing(self) -> bool:
        """Whether this is a new run that did not get past its first evaluation."""
        return not (self._writer.earlier_config or self._writer.metrics.rows or self._server.version)

    def _show_weights(self, row: dict[str, float]) -> None:
        state, version = self._spec.objective.state, int(row["version"])
        state.unpack(self._runtime.snapshot(version))
        if self._best:
            self._best.offer(row, lambda: state.weights(self._server.table_weights(version)))
        if self._spec.shows_weights:
            tables = self._server.table_weights(version)
            if self._watcher.has_the_model:
                state.load_tables(tables)
            self._watcher.snapshot(state.weights(tables))

    def _tick(self, now: float) -> Iterable[Action]:
        self._flush()
        self._report_progress()
        if self._checkpoints.is_due():
            self.coordinator.checkpoint_soon()
        if self._watcher.request == INTERRUPTED:
            return self.coordinator.halt(INTERRUPTED, "", now)
        return self.coordinator.stop(STOPPED) if self._watcher.request == STOPPED else ()

    def _open(self, config: dict[str, Any]) -> None:
        spec, options, writer, server = self._spec, self._spec.options, self._writer, self._server
        if writer.saved:
            restore_server(spec, server, writer.folder, writer.saved)
            self.coordinator.load_state(writer.saved)
            writer.saved = None
            if streams := self.coordinator.streams:
                files.write_tree(writer.folder.bookmarks(server.version), streams.resumed, durable=True)
        elif self._logged and spec.layout.tables and writer.earlier_config and writer.folder.initial_optimizer.exists():
            self._logged.start_from(files.read_tree(writer.folder.initial_optimizer))
        if writer.earlier_config:
            first_weights.make_whole(writer.folder)
        if kept := writer.set_aside_later_weights(server.version):
            self._watcher.notice(f"resuming from update {server.version:,}; the later weights are kept as {kept.name}")
        columns = [SHARE] * bool(options.rule and options.format_version > 1) + [BLOCKS] * bool(spec.blocks)
        weights = {} if writer.earlier_config else spec.objective.state.weights(server.table_weights())
        writer.begin(config, server.version, weights, columns)
        if self._logged and not server.version and (first := self._logged.take_first_state()):
            files.write_tree(writer.folder.initial_optimizer, first)
        self._best = (
            BestWeights(writer.folder, parse_goal(options.keep_best), server.version) if options.keep_best else None
        )
        self._watcher.opened(str(writer.folder.path))
        waits = options.max_delay is not None and options.on_stale == "wait" and not options.delay
        if waits and (busy := ((options.max_delay or 0) + 1) * options.aggregate) < options.workers:
            self._watcher.notice(
                f"with --max-delay {options.max_delay}, at most {busy} of the {options.workers} workers can be busy"
            )

    def _tell_of_overwritten_buffers(self) -> None:
        names = [name for name in self._server.overwritten if name not in self._told_of]
        self._told_of.update(names)
        if names and (self._spec.options.workers > 1 or self._spec.options.delay):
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
        total = self._spec.budget.total_updates()
        self._watcher.progress(Progress(self._server.version, total, *ledger.recent, ledger.tally.max_delay))

    def _finish_files(self, checkpoint: bool) -> None:
        state, folder = self._spec.objective.state, self._writer.folder
        self._flush()
        self._runtime.finish_writes()
        if averaged := self._server.averaged_iterate():
            state.unpack(averaged)
            files.write_weights(folder.ema, state.weights())
        state.unpack(self._server.evaluated_iterate())
        files.write_weights(folder.model, last := state.weights(self._server.table_weights()))
        if checkpoint and self._spec.options.checkpoint_every != "never":
            self.save(self.coordinator.save_state())
        if self._best:
            self._best.settle(has_checkpoint=False)
        if self._spec.options.format_version > 1:
            first_weights.leave_out(
                folder, [name for name, role in state.structure().items() if role == "frozen"], last
            )
        self._report_progress()

    def _save_what_is_left(self, executor: Executor, error: BaseException, failed: Outcome) -> None:
        """The state is fit for a checkpoint unless the error came within an update, a write, or just anywhere."""
        coordinator = self.coordinator
        is_in_step = not executor.failed_in_update and coordinator.version == self._server.version
        is_orderly = isinstance(error, Exception) and not isinstance(error, WriteFailed)
        is_healthy = is_in_step and is_orderly and coordinator.status != DIVERGED
        with suppress(Exception):  # most likely the first fault again, which is the one to report
            executor.execute(coordinator.halt(FAILED, failed.reason, self._runtime.now()))
            self._finish_files(checkpoint=is_healthy)

    def _summarise(self, outcome: Outcome) -> Outcome:
        coordinator, server, writer = self.coordinator, self._server, self._writer
        progress = {
            "updates": server.version,
            "epochs": coordinator.epochs if coordinator.streams else float(server.applied / server.jobs_per_epoch),
            "train_seconds": coordinator.train_seconds,
        }
        options = self._spec.options
        totals = {} if options.delay or options.row.is_serial else coordinator.sheet.totals()
        totals |= self._best.figures if self._best else {}
        status = _in_folder(outcome.status)
        try:
            summary = writer.summarise(status, outcome.reason, progress, coordinator.sheet.waited, totals)
        except OSError as error:
            outcome = outcome if status == FAILED else failure(error, 0)
            mark_ended(str(writer.folder.path), FAILED, outcome.reason)
            return outcome
        state = self._logged.state_for_user() if self._spec.options.has_built_optimizer and not outcome.is_bad else None
        return outcome._replace(
            path=str(writer.folder.path), config=writer.config, summary=summary, optimizer_state=state
        )


def _checkpoints_by_clock(every: str) -> Chore:
    """Those that are due by updates are the coordinator's."""
    if every == "auto":
        return Chore(_CHECKPOINTS_SHARE)
    length, unit = parse_span(every)
    return Chore(share=1.0, period=length if unit == "seconds" else math.inf)


def _in_folder(status: str) -> str:
    return FAILED if status == REFUSED else status
