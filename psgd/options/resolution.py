"""From the options that were given to those of the run: defaults, what one option implies, and conflicts."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from psgd.errors import InputError
from psgd.options import parsing as read
from psgd.options.declared import FIELDS, LENGTHS, Options, check, is_built_scheduler

_LIKE_SGD = ("sgd", "nesterov")  # the others need far smaller steps


def resolve(
    given: Mapping[str, Any], problem_defaults: Mapping[str, Any] | None = None, lr_delay: int | None = None
) -> Options:
    """What the user gave, over the problem's own defaults, over ours. `given` has been through `check`.

    `lr_delay` is the largest mean delay that the problem's own step size has room for.
    """
    defaults = read.checked("a problem's defaults", read.instance(Mapping, "a dict of options"), problem_defaults or {})
    values = _fitting(check(defaults), given) | dict(given)
    if not any(name in values for name in LENGTHS):
        values["epochs"] = 1.0
    if values.get("local_steps", 1) > 1:  # each late displacement would count in full
        values.setdefault("algorithm", "auto")
    options = _options_of(values)
    is_a_study = options.delay or options.from_theorem or values.get("rule") or _drops_shards(options)
    if options.row.is_automatic and ((is_a_study and "algorithm" not in given) or values.get("rule") == "none"):
        options = dataclasses.replace(options, algorithm="con")
    if options.from_theorem or not isinstance(options.optimizer, str):
        options = dataclasses.replace(options, lr=options.theorem_step.get("lr"))
    options = _for_smg(options, given)
    _refuse_conflicts(options, given)
    if options.synchronous:
        return dataclasses.replace(options, aggregate=options.workers, max_delay=0)
    if "max_delay" not in values:
        options = dataclasses.replace(options, max_delay=_default_bound(options))
    jobs_out = options.workers * (2 if options.pipeline == "on" else 1)
    delay = min((jobs_out - 1) / options.aggregate, math.inf if options.max_delay is None else options.max_delay)
    is_softened = options.row.is_automatic or options.delay or options.rule or options.optimizer != "sgd"
    if lr_delay and delay > lr_delay and options.lr and "lr" not in given and not is_softened:
        options = dataclasses.replace(options, lr=options.lr * lr_delay / delay)
    return options


def refuse_conflicts(given: Mapping[str, Any]) -> None:
    """Those that show before the problem is loaded, which may take long."""
    _refuse_conflicts(_for_smg(_options_of(given), given), given)


def obstacle_to_tables(options: Options) -> str:
    """Why the run needs all weights in one vector, if it does."""
    obstacles = {
        f"--algorithm {options.algorithm}": options.row.read != "copy" or options.row.rule != "optimizer",
        "--local-steps": options.local_steps > 1,
        "--delay": options.delay,
        "--ema": options.ema is not None,
        "that --rule": options.rule not in (None, "overlap", "staleness-aware", "delay-adaptive"),
        "a --partition under auto": options.row.is_automatic and options.partition not in ("shared", "streams"),
        "a theorem's step": options.from_theorem,
    }
    return next((f"{cause} needs that" for cause, holds in obstacles.items() if holds), "")


def travels_whole(name: str, why: str) -> str:
    return f"the whole of {name} travels with every gradient, because {why}"


def _drops_shards(options: Options) -> bool:
    return options.partition != "shared" and options.on_stale == "drop"


def _options_of(values: Mapping[str, Any]) -> Options:
    return Options(**{name: value for name, value in values.items() if not (name == "rule" and value == "none")})


def _fitting(defaults: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a problem's defaults that still make sense beside what was given."""
    if "callback" in defaults:
        raise InputError("a problem's defaults cannot hold a callback; pass it to train()")
    own = defaults.get("optimizer", "sgd")
    optimizer, replaced = given.get("optimizer", own), set()
    if any(name in given for name in LENGTHS):
        replaced |= set(LENGTHS)
    if "lr_scheduler" in given:
        replaced.add("lr_schedule")
    if optimizer != own:
        replaced |= {"momentum", "weight_decay"}
        if optimizer not in _LIKE_SGD or own not in _LIKE_SGD:
            replaced.add("lr")
    adaptive = {} if optimizer in _LIKE_SGD else {"lr": 1e-3}
    return adaptive | {name: value for name, value in defaults.items() if name not in replaced}


def _for_smg(options: Options, given: Mapping[str, Any]) -> Options:
    """With what the SMG algorithms change. A problem's defaults that do not suit them give way."""
    if not options.shuffling_momentum:
        return options
    changes: dict[str, Any] = {
        name: FIELDS[name].default for name in ("optimizer", "momentum", "weight_decay") if name not in given
    }
    if options.sampling == "iid" and "sampling" not in given:
        changes["sampling"] = "rr"
    if options.lr_schedule.startswith("warmup") and "lr_schedule" not in given:
        changes["lr_schedule"] = "constant"  # it would count epochs
    if options.row.is_serial:
        changes |= {"workers": 1, "partition": "shared"}
    elif options.local_epochs and options.partition == "shared":
        changes["partition"] = "iid"
    if options.local_epochs and options.epochs and "epochs" not in given:
        changes["epochs"] = float(math.ceil(options.epochs))
    return dataclasses.replace(options, **changes)


def imposed_delay(spec: str) -> tuple[int, int]:
    """The least and the greatest delay that `--delay` draws."""
    count = read.whole(0, 10**9)
    laws: dict[str, Callable[..., tuple[int, int]]] = {
        "fixed": lambda delay: (count(delay), count(delay)),
        "uniform": lambda delay: (0, count(delay)),
    }
    return read.build_from_spec("--delay", spec, laws)


