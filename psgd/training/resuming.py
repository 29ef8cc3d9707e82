"""What `--resume` takes from a run folder, and what it refuses to change."""

import json
import os
from collections.abc import Mapping
from typing import Any

from psgd.assembly.builders import build_server
from psgd.assembly.probing import Probe, advice_on_hashes, difference_between, take_probe
from psgd.assembly.spec import Spec
from psgd.core.coordinator import FINISHED, INTERRUPTED, STOPPED
from psgd.core.fingerprint import data_changes, differences
from psgd.core.objective import plain_name
from psgd.core.server import Server
from psgd.errors import InputError
from psgd.options.declared import FIELDS, LENGTHS, Options, check, flag_name, is_object
from psgd.problems import BUILT_IN
from psgd.runs.folder import RunFolder
from psgd.runs.logs import json_lines, read_json_lines
from psgd.runs.run import Run, load_run
from psgd.runtimes.outcome import Outcome
from psgd.runtimes.watcher import Watcher

# These describe one sitting, so they are not taken over from the last one.
_NOT_INHERITED = ("out", "resume", "quiet", "restarts", "callback", "threads", "worker_timeout", "cuts")
_DESCRIBED = ("optimizer", "parameters", "scheduler")  # format version 1 has no scheduler
_MAY_CHANGE = (
    *_NOT_INHERITED, *LENGTHS, "workers", "max_delay", "on_stale", "eval_every", "checkpoint_every",
    "servers", "server_time", "worker_time", "link", "pipeline", "transport", "device", "compile", "data", "test_data",
)  # fmt: skip


def with_saved_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Check `--out`, and on a resume fill in whatever was not given again from the run's own options."""
    folder = RunFolder(given["out"]) if given.get("out") else None
    if folder:
        folder.check_usable(given.get("resume", False))
    if not (folder and folder.holds_run):
        return dict(given)
    saved = folder.read_config()["options"]
    for name, recorded in saved.items():
        if is_object(recorded) and name not in given and name not in _NOT_INHERITED:
            raise InputError(f"the run in {folder.path} had {name}={recorded}; pass it again to resume")
    left_out = {*_NOT_INHERITED, *(LENGTHS if any(name in given for name in LENGTHS) else ())}
    options = Options(**saved)
    if options.synchronous:
        left_out |= {"aggregate", "max_delay"}
    schedule = given.get("lr_schedule", options.lr_schedule)
    if Options(lr_schedule=schedule).from_theorem or not isinstance(given.get("optimizer", ""), str):
        left_out.add("lr")
    if schedule == options.lr_schedule:  # a theorem's step is chosen once, when the run starts
        given = {**given, "lr_schedule": saved["lr_schedule"]}
    if given.get("memory_format") == "auto":
        given = {name: value for name, value in given.items() if name != "memory_format"}
    return check({name: value for name, value in saved.items() if name not in {*left_out, *given}}) | dict(given)


