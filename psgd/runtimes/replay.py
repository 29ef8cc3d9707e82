"""Making a run's updates again in one process, in the order of its ledger."""

import array
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from psgd.assembly.spec import Plan
from psgd.core.job import APPLIED, Job
from psgd.core.objective import Weights
from psgd.core.server import Server
from psgd.host.threads import Threads
from psgd.runs.files import read_tree
from psgd.runs.ledger import BLOCKS, FORMATS, read_in_parts
from psgd.runs.logs import read_json_lines
from psgd.runs.run import Run
from psgd.runtimes.in_process import LocalWorker


class BrokenLedger(Exception):
    """The rows are not those of any run."""


class Replay:
    """`plan_for` makes the plan of one stage: the part of a run between two resumes."""

    def __init__(self, run: Run, plan_for: Callable[[dict[str, Any]], Plan]) -> None:
        self._run, self._plan_for = run, plan_for
        self.stages: list[dict[str, Any]] = [
            *run.config["earlier_stages"],
            run.config | {"until_version": float("inf")},
        ]
        self.first_different_job: int | None = None
        self._snapshots: dict[int, np.ndarray] = {}

    def weights(self) -> Weights:
        """The problem's own weights are as they were afterwards."""
        plans = [self._plan_for(stage["options"]) for stage in self.stages]
        self.plan, objective = plans[-1], plans[-1].objective
        ledger = self._run.folder.ledger
        turn_of = _turns(ledger, self.plan)
        self._last_reader = array.array("q")  # by version; -1 for one that no job read
        for at, jobs in enumerate(_updates(ledger, self.plan, turn_of)):
            self._last_reader.append(-1)
            for version in itertools.chain(*map(_reads, jobs)):
                self._last_reader[version] = at
        updates = _updates(ledger, self.plan, turn_of)
        own = objective.copy_of_weights()
        try:
            objective.load(self._run.weights_like(own, initial=True))
            server = None
            for stage, plan in zip(self.stages, plans, strict=True):
                server = self._server(plan, server)
                length = max(0, min(len(self._last_reader), stage["until_version"]) - server.version)
                plan.objective.settings = stage.get("settings", plan.objective.settings)
                self._make(itertools.islice(updates, length), plan, server, stage)
            assert server is not None
            objective.unpack(server.evaluated_iterate())
            return objective.copy_of_weights()
        finally:
            objective.load(own)

    def _server(self, plan: Plan, earlier: Server | None) -> Server:
        folder, state = self._run.folder, earlier and earlier.save_state()
        stepper: Any = plan.stepper
        if folder.optimizer_log.exists():
            stepper.follow(read_json_lines(folder.optimizer_log))
        server = plan.server(plan.initial_vector())
        if state:
            server.load_state(state)
        elif folder.initial_optimizer.exists():
            stepper.load_state(read_tree(folder.initial_optimizer))
        return server

    def _make(self, updates: Iterator[list[Job]], plan: Plan, server: Server, stage: dict[str, Any]) -> None:
        local, snapshots = LocalWorker(plan, server), self._snapshots
        counts = [rank["threads"] for rank in stage["ranks"]]
        expiring: defaultdict[int, list[int]] = defaultdict(list)
        for version in snapshots:
            expiring[self._last_reader[version]].append(version)
        with local.working(), Threads().restored() as threads:
            for jobs in updates:
                version = server.version
                if self._last_reader[version] >= 0:
                    snapshots[version] = local.snapshot()
                    expiring[self._last_reader[version]].append(version)
                for job in jobs:
                    recorded = job.loss
                    reads = [snapshots[read] for read in _reads(job)]
                    job.snapshots = reads[0] if job.block_versions is None else reads
                    threads.use(counts[min(job.worker + 1, len(counts) - 1)])
                    vectors = local.fetch(job)
                    if self.first_different_job is None and _as_written(job.loss) != _as_written(recorded):
                        self.first_different_job = job.number
                    threads.use(counts[0])
                    server.take(job, *vectors)
                server.update()
                for read in expiring.pop(version, ()):
                    del snapshots[read]


def _as_written(loss: float) -> str:
    return FORMATS["loss"] % loss


def _reads(job: Job) -> list[int]:
    return job.block_versions or [job.read_version]


def _updates(ledger: Path, plan: Plan, turn_of: Callable[[int, int], int]) -> Iterator[list[Job]]:
    """The applied jobs of each update."""
    jobs: list[Job] = []
    made = 0
    for job, version in _applied_jobs(ledger, plan, turn_of):
        if jobs and version == made + 1:
            yield jobs
            jobs, made = [], made + 1
        if version != made:
            raise BrokenLedger(f"job {job.number} is applied to version {version}, out of order")
        if not all(0 <= read <= version for read in _reads(job)):
            raise BrokenLedger(f"job {job.number} reads a version that did not exist")
        if jobs and plan.options.aggregate == 1 and not plan.options.synchronous:
            raise BrokenLedger(f"job {job.number} shares an update with another")
        jobs.append(job)
    if jobs:
        yield jobs


def _applied_jobs(ledger: Path, plan: Plan, turn_of: Callable[[int, int], int]) -> Iterator[tuple[Job, int]]:
    blockwise = plan.options.algorithm == "incon"
    for part in read_in_parts(ledger):
        rows = part[part.outcome == APPLIED]
        columns = [rows[name].tolist() for name in ("job", "worker", "read_version", "version", "loss")]
        blocks = rows[BLOCKS].tolist() if BLOCKS in rows else [""] * len(rows)
        for number, worker, read_version, version, loss, block_versions in zip(*columns, blocks, strict=True):
            if worker < 0 or (plan.own_rows and worker >= plan.options.workers):
                raise BrokenLedger(f"job {number} names a worker that the run did not have")
            job = Job(number, turn_of(worker, number), worker, read_version)
            job.loss = loss
            if blockwise:
                job.block_versions = [int(word) for word in str(block_versions).split() if word.isdecimal()]
                if len(job.block_versions) != len(plan.blocks):
                    raise BrokenLedger(f"job {number} does not have a version for each of {len(plan.blocks)} blocks")
            yield job, version


def _turns(ledger: Path, plan: Plan) -> Callable[[int, int], int]:
    """A job's turn from its worker and number. With a partition, that is its place among its worker's jobs."""
    applied, by_worker = [np.zeros(0, np.int64)], defaultdict(list)
    for part in read_in_parts(ledger):
        applied.append(part.job[part.outcome == APPLIED].to_numpy())
        for worker, jobs in part.groupby("worker").job if plan.own_rows else ():
            by_worker[worker].append(jobs.to_numpy())
    ordered = np.sort(np.concatenate(applied))
    for number in ordered[np.diff(ordered, prepend=-1) <= 0]:
        raise BrokenLedger(f"job {number} is applied twice, or is no job")
    numbers = {worker: np.unique(np.concatenate(parts)) for worker, parts in by_worker.items()}
    return lambda worker, number: int(numbers[worker].searchsorted(number)) if numbers else number