def _default_bound(options: Options) -> int:
    if options.delay:
        return imposed_delay(options.delay)[1]
    return math.ceil(options.workers * (math.log(options.workers) + 3) / options.aggregate)


def _refuse_conflicts(options: Options, given: Mapping[str, Any]) -> None:
    def refuse(conflict: Any, message: str) -> None:
        if conflict:
            raise InputError(message)

    algorithm = options.algorithm
    if not isinstance(options.optimizer, str):
        for name in ("lr", "momentum", "weight_decay"):
            refuse(name in given, f"{name}= and optimizer= were both given; set {name} in the optimizer alone")
    refuse(
        options.lr_scheduler_interval and not options.lr_scheduler,
        "lr_scheduler_interval= needs lr_scheduler=",
    )
    refuse(options.lr_scheduler and given.get("lr_schedule", "constant") != "constant",
           "give lr_scheduler= or --lr-schedule, not both")  # fmt: skip
    if is_built_scheduler(options.lr_scheduler):
        members = options.optimizer if isinstance(options.optimizer, list | tuple) else [options.optimizer]
        refuse(
            all(member is not options.lr_scheduler.optimizer for member in members),
            "a scheduler that is already built needs its optimizer as optimizer=",
        )
    refuse(options.sampling == "iid" and options.batch_size > 10**8, "--sampling iid draws at most 10⁸ rows a batch")
    if options.from_theorem:
        is_own = given.get("lr") in (None, options.theorem_step.get("lr"))
        refuse(not is_own, f"--lr-schedule {options.lr_schedule} chooses the step size itself; leave --lr out")
    refuse(options.rule_arg and not options.rule, "--rule-arg needs --rule")
    refuse(options.resume and not options.out, "--resume needs --out, the folder of the run")
    if options.synchronous:
        refuse(given.get("max_delay", 0) != 0, f"{algorithm} has no delay; leave --max-delay out")
        refuse(options.delay, f"{algorithm} has no delay; leave --delay out")
        refuse(
            given.get("aggregate", options.workers) != options.workers,
            f"{algorithm} takes one result from each worker; leave --aggregate out",
        )
    if options.shuffling_momentum:
        refuse(options.sampling == "iid", f"{algorithm} passes over the data in epochs; use --sampling rr, so or ig")
        refuse(not options.plain_sgd, f"{algorithm} is its own optimizer, whose momentum is --beta")
    else:
        refuse(given.get("beta", 0.5) != 0.5, f"--beta is SMG's momentum; {algorithm} takes --momentum")
    if options.local_epochs:
        refuse(options.rule, f"{algorithm} has no delay for a --rule to soften")
        refuse(options.wire != "exact", f"{algorithm} sends weights back, which --wire {options.wire} would spoil")
        refuse((options.epochs or 0) % 1, f"{algorithm} runs whole epochs, not {options.epochs}")
    if options.delay:
        refuse(not options.simulate, "--delay needs --simulate; real delays come from the workers' speeds")
        bound = given.get("max_delay")
        refuse(
            bound is not None and bound < imposed_delay(options.delay)[1],
            f"--delay {options.delay} would break --max-delay {bound}",
        )
    refuse(
        options.row.is_automatic and _drops_shards(options),
        "auto gives every shard its weight, but --on-stale drop may drop all of a slow worker's gradients; "
        "use --on-stale wait, or --algorithm con --rule overlap",
    )
    if options.servers > 1:
        refuse(
            options.row.read != "copy" or options.row.rule != "optimizer",
            f"--servers needs --algorithm auto, con or sync, not {algorithm}",
        )
    refuse(options.server_time and not options.simulate, "--server-time needs --simulate")
    refuse(options.link and not options.simulate, "--link needs --simulate; a real run has the links that it has")
    # These follow a worker's reads from job to job, so each read must be of one version, and no older than the last.
    for is_asked, flag in (
        (options.pipeline == "on", "--pipeline on"),
        (options.wire in ("int8", "int4"), f"--wire {options.wire}"),
        (options.link, "--link"),
        (options.server_time, "--server-time"),
    ):
        refuse(is_asked and options.row.read != "copy", f"{flag} needs consistent reads, which {algorithm} has not")
        refuse(is_asked and options.delay, f"--delay imposes the delays, so leave it or {flag} out")
    refuse(options.link and options.row.is_serial, f"{algorithm} has no server, and so no --link")
    refuse(
        options.pipeline == "on" and options.synchronous,
        f"{algorithm} reads the weights only once the last round is applied; leave --pipeline out",
    )
    if options.local_steps > 1:
        refuse(
            options.row.rule != "optimizer",
            f"--local-steps needs --algorithm auto, con, incon or sync, not {algorithm}",
        )
        refuse(options.write != "all", f"--local-steps moves all weights; leave --write {options.write} out")
        refuse(
            options.from_theorem, f"--lr-schedule {options.lr_schedule} is for jobs of one gradient, not --local-steps"
        )
    if options.write != "all":
        refuse(options.row.read != "blocks", f"--write {options.write} needs --algorithm incon")
        refuse(not options.plain_sgd, f"--write {options.write} needs plain SGD, with no optimizer state")
    if options.row.read == "shared":
        refuse(options.simulate, "hogwild's races cannot be simulated; incon is their model")
        refuse(options.wire != "exact", "hogwild shares memory, and has no wire; leave --wire out")
        refuse(options.transport == "messages", "hogwild needs shared memory; leave --transport out")
        refuse(
            not options.plain_sgd or options.rule or options.clip_grad_norm or options.aggregate > 1,
            "hogwild runs plain SGD only: no optimizer, rule, clipping or --aggregate",
        )
