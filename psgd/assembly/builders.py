"""Each role's parts, from a spec. Every runtime builds them here."""

import copy
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from psgd.assembly.spec import Spec
from psgd.core import writes
from psgd.core.blas import add_scaled
from psgd.core.coordinator import Coordinator
from psgd.core.cut_server import ServersInProcess
from psgd.core.delay_rules import RULES
from psgd.core.dispatch import Dispatch, LinkPace
from psgd.core.layout import Vector
from psgd.core.limits import Interval
from psgd.core.local_steps import DisplacementServer, LocalRule, LocalSteps
from psgd.core.moving_average import MovingAverage
from psgd.core.objective import ModelState
from psgd.core.overlap import Overlap
from psgd.core.rule import Rule, overrides
from psgd.core.sampling import evaluation_rows
from psgd.core.scheduler import DropScheduler, RoundScheduler, Scheduler, WaitScheduler
from psgd.core.server import Server
from psgd.core.shard_memory import ShardMemory
from psgd.core.streams import StreamBook
from psgd.core.table_server import TableServer
from psgd.core.time_sheet import Links
from psgd.core.worker import JobWorker, RoundingWorker, Worker
from psgd.errors import InputError, unknown
from psgd.host.mapped import moved_out
from psgd.options.declared import Options
from psgd.options.parsing import parse_span
from psgd.problems.loading import find


def build_worker(
    spec: Spec, place: int | None = None, is_across_link: bool = False, optimizer_log: Iterator[Any] | None = None
) -> JobWorker:
    """`place` is a rank's among its host's workers; without one it stands for all. A replay gives `optimizer_log`."""
    options, objective = spec.options, spec.objective
    spec.feed.loads_early = place is not None or options.workers == 1
    assert options.eval_samples is not None
    rows = evaluation_rows(objective.data.samples, options.eval_samples, options.seed)
    gradients = Worker(objective.engine(place or 0), spec.feed, rows, options.seed, options.eval_every == "never")
    worker: JobWorker = gradients
    if options.local_epochs:
        worker = _epoch_worker(spec, gradients)
    elif options.local_steps > 1:
        worker = _local_steps(spec, gradients, optimizer_log)
    return worker if spec.codec.is_exact or is_across_link else RoundingWorker(worker, spec.read_codec, spec.codec)


def build_server(spec: Spec, raw: np.ndarray | None = None, optimizer_log: Iterator[Any] | None = None) -> Server:
    """At the problem's own weights. The iterate lies in `raw`, if given. A replay gives the run's `optimizer_log`."""
    if spec.cuts and spec.part is None:
        logs = itertools.tee(optimizer_log, spec.cuts.servers) if optimizer_log else [None] * spec.cuts.servers
        parts = [build_server(spec.of_part(part), optimizer_log=log) for part, log in enumerate(logs)]
        return cast(Server, ServersInProcess(spec.cuts, parts))
    options, x = spec.options, Vector(spec.layout, raw)
    spec.pack(x)
    rule, stepper = build_rules(spec)
    kind: Callable[..., Server] = DisplacementServer if options.local_steps > 1 else Server
    if spec.layout.tables:
        tables = list(map(moved_out, spec.tables()))
        kind = functools.partial(TableServer, arrays=tables)
        if stepper is not rule:
            stepper.tables = dict(zip((table.name for table in spec.layout.tables), tables, strict=True))  # type: ignore[attr-defined]
    if optimizer_log:
        stepper.follow(optimizer_log)  # type: ignore[attr-defined]
    adder = spec.cuts.adder(spec.part or 0) if spec.cuts else add_scaled
    return kind(
        x,
        rule,
        stepper,
        lr=_lr(options),
        schedule=spec.schedule(),
        workers=options.workers,
        aggregate=options.aggregate,
        jobs_per_epoch=spec.budget.jobs_per_epoch,
        max_norm=options.clip_grad_norm if options.clips_on_the_server else None,
        codec=spec.read_codec,
        average=None if options.ema is None else MovingAverage(options.ema, adder),
        adder=adder,
        shard_memory=ShardMemory(spec.feed.sizes, len(x.marks))
        if options.row.is_automatic and spec.own_rows and not spec.streams
        else None,
    )


