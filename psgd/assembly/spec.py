"""A run's spec: all that is settled before it starts. Each role is built from it, by `builders`."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from psgd.core.codecs import CODECS, EXACT, Codec, InParts, Integers
from psgd.core.cuts import Cuts
from psgd.core.job import MOST_JOBS, Topology
from psgd.core.layout import Layout, Vector
from psgd.core.limits import Budget
from psgd.core.local_steps import SETTINGS_PER_TENSOR
from psgd.core.objective import Objective
from psgd.core.randomness import Purpose, Streams
from psgd.core.sampling import Feed
from psgd.core.step_sizes import Schedule, after_knee, schedule
from psgd.core.streams import StreamFeed
from psgd.core.worker_times import WorkerTimes, recorded_times, summed, worker_times
from psgd.errors import InputError
from psgd.host.provenance import versions
from psgd.options.declared import Options
from psgd.problems.loading import is_torch_problem
from psgd.runs.folder import run_named_by
from psgd.runs.run import load_run


@dataclass(frozen=True)
class Spec:
    """Make one with `settling.make_spec`."""

    problem: Any
    name: str | None  # what a replay will rebuild the problem from
    options: Options
    objective: Objective
    feed: Feed
    optimizer: Any  # the user's own, once it is built; None for a named one
    notices: tuple[str, ...] = ()  # of choices that the user would not expect
    part: int | None = None  # of the model, in the spec of one among several servers

    def of_part(self, part: int) -> "Spec":
        """With that server's `layout` and `codec`."""
        if not self.cuts:
            return self
        spec = dataclasses.replace(self, part=part)
        vars(spec).update(cuts=self.cuts, layout=self.cuts.layouts[part])
        return spec

    @cached_property
    def cuts(self) -> Cuts | None:
        return Cuts(self.layout, list(map(int, self.options.cuts.split()))) if self.options.cuts else None

    def pack(self, x: Vector) -> None:
        """Copy the problem's own weights into a vector of this layout."""
        if self.part is None or not self.cuts:
            return self.objective.state.pack(x)
        self.objective.state.pack(whole := Vector(self.cuts.whole))
        self.cuts.cut(whole, self.part, x)

    def tables(self) -> list[np.ndarray]:
        """The problem's own, as far as this layout has them."""
        tables, cuts, part = self.objective.state.tables(), self.cuts, self.part
        return tables if part is None or not cuts else [cuts.table_of(table, part) for table in tables]

    @cached_property
    def layout(self) -> Layout:
        own = self.objective.state.layout
        if self.options.local_steps > 1:
            return own.for_local_steps(settings=1 + SETTINGS_PER_TENSOR * len(own.parameters))
        return own.for_local_steps(extras=own.dimension) if self.options.local_epochs else own  # with the momentum

    @cached_property
    def blocks(self) -> list[slice]:
        """The parts of an inconsistent read, and none for any other."""
        return self.layout.blocks(self.options.blocks) if self.options.row.read == "blocks" else []

    @cached_property
    def codec(self) -> Codec:
        codec = CODECS[self.options.wire](self.options.seed)
        is_in_parts = self.part is None and isinstance(codec, Integers)
        return InParts(codec, self.cuts.spans) if self.cuts and is_in_parts else codec  # type: ignore[arg-type]

    @property
    def read_codec(self) -> Codec:
        """What rounds a read that travels whole. Under the integer codecs none does."""
        return EXACT if self.change_codec else self.codec

    @property
    def change_codec(self) -> Integers | None:
        """If a read travels as its change from the worker's last."""
        return self.codec if isinstance(self.codec, Integers) else None

    @cached_property
    def result_bytes(self) -> int:
        """Over a link. A read has about as many."""
        layout, rest = self.layout, self.layout.rest_of_result
        values = layout.value_region.stop // layout.dtype.itemsize
        return self.codec.nbytes(np.broadcast_to(np.zeros(1, layout.dtype), values)) + rest.stop - rest.start

    def spare_slots(self, distant: Sequence[int]) -> list[int]:
        """Those of the workers that can hold further jobs. The `distant` ones are across a link."""
        options, workers = self.options, self.options.workers
        if options.pipeline == "on":
            return [workers + worker for worker in range(workers)]
        if not (options.pipeline == "auto" and options.row.is_automatic and workers > 1):
            return []  # one worker keeps to the weights of a plain loop
        room = math.inf if options.max_delay is None else (options.max_delay + 1) * options.aggregate - workers
        # Several servers can fill a worker's own link. One job then arrives and one leaves, while a third computes.
        rounds = [extra for extra in range(1, MOST_JOBS if options.servers > 1 else 2) if extra * len(distant) <= room]
        return [extra * workers + worker for extra in rounds for worker in distant]

    @property
    def topology(self) -> Topology:
        return Topology(self.options.workers, self.options.servers)

    @property
    def own_rows(self) -> bool:
        return len(self.feed.sizes) > 1 or bool(self.streams)

    @property
    def streams(self) -> StreamFeed | None:
        return self.feed if isinstance(self.feed, StreamFeed) else None

    @property
    def shows_weights(self) -> bool:
        """A callback finds the evaluated weights in the model, so that it can save the best."""
        return self.options.callback is not None and is_torch_problem(self.problem)

    @cached_property
    def budget(self) -> Budget:
        options = self.options
        jobs: int | Fraction = len(self.feed.sizes) if options.local_epochs else sum(self.feed.batches)
        return Budget(
            updates=options.updates,
            epochs=None if self.streams else options.epochs,  # they end by themselves
            seconds=options.seconds,
            aggregate=options.aggregate,
            jobs_per_epoch=Fraction(jobs, options.local_steps) if options.local_steps > 1 else jobs,
            fence_each_epoch=options.row.fence == "epoch",
        )

    @property
    def rows_in_run(self) -> int:
        """About how many its jobs read. One that only the clock ends counts as an epoch."""
        updates, jobs_per_epoch = self.budget.total_updates(), self.budget.jobs_per_epoch
        epochs = updates * self.options.aggregate / jobs_per_epoch if updates else 1
        return math.ceil(epochs * sum(self.feed.lengths))

    def libraries(self) -> dict[str, str]:
        """The versions of those whose arithmetic the run depends on."""
        uses_torch = is_torch_problem(self.problem) or not self.options.plain_sgd
        uses_numba = self.options.shuffling_momentum or bool(self.options.tables)
        return versions(["numpy", "scipy", *["torch"] * uses_torch, *["numba"] * uses_numba])

    def schedule(self) -> Schedule:
        options, total = self.options, self.budget.total_updates()
        if "knee" in options.theorem_step:
            return after_knee(options.theorem_step["knee"])
        if options.row.fence != "epoch":
            return schedule(options.lr_schedule, total)
        # SMG's step is fixed within an epoch, so here too a schedule counts epochs as its updates.
        epochs = total and math.ceil(total / math.ceil(self.budget.jobs_per_epoch / options.aggregate))
        by_epoch = schedule(options.lr_schedule, epochs)
        return lambda version, epoch: by_epoch(epoch, epoch)

    def worker_times(self, stream: int) -> WorkerTimes | None:
        """Of whole jobs. A simulation's gradients take a second each, unless `--worker-time` says otherwise."""
        given, steps = self.options.worker_time or ("1" if self.options.simulate else None), self.options.local_steps
        if given is None:
            return None
        if not given.startswith("ledger:"):
            return summed(worker_times(given, Streams(self.options.seed, Purpose.WORKER_TIME).at(stream)), steps)
        recorded = load_run(run_named_by(given.removeprefix("ledger:")).path).gradient_seconds()
        if not recorded:
            raise InputError(f"--worker-time {given}: that run applied no gradient")
        return summed(recorded_times(recorded), steps)
