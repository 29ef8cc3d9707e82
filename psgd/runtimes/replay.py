"""Making a run's updates again in one process, by the actions that its ledger implies."""

import array
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from psgd.assembly.builders import build_server
from psgd.assembly.spec import Spec
from psgd.core.actions import COMPUTE, READ, RECORD, TAKE, UPDATE, Action, Journal
from psgd.core.job import APPLIED, LOST, Job
from psgd.core.layout import Vector
from psgd.core.objective import EAGER, Weights
from psgd.core.server import Server
from psgd.core.streams import Bookmark
from psgd.core.table_server import executor_for
from psgd.host.threads import Threads
from psgd.runs.files import read_tree
from psgd.runs.ledger import BLOCKS, FORMATS, read_in_parts
from psgd.runs.logs import read_json_lines
from psgd.runs.run import Run
from psgd.runtimes.in_process import LocalWorker


class BrokenLedger(Exception):
    """The rows are not those of any run."""


class Replay:
    """`specs` has one for each stage: the part of a run between two resumes."""

    def __init__(self, run: Run, specs: list[Spec]) -> None:
        self._run, self._specs = run, specs
        self.first_different_job: int | None = None
        self.obstacles: dict[str, None] = {}  # to equal bits
        self.averaged: Weights = {}  # under `ema`, once `weights` has run

    def weights(self) -> Weights:
        """The problem's own weights are as they were afterwards."""
        state, server = self._specs[-1].objective.state, None
        stream, own = _actions(self._run.folder.ledger, self._specs[-1]), state.copy_of_weights()
        try:
            state.load(self._run.weights_like(own, initial=True))
            for stage, spec in zip(self._run.stages, self._specs, strict=True):
                server = self._server(spec, server)
                self._local, self._ranks, self._topology = (
                    LocalWorker(spec, server, self._optimizer_log()),
                    stage["ranks"],
                    spec.topology,
                )
                self._copying = ("messages", *["shared memory"] * (spec.options.pipeline == "on"))
                executor = executor_for(server, bool(spec.layout.tables), self, Journal())
                length = stage["until_version"] - server.version if "until_version" in stage else None
                with self._local.working(), Threads().restored() as self._threads:
                    if spec.streams and server.version:
                        for shard, mark in enumerate(read_tree(self._run.folder.bookmarks(server.version))):
                            spec.streams.seek(shard, Bookmark(*mark))
                    for actions in itertools.islice(stream, length):
                        executor.execute(actions)
            assert server is not None
            if averaged := server.averaged_iterate():
                state.unpack(averaged)
                self.averaged = state.copy_of_weights()
            state.unpack(server.evaluated_iterate())
            return state.copy_of_weights(server.table_weights())
        finally:
            state.load(own)

    def read(self, job: Job) -> None:
        self._local.read(job)

    def compute(self, job: Job) -> None:
        recorded, rank = job.loss, min(self._topology.rank_of(job.worker), len(self._ranks) - 1)  # a simulation has one
        self._threads.use(self._ranks[rank]["threads"])
        if why := self._local.worker.engine.choose(kind := self._ranks[rank].get("engine", EAGER), is_proven=True).why:
            self.obstacles[f"the run's graph was {kind}, which is not possible here ({why}), so try --rtol"] = None
        self._local.compute(job, reads_a_copy=self._ranks[rank].get("transport") in self._copying)
        self._threads.use(self._ranks[0]["threads"])
        if self.first_different_job is None and _as_written(job.loss) != _as_written(recorded):
            self.first_different_job = job.number

    def vectors(self, job: Job) -> tuple[Vector, Vector]:
        return self._local.vectors

    def evaluate(self, version: int, slot: int | None) -> None:
        raise AssertionError("a ledger has no evaluations")

    def _optimizer_log(self) -> Iterator[Any] | None:
        path = self._run.folder.optimizer_log
        return read_json_lines(path) if path.exists() else None

    def _server(self, spec: Spec, earlier: Server | None) -> Server:
        folder, state = self._run.folder, earlier and earlier.save_state()
        server = build_server(spec, optimizer_log=self._optimizer_log())
        if state:
            server.load_state(state)
        elif folder.initial_optimizer.exists():
            server.stepper.load_state(read_tree(folder.initial_optimizer))
        return server


