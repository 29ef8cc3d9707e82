"""Making a run's updates again in one process, in the order of its ledger."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from psgd.core.job import APPLIED, Job
from psgd.core.objective import Weights
from psgd.core.server import Server
from psgd.runs.files import read_tree
from psgd.runs.ledger import BLOCKS, FORMATS
from psgd.runs.logs import read_json_lines
from psgd.runs.run import Run
from psgd.runtimes.in_process import LocalWorker
from psgd.runtimes.plan import Plan
from psgd.runtimes.threads import Threads

if TYPE_CHECKING:
    import pandas as pd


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
        updates = _updates(self._run.ledger, self.plan)
        self._last_reader = {version: at for at, jobs in enumerate(updates) for job in jobs for version in _reads(job)}
        own = objective.copy_of_weights()
        try:
            objective.load(self._run.weights_like(own, initial=True))
            server = None
            for stage, plan in zip(self.stages, plans, strict=True):
                server = self._server(plan, server)
                self._make(updates[server.version : min(len(updates), stage["until_version"])], plan, server, stage)
            assert server is not None
            objective.unpack(server.x)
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

    def _make(self, updates: list[list[Job]], plan: Plan, server: Server, stage: dict[str, Any]) -> None:
        local, snapshots = LocalWorker(plan, server), self._snapshots
        counts = [rank["threads"] for rank in stage["ranks"]]
        expiring: defaultdict[int, list[int]] = defaultdict(list)
        for version in snapshots:
            expiring[self._last_reader[version]].append(version)
        with local.working(), Threads().restored() as threads:
            for jobs in updates:
                version = server.version
                if version in self._last_reader:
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


def _updates(ledger: "pd.DataFrame", plan: Plan) -> list[list[Job]]:
    """The applied jobs of each update."""
    updates: list[list[Job]] = []
    applied: set[int] = set()
    for job, version in _applied_jobs(ledger, plan):
        if version == len(updates):
            updates.append([])
        if version != len(updates) - 1 or version < 0:
            raise BrokenLedger(f"job {job.number} is applied to version {version}, out of order")
        if job.number < 0 or job.number in applied:
            raise BrokenLedger(f"job {job.number} is applied twice, or is no job")
        if not all(0 <= read <= version for read in _reads(job)):
            raise BrokenLedger(f"job {job.number} reads a version that did not exist")
        if len(updates[-1]) and plan.options.aggregate == 1 and not plan.options.synchronous:
            raise BrokenLedger(f"job {job.number} shares an update with another")
        applied.add(job.number)
        updates[-1].append(job)
    return updates


def _applied_jobs(ledger: "pd.DataFrame", plan: Plan) -> Iterator[tuple[Job, int]]:
    # With a partition, a job's turn is its place among its worker's jobs.
    by_worker = ledger.groupby("worker").job.unique().items() if plan.own_rows else ()
    numbers = {worker: sorted(jobs.tolist()) for worker, jobs in by_worker}
    rows = ledger[ledger.outcome == APPLIED]
    blockwise = plan.options.algorithm == "incon"
    columns = [rows[name].tolist() for name in ("job", "worker", "read_version", "version", "loss")]
    blocks = rows[BLOCKS].tolist() if BLOCKS in rows else [""] * len(rows)
    for number, worker, read_version, version, loss, block_versions in zip(*columns, blocks, strict=True):
        if worker < 0 or (plan.own_rows and worker >= plan.options.workers):
            raise BrokenLedger(f"job {number} names a worker that the run did not have")
        job = Job(number, bisect.bisect_left(numbers[worker], number) if numbers else number, worker, read_version)
        job.loss = loss
        if blockwise:
            job.block_versions = [int(word) for word in str(block_versions).split() if word.isdecimal()]
            if len(job.block_versions) != len(plan.blocks):
                raise BrokenLedger(f"job {number} does not have a version for each of {len(plan.blocks)} blocks")
        yield job, version