def build_coordinator(spec: Spec, links: Links) -> Coordinator:
    options, jobs_per_epoch = spec.options, spec.budget.jobs_per_epoch
    # Checkpoints by the wall clock are the recorder's to ask for.
    span = None if options.checkpoint_every in ("auto", "never") else parse_span(options.checkpoint_every)
    checkpoints = Interval(span, jobs_per_epoch) if span and span.unit != "seconds" else None
    evaluations = Interval(parse_span(options.eval_every), jobs_per_epoch)
    scheduler = _scheduler(spec, spare := spec.spare_slots(links.distant))
    pace = LinkPace(links.distant if options.row.is_automatic else (), links.lone_seconds)
    dispatch = Dispatch(scheduler, options.pipeline == "auto", pace) if spare or pace.workers else None
    if not options.in_process:
        scheduler.promise(math.ceil(spec.feed.ahead / options.local_steps))
    epochs = int(options.epochs) if options.epochs else None
    streams = StreamBook(options.workers, epochs, options.local_steps) if spec.streams else None
    return Coordinator(scheduler, spec.budget, evaluations, checkpoints, not options.in_process, dispatch, streams)


def build_rules(spec: Spec) -> tuple[Rule, Rule]:
    """The one that corrects and scales each gradient, and the one that makes the updates. They may be the same."""
    rule = _given_rule(spec.options)
    rule = rule if spec.part is None else copy.deepcopy(rule)  # the user's may be built already
    stepper = _STEPPERS[spec.options.row.rule](spec)
    if isinstance(rule, Overlap):
        rule.shapes = [segment.shape for segment in spec.layout.parameters]
        if not can_steer(spec.options, spec.optimizer, spec.objective.state):
            found = type(spec.optimizer).__name__ if spec.optimizer else spec.options.algorithm
            raise InputError(
                "--rule overlap steers torch's own SGD, Adam, AdamW, RMSprop and Adagrad, without hooks or maximize, "
                f"under con or incon with whole writes, and not this {found}; "
                "leave --rule out, and --algorithm auto chooses one that fits"
            )
    if stepper and spec.options.local_steps > 1:
        stepper.rule = rule  # type: ignore[attr-defined]
    elif stepper and isinstance(rule, Overlap):
        stepper.steered_by = rule  # type: ignore[attr-defined]
    elif stepper and overrides(rule, "step"):
        raise InputError(f"{type(rule).__name__} has a step of its own, so it takes no optimizer, SMG or --write")
    return (stepper, stepper) if isinstance(stepper, writes.GrantedWrites) else (rule, stepper or rule)


def can_steer(options: Options, optimizer: Any, state: ModelState) -> bool:
    """Whether the overlap rule knows the run's step. `optimizer` is the user's own, or None."""
    if options.row.rule != "optimizer" or options.write != "all":
        return False
    if optimizer is None or options.local_steps > 1:
        return True
    from psgd.pytorch import steering
    from psgd.pytorch.state import TorchState

    dense = state.flat.parameters if isinstance(state, TorchState) else optimizer.param_groups[0]["params"]
    return steering.can_steer(optimizer, dense)


def _lr(options: Options) -> float:
    return math.nan if options.lr is None else options.lr  # the user's optimizer has its own


def _epoch_worker(spec: Spec, gradients: Worker) -> JobWorker:
    from psgd.core.epoch_worker import EpochWorker  # these load Numba
    from psgd.problems.compiled_epochs import compiled_epoch

    options, lr, schedule = spec.options, _lr(spec.options), spec.schedule()
    compiled = None if options.clip_grad_norm else compiled_epoch(spec.problem)
    return EpochWorker(
        gradients, spec.objective.state.layout, options.beta, lambda epoch: lr * schedule(epoch, epoch),
        options.clip_grad_norm, compiled,
    )  # fmt: skip