def _check_same_run(saved: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """`saved` and `config` are the contents of config.json as it is and as it would become."""
    where = f"cannot resume {config['options']['out']}"
    if saved["problem"] != config["problem"] and saved["problem"] in BUILT_IN and config["problem"] in BUILT_IN:
        raise InputError(f"{where}: its problem is {saved['problem']}, not {config['problem']}")
    for part in ("model", "structure"):
        old, new = saved.get(part, config[part]), config[part]  # format version 1 has no structure
        for name in differences(old, new):
            was, now = old.get(name, "absent"), new.get(name, "absent")
            raise InputError(f"{where}: the model has changed; {name} was {was} and is {now}")
    if changed := data_changes(saved["data"], config["data"]):
        source = config["options"]["data"]
        raise InputError(f"{where}: the data has changed ({', '.join(changed)}{f' from {source}' if source else ''})")
    _check_same_options(where, saved["options"], config["options"])


def _check_same_options(where: str, was: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    free = {*_MAY_CHANGE, *["aggregate"] * Options(**now).synchronous}
    if was["partition"] != "shared":
        free.remove("workers")  # the shards would be others
    # An optimizer may come built or as a function, so `restore_server` compares what it turns out to be.
    free |= {name for name in ("optimizer", "lr_scheduler") if is_object(was[name]) and is_object(now[name])}
    for name in FIELDS:
        if name not in free and was[name] != now[name]:
            raise InputError(f"{where}: {flag_name(name)} was {was[name]} and cannot become {now[name]}")


def restore_server(spec: Spec, server: Server, folder: RunFolder, state: dict[str, Any]) -> None:
    """Load a checkpoint's state, unless it is that of another optimizer."""
    if spec.options.logs_optimizer:
        described = server.stepper.log[0]  # type: ignore[attr-defined]
        _check_same_optimizer(folder, described, spec.options.lr_scheduler is not None)
    server.load_state(state["server"])


def _check_same_optimizer(folder: RunFolder, described: Mapping[str, Any], scheduled: bool) -> None:
    """A scheduler changes the settings as it goes, so with one the checkpoint's hold."""
    was, now = next(read_json_lines(folder.optimizer_log), {}), json.loads(json_lines([described]))
    if "parameters" in was:  # format version 1 named a compiled model's as torch.compile does
        was["parameters"] = [[name and plain_name(name) for name in group] for group in was["parameters"]]
    changes = [(key, was.get(key), now[key]) for key in _DESCRIBED if was.get(key, now[key]) != now[key]]
    for old, new in zip(was.get("groups", ()), () if scheduled else now["groups"], strict=False):
        changes += [(key, old.get(key), new.get(key)) for key in differences(_numbers(old), _numbers(new))]
    for key, old, new in changes:
        raise InputError(f"cannot resume {folder.path}: the optimizer has changed; {key} was {old} and is {new}")


def _numbers(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A tensor counts by its value."""
    return {key: value.get("tensor", value) if isinstance(value, dict) else value for key, value in settings.items()}


def resumes_a_run(resume: Any, out: Any) -> bool:
    """The two options need not have been checked yet."""
    return bool(resume) and isinstance(out, str | os.PathLike) and RunFolder(out).holds_run


def earlier_run(options: Options) -> Run | None:
    """The run that these options resume, if it is there."""
    return load_run(options.out) if options.out and resumes_a_run(options.resume, options.out) else None


def adds_nothing(run: Run, options: Options) -> bool:
    """Whether the run is finished, and the limits of `options` take it no further."""
    if run.status not in (FINISHED, STOPPED):
        return False
    limits = [getattr(options, name) for name in LENGTHS]
    reached = [run.summary[name] for name in ("updates", "epochs", "train_seconds")]
    unchanged = limits == [run.config["options"][name] for name in LENGTHS]
    return unchanged or any(limit and limit <= figure for limit, figure in zip(limits, reached, strict=True))


def load_first_weights(run: Run, spec: Spec) -> None:
    """The frozen ones are among them, which no checkpoint has."""
    spec.objective.state.load(run.weights_like(spec.objective.state.weights(), initial=True))


def take_up(run: Run, spec: Spec, config: Mapping[str, Any]) -> Probe | None:
    """The problem gets the run's first weights, unless it is another. Returns its probe there."""
    _check_same_run(run.config, config)
    load_first_weights(run, spec)
    if difference := difference_between(spec, probe := take_probe(spec), run.config.get("probe")):
        raise InputError(
            f"cannot resume {run.path}: the loss, the layers, the data or {run.folder.initial.name} has changed, "
            f"or state that is not saved, such as a random buffer that is not persistent: {difference}"
            + advice_on_hashes()
        )
    return probe


def final_outcome(run: Run, spec: Spec, watcher: Watcher) -> Outcome | None:
    """How the run ended, if a resume adds nothing to it. Otherwise it must be one that can go on."""
    if adds_nothing(run, spec.options):
        state = _last_optimizer_state(run, spec, watcher) if spec.options.has_built_optimizer else None
        return Outcome(run.status, "", str(run.path), run.config, run.summary, state)
    saved_weights = run.status in (FINISHED, STOPPED, INTERRUPTED) and run.summary.get("updates")
    never = run.config["options"]["checkpoint_every"] == "never"
    if saved_weights and (never or (run.status != INTERRUPTED and not run.folder.checkpoint.exists())):
        raise InputError(f"cannot continue {run.path}: it has no checkpoint of its end, and would lose its weights")
    return None


def _last_optimizer_state(run: Run, spec: Spec, watcher: Watcher) -> Any:
    """A script that trains on must find its optimizer as it would if the run had only just ended."""
    if state := run.last_state():
        restore_server(spec, server := build_server(spec), run.folder, state)
        if server.version == run.summary["updates"]:
            return server.stepper.state_for_user()  # type: ignore[attr-defined]
    watcher.notice(f"{run.path} has no checkpoint of its end, so the optimizer's state is not restored")
    return None
