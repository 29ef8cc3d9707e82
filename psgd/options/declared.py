"""The options of a run. Each is declared here once, for the command line and for Python."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from psgd.errors import InputError, unknown
from psgd.options import parsing as read
from psgd.options.algorithms import ALGORITHMS, Algorithm

FORMAT_VERSION = 2  # of the run folder
EVAL_SAMPLES = 2000
MAX_WORKERS = 10_000
THEOREM_SCHEDULES = ("corollary2", "corollary4", "theorem4", "theorem6")  # these choose `lr` too
OPTIMIZERS = ("sgd", "nesterov", "adam", "adamw", "adagrad", "rmsprop")
LENGTHS = ("updates", "epochs", "seconds")


def _option(group: str, default: Any, reader: read.Reader, metavar: str, about: str) -> Any:
    return dataclasses.field(
        default=default, metadata={"group": group, "reader": reader, "metavar": metavar, "about": about}
    )


def _choice(group: str, choices: tuple[str, ...], about: str) -> Any:
    return _option(group, choices[0], read.one_of(*choices), "|".join(choices), about)


def is_built_optimizer(value: Any) -> bool:
    members = value if isinstance(value, list | tuple) and value else [value]
    return all(hasattr(member, "param_groups") for member in members)


def _optimizer(value: Any) -> Any:
    if isinstance(value, str):
        return read.one_of(*OPTIMIZERS)(value.lower())
    if not (callable(value) or is_built_optimizer(value)):
        raise read.Expected("a name, a torch optimizer, a list of those, or a function of the parameters")
    return value


def is_built_scheduler(value: Any) -> bool:
    return hasattr(value, "optimizer") and not isinstance(value, type)


def _scheduler(value: Any) -> Any:
    if not (callable(value) or is_built_scheduler(value)):
        raise read.Expected("a scheduler, or a function of the optimizer that returns one")
    return value


@dataclass(frozen=True, kw_only=True)
class Options:
    """Build these with `resolution.resolve`, which checks them and fills in what depends on other options."""

    algorithm: str = _choice(
        "method",
        tuple(ALGORITHMS),
        "how workers read and the server updates; a TorchProblem and digits default to auto",
    )
    workers: int = _option("method", 4, read.whole(1, MAX_WORKERS), "N", "workers, servers not counted")
    servers: int = _option("method", 1, read.whole(1, 1024), "S", "servers, which each hold a part of the model")
    batch_size: int = _option("method", 32, read.whole(1), "B", "samples per gradient")
    aggregate: int = _option("method", 1, read.whole(1), "M", "gradients per update")
    local_steps: int = _option(
        "method", 1, read.whole(1, 10**6), "H", "a job is H steps of the optimizer on the worker, and one update"
    )
    sampling: str = _choice(
        "method",
        ("rr", "iid", "so", "ig"),
        "reshuffle each epoch, with replacement, shuffle once, file order",
    )
    drop_last: bool = _option("method", False, read.flag, "", "leave out each epoch's short batch")
    partition: str = _option(
        "method", "shared", read.text, "shared|iid|label|dirichlet:ALPHA", "whether workers own their rows"
    )
    seed: int = _option("method", 0, read.whole(0), "S", "seeds the batches and every random stream")

    updates: int | None = _option("length", None, read.whole(1), "K", "stop after K updates")
    epochs: float | None = _option("length", None, read.positive, "E", "stop after E passes over the data")
    seconds: float | None = _option("length", None, read.positive, "S", "start no job after S seconds")

    max_delay: int | None = _option(
        "delay", None, read.word_or(read.whole(0), none=None), "T",
        "no applied gradient is more than T updates old; none lifts the bound (default: N (ln N + 3) / M)",
    )  # fmt: skip
    on_stale: str = _choice("delay", ("wait", "drop"), "keep the bound by waiting, or by dropping late jobs")
    blocks: int = _option("delay", 8, read.whole(1, 4096), "B", "the parts of an inconsistent read")
    write: str = _choice("delay", ("all", "block", "coordinate"), "what an update changes, under incon")
    rule: Any = _option(
        "delay", None, lambda rule: rule, "NAME|FILE.py:NAME",
        "overlap, staleness-aware, delay-adaptive, dc-asgd, none, or your own psgd.Rule",
    )  # fmt: skip
    rule_arg: dict[str, Any] | None = _option(
        "delay", None, read.keywords, "KEY=VALUE", "an argument of the rule; may be repeated"
    )

    lr: float | None = _option("step", 0.01, read.positive, "X", "multiplies an update's mean gradient")
    lr_schedule: str = _option("step", "constant", read.text, "SPEC", "such as inv:1e-4,0.75 or cosine")
    optimizer: Any = _option("step", "sgd", _optimizer, "|".join(OPTIMIZERS), "runs on the server")
    momentum: float | None = _option("step", None, read.fraction, "X", "momentum, or Adam's first beta")
    weight_decay: float | None = _option("step", None, read.not_negative, "X", "the optimizer's weight decay")
    beta: float = _option("step", 0.5, read.fraction, "X", "SMG's momentum")
    clip_grad_norm: float | None = _option(
        "step", None, read.positive, "X", "scale an update's gradient down to this norm"
    )

    data: str | None = _option("problem", None, read.path, "PATH", "the problem's data file or folder")
    test_data: str | None = _option("problem", None, read.path, "PATH", "its test data, if kept apart")
    target: str | None = _option("problem", None, read.listed, "NAME|n", "a CSV file's label column")
    header: str | None = _option(
        "problem", None, read.one_of("yes", "no"), "yes|no", "whether a CSV file's first row names columns"
    )
    samples: int | None = _option("problem", None, read.whole(1), "n", "rows of a generated problem")
    dimension: int | None = _option("problem", None, read.whole(1), "d", "size of a generated problem")
    noise: float | None = _option("problem", None, read.not_negative, "X", "noise of a generated problem")
    penalty: str | None = _option(
        "problem",
        None,
        read.one_of("nonconvex", "none"),
        "nonconvex|none",
        "of logistic; none lets wide data be sparse",
    )

    eval_every: str = _option("output", "1epoch", read.span, "SPAN", "500 (updates), 2epochs, 30s or never")
    eval_samples: int | str | None = _option(
        "output", None, read.word_or(read.whole(1), all="all"), "n|all",
        f"training rows for loss and grad_norm (default: {EVAL_SAMPLES}; under never, a twentieth of a short run's)",
    )  # fmt: skip
    ema: float | None = _option(
        "output", None, read.fraction, "DECAY", "also save a moving average of the weights, as ema.safetensors"
    )
    keep_best: str | None = _option(
        "output", None, read.goal, "METRIC",
        "also save the best evaluated weights, as best.safetensors; your own metric needs min: or max: before it",
    )  # fmt: skip
    out: str | None = _option("output", None, read.path, "DIR", "the run folder (default: new, under runs/)")
    checkpoint_every: str = _option(
        "output", "auto", read.word_or(read.span, auto="auto"), "SPAN",
        "as --eval-every, and also at the end; auto is as often as takes a hundredth of the time",
    )  # fmt: skip
    resume: bool = _option("output", False, read.flag, "", "continue the run in --out, or start it if absent")
    quiet: bool = _option("output", False, read.flag, "", "no progress bar and no closing summary")

    simulate: bool = _option("runtime", False, read.flag, "", "one process and a virtual clock, without MPI")
    delay: str | None = _option(
        "runtime", None, read.text, "fixed:T|uniform:T", "impose the delays of a simulation directly"
    )
    worker_time: str | None = _option(
        "runtime", None, read.listed, "SPEC",
        "seconds per gradient: 0.1, 0.1,0.5, exponential:0.1, lognormal:0.1,1, pareto:0.1,2 or ledger:RUN",
    )  # fmt: skip
    link: str | None = _option(
        "runtime", None, read.link, "RATE[,LATENCY]", "each host's link in a simulation, such as 200mbit or 1gbit,5ms"
    )
    server_time: float | None = _option(
        "runtime", None, read.positive, "S", "seconds that a simulated rank 0 spends on each job"
    )
    worker_timeout: float | None = _option(
        "runtime", None, read.positive, "S", "give a job to another worker after S seconds (default: by pace)"
    )
    transport: str = _choice("runtime", ("auto", "messages"), "auto shares memory on the server's host")
    wire: str = _choice(
        "runtime", ("exact", "bfloat16", "int8", "int4"), "the numbers that reads and results travel as"
    )
    pipeline: str = _choice("runtime", ("auto", "on", "off"), "a worker gets its next job while it computes")
    restarts: int = _option("runtime", 3, read.whole(0), "n", "resume up to n times if a rank is killed")
    threads: int | None = _option(
        "runtime", None, read.whole(1, 4096), "n", "compute threads per worker (default: its share of cores)"
    )
    device: str = _choice("runtime", ("cpu", "cuda"), "cuda gives each host's GPUs to its workers in turn")
    compile: str = _choice(
        "runtime", ("auto", "on", "off"), "make a torch model's job one compiled graph; auto does so for long runs"
    )
    memory_format: str = _choice("runtime", ("auto", "contiguous", "channels_last"), "layout of convolutions' weights")

    lr_scheduler: Any = _option("python", None, _scheduler, "", "")
    lr_scheduler_interval: str | None = _option("python", None, read.one_of("update", "epoch"), "", "")
    callback: Callable[[dict[str, Any]], Any] | None = _option("python", None, read.function, "", "")
    # A run keeps the version that it began with, which decides how its buffers are merged and its losses weighed.
    format_version: int = _option("python", FORMAT_VERSION, read.whole(1, FORMAT_VERSION), "", "")
    # The weights that lie on the server alone, by name and with spaces between. None until the problem has settled it.
    tables: str | None = _option("python", None, read.text, "", "")
    # Where in the flat vector each server's part but the first starts, with spaces between. None until that is settled.
    cuts: str | None = _option("python", None, read.text, "", "")

    # What a theorem's schedule came to: `lr`, and for Theorem 6 the `knee`, the epoch at which the step leaves its cap.
    theorem_step: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        """`record` writes a theorem's numbers after its schedule, as in `theorem4:0.5,lr=0.01`."""
        spec, found, numbers = self.lr_schedule.partition("lr=")
        if found and self.from_theorem:
            step = read.checked("--lr-schedule", read.keywords, (found + numbers).replace(" ", "").split(","))
            if list(step) != ["lr", *["knee"] * spec.startswith("theorem6")]:
                raise InputError(f"--lr-schedule {self.lr_schedule!r}: write it as {spec.rstrip(':, ')}")
            step = {key: read.checked(f"--lr-schedule's {key}", read.not_negative, step[key]) for key in step}
            vars(self).update(lr_schedule=spec.rstrip(":, "), theorem_step=step)

    @property
    def row(self) -> Algorithm:
        return ALGORITHMS[self.algorithm]

    @property
    def synchronous(self) -> bool:
        return self.row.fence == "round"

    @property
    def local_epochs(self) -> bool:
        return self.row.job == "epoch"

    @property
    def steps_locally(self) -> bool:
        return self.local_epochs or self.local_steps > 1

    @property
    def clips_on_the_server(self) -> bool:
        return self.clip_grad_norm is not None and not self.steps_locally

    @property
    def shuffling_momentum(self) -> bool:
        return self.row.rule in ("smg", "merge")

    @property
    def in_process(self) -> bool:
        return self.simulate or self.row.is_serial

    @property
    def from_theorem(self) -> bool:
        return self.lr_schedule.partition(":")[0] in THEOREM_SCHEDULES

    @property
    def plain_sgd(self) -> bool:
        """Whether the server's step is x -= lr g, which needs no torch optimizer."""
        return self.optimizer == "sgd" and not (self.momentum or self.weight_decay or self.lr_scheduler)

    @property
    def logs_optimizer(self) -> bool:
        """A named optimizer without a scheduler needs no log, since the options alone rebuild it."""
        return not isinstance(self.optimizer, str) or self.lr_scheduler is not None

    @property
    def has_built_optimizer(self) -> bool:
        """Such a one gets the server's state at the end."""
        return is_built_optimizer(self.optimizer)

    def record(self) -> dict[str, Any]:
        """The options as JSON. A Python object appears as its name in angle brackets."""
        recorded = {name: _recorded(getattr(self, name)) for name in FIELDS}
        if numbers := ",".join(f"{key}={float(number)!r}" for key, number in self.theorem_step.items()):
            recorded["lr_schedule"] += ("," if ":" in self.lr_schedule else ":") + numbers
        return recorded


FIELDS = {field.name: field for field in dataclasses.fields(Options) if field.metadata}
PROBLEM_OPTIONS = tuple(name for name, field in FIELDS.items() if field.metadata["group"] == "problem")


def _recorded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _recorded(item) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def is_object(recorded: Any) -> bool:
    """Whether an entry of `Options.record` stands for a Python object that was not saved."""
    if isinstance(recorded, dict):
        return any(map(is_object, recorded.values()))
    return isinstance(recorded, str) and recorded.startswith("<")


def flag_name(name: str) -> str:
    return name if FIELDS[name].metadata["group"] == "python" else "--" + name.replace("_", "-")


def check(given: Mapping[str, Any]) -> dict[str, Any]:
    """Read each value by itself. None means "not given", except that `max_delay=None` lifts the bound."""
    checked: dict[str, Any] = {}
    for name, value in given.items():
        if name not in FIELDS:
            raise unknown("option", name, FIELDS)
        if value is not None:
            checked[name] = read.checked(flag_name(name), FIELDS[name].metadata["reader"], value)
        elif name == "max_delay":
            checked[name] = None
    return checked