def _actions(ledger: Path, spec: Spec) -> Iterator[list[Action]]:
    """Each version's reads, and then its update. The ledger is read only as far ahead as the longest delay."""
    turn_of, last_reader = _turns(ledger, spec), array.array("q")  # by version, the last update that needs it
    for at, jobs in enumerate(_updates(ledger, spec, turn_of)):
        last_reader.append(at)
        for version in itertools.chain(*map(_reads, jobs)):
            last_reader[version] = at
    updates = _updates(ledger, spec, turn_of)
    ahead: deque[list[Job]] = deque()
    reads: defaultdict[int, list[Action]] = defaultdict(list)
    in_vain = _reads_in_vain(ledger) if spec.change_codec else lambda version: ()
    for version, last in enumerate(last_reader):
        while version + len(ahead) <= last:
            ahead.append(jobs := next(updates))
            for job in jobs:
                job.snapshots = []
                for read in _reads(job):
                    reads[read].append((READ, job))
        steps = [(kind, job) for job in ahead.popleft() for kind in (COMPUTE, TAKE)]
        yield [*reads.pop(version, ()), *in_vain(version), *steps, (UPDATE, ())]


def _reads_in_vain(ledger: Path) -> Callable[[int], Iterable[Action]]:
    """By version, those of the jobs that were dropped or lost. They too moved the copies that their workers held."""
    parts = [part.loc[part.outcome != APPLIED, ["read_version", "worker"]].to_numpy() for part in read_in_parts(ledger)]
    rows = np.concatenate([np.zeros((0, 2), np.int64), *parts])
    versions, workers = np.ascontiguousarray(rows[rows[:, 0].argsort()].T)

    def reads(version: int) -> Iterator[Action]:
        for worker in workers[slice(*versions.searchsorted([version, version + 1]))].tolist():
            job = Job(0, 0, worker, version)
            job.snapshots = []
            yield READ, job
            yield RECORD, [(job, version, LOST, 0.0)]

    return reads


def _as_written(loss: float) -> str:
    return FORMATS["loss"] % loss


def _reads(job: Job) -> list[int]:
    return job.block_versions or [job.read_version]


def _updates(ledger: Path, spec: Spec, turn_of: Callable[[int, int], int]) -> Iterator[list[Job]]:
    """The applied jobs of each update."""
    jobs: list[Job] = []
    made = 0
    for job, version in _applied_jobs(ledger, spec, turn_of):
        if jobs and version == made + 1:
            yield jobs
            jobs, made = [], made + 1
        if version != made:
            raise BrokenLedger(f"job {job.number} is applied to version {version}, out of order")
        if not all(0 <= read <= version for read in _reads(job)):
            raise BrokenLedger(f"job {job.number} reads a version that did not exist")
        if jobs and spec.options.aggregate == 1 and not spec.options.synchronous:
            raise BrokenLedger(f"job {job.number} shares an update with another")
        jobs.append(job)
    if jobs:
        yield jobs


def _applied_jobs(ledger: Path, spec: Spec, turn_of: Callable[[int, int], int]) -> Iterator[tuple[Job, int]]:
    for part in read_in_parts(ledger):
        rows = part[part.outcome == APPLIED]
        columns = [rows[name].tolist() for name in ("job", "worker", "read_version", "version", "loss")]
        blocks = rows[BLOCKS].tolist() if BLOCKS in rows else [""] * len(rows)
        for number, worker, read_version, version, loss, block_versions in zip(*columns, blocks, strict=True):
            if worker < 0 or (spec.own_rows and worker >= spec.options.workers):
                raise BrokenLedger(f"job {number} names a worker that the run did not have")
            job = Job(number, turn_of(worker, number), worker, read_version)
            job.loss = loss
            if spec.blocks:
                job.block_versions = [int(word) for word in str(block_versions).split() if word.isdecimal()]
                if len(job.block_versions) != len(spec.blocks) or job.block_versions != sorted(job.block_versions):
                    raise BrokenLedger(f"job {number} does not have rising versions for its {len(spec.blocks)} blocks")
            yield job, version


def _turns(ledger: Path, spec: Spec) -> Callable[[int, int], int]:
    """A job's turn from its worker and number. With a partition, that is its place among its worker's jobs."""
    applied, by_worker = [np.zeros(0, np.int64)], defaultdict(list)
    for part in read_in_parts(ledger):
        applied.append(part.job[part.outcome == APPLIED].to_numpy())
        for worker, jobs in part.groupby("worker").job if spec.own_rows else ():
            by_worker[worker].append(jobs.to_numpy())
    ordered = np.sort(np.concatenate(applied))
    for number in ordered[np.diff(ordered, prepend=-1) <= 0]:
        raise BrokenLedger(f"job {number} is applied twice, or is no job")
    numbers = {worker: np.unique(np.concatenate(parts)) for worker, parts in by_worker.items()}
    return lambda worker, number: int(numbers[worker].searchsorted(number)) if numbers else number