def _local_steps(spec: Spec, gradients: Worker, optimizer_log: Iterator[Any] | None) -> JobWorker:
    options, state, rule = spec.options, spec.objective.state, LocalRule()
    if not options.plain_sgd:
        from psgd.pytorch.local_optimizer import JobOptimizer
        from psgd.pytorch.optimizer_rule import stepper_for

        rule = stepper_for(JobOptimizer, options, state, spec.optimizer)
        rule.makes_up_for_restarts = options.row.is_automatic and options.workers > 1
        if optimizer_log:
            rule.follow(optimizer_log)
    return LocalSteps(gradients, state.layout, rule, _lr(options), options.clip_grad_norm, options.local_steps)


def _scheduler(spec: Spec, spare: Sequence[int]) -> Scheduler:
    options = spec.options
    shape = (options.workers, options.aggregate, spec.own_rows)
    if options.synchronous and spec.own_rows:
        return RoundScheduler(options.workers)
    if options.max_delay is None:
        return Scheduler(*shape, spare)
    # Imposed delays come one job at a time, so nothing is dropped, but a read past the bound never starts.
    if options.delay or (options.on_stale == "drop" and not options.synchronous):
        return DropScheduler(*shape, options.max_delay, spare)
    # A read of the shared iterate may miss the writes that other workers have been granted and not yet made.
    return WaitScheduler(*shape, options.max_delay, options.workers * (options.row.read == "shared"), spare)


def _optimizer(spec: Spec) -> Rule | None:
    options = spec.options
    if options.write == "block":
        return writes.PartialWrite(writes.random_block(spec.blocks, options.seed))
    if options.write == "coordinate":
        return writes.PartialWrite(writes.random_coordinate(spec.layout.dimension, options.seed))
    if options.plain_sgd:
        return None
    from psgd.pytorch.local_optimizer import SchedulerKeeper
    from psgd.pytorch.optimizer_rule import TorchOptimizer, stepper_for

    kind = SchedulerKeeper if options.local_steps > 1 else TorchOptimizer
    cuts = None if spec.part is None else spec.cuts
    return stepper_for(kind, options, spec.objective.state, spec.optimizer, cuts, spec.part or 0)


def _smg(spec: Spec) -> Rule:
    from psgd.core.smg_rules import MergeEpochs, ShufflingMomentum  # it loads Numba

    dimension = spec.layout.dimension
    return (
        MergeEpochs(dimension) if spec.options.row.rule == "merge" else ShufflingMomentum(dimension, spec.options.beta)
    )


# By an algorithm's rule. None leaves the step to the given rule, whose default is plain SGD.
_STEPPERS: dict[str, Callable[[Spec], Rule | None]] = {
    "optimizer": _optimizer,
    "grant": lambda spec: writes.GrantedWrites(),
    "smg": _smg,
    "merge": _smg,
}


def _given_rule(options: Options) -> Rule:
    rule, arguments = options.rule, options.rule_arg or {}
    if rule is None:
        return Rule()
    if isinstance(rule, str):
        if ":" not in rule and rule not in RULES:
            raise unknown("rule", rule, RULES)
        rule = RULES.get(rule) or find(rule)
    if isinstance(rule, type) and not issubclass(rule, Rule):
        raise InputError(f"--rule must be a psgd.Rule, not {rule.__name__}")
    if callable(rule):
        try:
            inspect.signature(rule).bind(**arguments)
            rule = rule(**arguments)
        except (TypeError, ValueError) as error:
            takes = ", ".join(inspect.signature(rule).parameters) or "no arguments"
            raise InputError(f"--rule-arg: {error}; the rule takes {takes}") from None
    elif arguments:
        raise InputError("--rule-arg needs a rule's name or class, and this rule is already built")
    if not isinstance(rule, Rule):
        raise InputError(f"--rule must be a psgd.Rule, not {type(rule).__name__}")
    return rule
