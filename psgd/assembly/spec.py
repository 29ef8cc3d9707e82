"""From a problem and its options to the core's parts. Every runtime builds them here."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from psgd.core import partial_write
from psgd.core.coordinator import Coordinator
from psgd.core.delay_rules import RULES
from psgd.core.layout import Vector
from psgd.core.limits import Budget, Interval
from psgd.core.objective import Objective
from psgd.core.partition import partition
from psgd.core.problem import NumpyObjective
from psgd.core.randomness import Purpose, Streams
from psgd.core.rule import Rule, overrides
from psgd.core.sampling import Sampler, evaluation_rows
from psgd.core.scheduler import DropScheduler, RoundScheduler, Scheduler, WaitScheduler
from psgd.core.server import Server
from psgd.core.step_sizes import Schedule, from_theorem, schedule
from psgd.core.worker import Worker
from psgd.core.worker_times import WorkerTimes, recorded_times, worker_times
from psgd.errors import InputError, unknown
from psgd.options.declared import EVAL_SAMPLES, Options
from psgd.options.parsing import parse_span
from psgd.options.resolution import resolve
from psgd.problems.loading import absolute, find, is_torch_problem
from psgd.runs.run import load_run

if TYPE_CHECKING:
    from psgd.core.epoch_worker import EpochWorker


def make_plan(problem: Any, name: str | None, given: Mapping[str, Any]) -> "Plan":
    """Whatever is wrong with the options or the problem is raised here, before anything starts."""
    options = resolve(given, getattr(problem, "defaults", None))
    if from_theorem(options.lr_schedule):
        from psgd.assembly.theorem_steps import with_theorem_step

        options = with_theorem_step(options, given, lambda trial: Plan(problem, name, trial))
    plan = Plan(problem, name, options)
    options, times = plan.options, plan.worker_times(0)
    by_clock_alone = options.simulate and plan.budget.total_updates() is None
    if by_clock_alone and times and not all(next(times(worker)) for worker in range(options.workers)):
        raise InputError("a --worker-time of 0 never moves the virtual clock to --seconds; give --updates or --epochs")
    short = min(filter(None, (length % options.batch_size for length in plan.sampler.lengths)), default=0)
    if short and options.sampling != "iid" and plan.rows_in_run() >= min(plan.sampler.lengths):
        plan.objective.check_batch_size(short)
    return plan


class Plan:
    def __init__(self, problem: Any, name: str | None, options: Options) -> None:
        self.problem, self.name = problem, name and absolute(name)
        self.given_optimizer = options.optimizer
        if isinstance(options.rule, str):
            options = dataclasses.replace(options, rule=absolute(options.rule))
        self.objective, self.options = _objective_for(problem, options)
        options, samples = self.options, self.objective.samples
        if samples < 1:
            raise InputError("the problem has no samples")
        self.layout = self.objective.layout
        if options.local_epochs:  # the momentum travels with the weights
            self.layout = self.layout.with_extras(self.layout.dimension)
        self.blocks = self.layout.blocks(options.blocks)
        shards = partition(options.partition, samples, options.workers, self.objective.labels, options.seed)
        # A callback finds the evaluated weights in the model, so that it can save the best.
        self.shows_weights = options.callback is not None and is_torch_problem(problem)
        self.own_rows = len(shards) > 1
        self.sampler = Sampler(
            shards, min(options.batch_size, 2**40), options.sampling, options.seed, options.drop_last
        )
        self.budget = Budget(
            updates=options.updates,
            epochs=options.epochs,
            seconds=options.seconds,
            aggregate=options.aggregate,
            jobs_per_epoch=len(shards) if options.local_epochs else sum(self.sampler.batches),
            fence_each_epoch=options.algorithm == "async-smg",
        )
        if options.eval_samples is None:
            is_brief = options.eval_every == "never"
            rows = max(options.batch_size, self.rows_in_run() // 20) if is_brief else EVAL_SAMPLES
            self.options = options = dataclasses.replace(options, eval_samples=min(rows, EVAL_SAMPLES))
        self._schedule = self._choose_schedule()
        self.rule = _rule_for(options)
        self.lr, self.stepper = self._choose_stepper()

    @property
    def logs_optimizer(self) -> bool:
        """A named optimizer without a scheduler needs no log, since the options alone rebuild it."""
        return not isinstance(self.options.optimizer, str) or self.options.lr_scheduler is not None

    @property
    def has_built_optimizer(self) -> bool:
        """Such a one gets the server's state at the end."""
        return hasattr(self.options.optimizer, "param_groups")

    def rows_in_run(self) -> int:
        """About how many its jobs read. One that only the clock ends counts as an epoch."""
        updates = self.budget.total_updates()
        jobs = updates * self.options.aggregate if updates else self.budget.jobs_per_epoch
        return math.ceil(jobs / self.budget.jobs_per_epoch * sum(self.sampler.lengths))

    def initial_vector(self, raw: Any = None) -> Vector:
        x = Vector(self.layout, raw)
        self.objective.pack(x)
        return x

    def worker(self) -> "Worker | EpochWorker":
        options = self.options
        rows = evaluation_rows(self.objective.samples, options.eval_samples or EVAL_SAMPLES, options.seed)
        self.objective.is_counting = (
            options.aggregate > 1 and not options.local_epochs and is_torch_problem(self.problem)
        )
        worker = Worker(
            self.objective, self.sampler, rows, options.seed, options.wire == "bfloat16", options.eval_every == "never"
        )
        if not options.local_epochs:
            return worker
        from psgd.core.epoch_worker import EpochWorker
        from psgd.problems.compiled_epochs import compiled_epoch

        compiled = None if options.clip_grad_norm else compiled_epoch(self.problem)
        return EpochWorker(
            worker, options.beta, lambda epoch: self.lr * self._schedule(epoch, epoch), options.clip_grad_norm, compiled
        )

    def server(self, x: Vector) -> Server:
        return Server(
            x,
            self.rule,
            self.stepper,
            lr=self.lr,
            schedule=self._schedule,
            workers=self.options.workers,
            aggregate=self.options.aggregate,
            jobs_per_epoch=self.budget.jobs_per_epoch,
            max_norm=None if self.options.local_epochs else self.options.clip_grad_norm,
            narrow_wire=self.options.wire == "bfloat16",
        )

    def coordinator(self, x: Vector) -> Coordinator:
        evaluations = Interval(parse_span(self.options.eval_every), self.budget.jobs_per_epoch)
        return Coordinator(self._scheduler(), self.server(x), self.budget, evaluations)

    def worker_times(self, stream: int) -> WorkerTimes | None:
        spec = self.options.worker_time
        if spec is None:
            return None
        if not spec.startswith("ledger:"):
            return worker_times(spec, Streams(self.options.seed, Purpose.WORKER_TIME).at(stream))
        recorded = load_run(spec.removeprefix("ledger:").removesuffix("ledger.csv")).job_seconds()
        if not recorded:
            raise InputError(f"--worker-time {spec}: that run applied no gradient")
        return recorded_times(recorded)

    def advice(self) -> str | None:
        options = self.options
        if options.max_delay is None or options.on_stale == "drop" or options.delay:
            return None
        busy = (options.max_delay + 1) * options.aggregate
        if busy >= options.workers:
            return None
        return f"with --max-delay {options.max_delay}, at most {busy} of the {options.workers} workers can be busy"

    def _scheduler(self) -> Scheduler:
        options = self.options
        shape = (options.workers, options.aggregate, self.own_rows)
        if options.synchronous and self.own_rows:
            return RoundScheduler(options.workers)
        if options.max_delay is None:
            return Scheduler(*shape)
        # Imposed delays come one job at a time, so nothing is dropped, but a read past the bound never starts.
        if options.delay or (options.on_stale == "drop" and not options.synchronous):
            return DropScheduler(*shape, options.max_delay)
        # A hogwild read may miss the writes that other workers have been granted and not yet made.
        return WaitScheduler(*shape, options.max_delay, lag=options.workers * (options.algorithm == "hogwild"))

    def _choose_schedule(self) -> Schedule:
        options, total = self.options, self.budget.total_updates()
        if options.algorithm != "async-smg":
            return schedule(options.lr_schedule, total)
        # SMG's step is fixed within an epoch, so here too a schedule counts epochs as its updates.
        epochs = total and math.ceil(total / math.ceil(self.budget.jobs_per_epoch / options.aggregate))
        by_epoch = schedule(options.lr_schedule, epochs)
        return lambda version, epoch: by_epoch(epoch, epoch)

    def _choose_stepper(self) -> tuple[float, Rule]:
        """The base step size, and the rule whose `step` makes the updates."""
        options = self.options
        plain = options.plain_sgd and options.write == "all" and not options.shuffling_momentum
        if overrides(self.rule, "step") and not plain:
            raise InputError(
                f"{type(self.rule).__name__} has a step of its own, so it takes no optimizer, SMG or --write"
            )
        if not options.plain_sgd:
            from psgd.pytorch.optimizer_rule import stepper_for

            lr, stepper = stepper_for(options, self.objective)
            if stepper is None:  # recorded as what it is, so that a replay needs no optimizer
                self.options = dataclasses.replace(options, optimizer="sgd", lr=lr)
            return lr, stepper or self.rule
        assert options.lr is not None
        if options.shuffling_momentum:
            from psgd.core.smg_rules import MergeEpochs, ShufflingMomentum

            if options.local_epochs:
                return options.lr, MergeEpochs(self.layout.dimension)
            return options.lr, ShufflingMomentum(self.layout.dimension, options.beta)
        if options.write == "block":
            return options.lr, partial_write.PartialWrite(partial_write.random_block(self.blocks, options.seed))
        if options.write == "coordinate":
            part_at = partial_write.random_coordinate(self.layout.dimension, options.seed)
            return options.lr, partial_write.PartialWrite(part_at)
        return options.lr, self.rule


def _objective_for(problem: Any, options: Options) -> tuple[Objective, Options]:
    if not is_torch_problem(problem):
        if options.device != "cpu":
            raise InputError(f"--device {options.device} needs a TorchProblem")
        return NumpyObjective(problem, options.batch_size, options.seed), options
    from psgd.pytorch.memory_format import suits_channels_last
    from psgd.pytorch.objective import TorchObjective

    objective = TorchObjective(problem, options, channels_last=False, sets_up=True)
    if options.memory_format == "auto":
        chosen = "channels_last" if suits_channels_last(problem, options) else "contiguous"
        options = dataclasses.replace(options, memory_format=chosen)
    if options.memory_format == "channels_last":
        objective = TorchObjective(problem, options, channels_last=True, sets_up=False)
    return objective, options


def _rule_for(options: Options) -> Rule:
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
