"""The time that psgd takes to reach DDP's final test loss, as a share of the best DDP's. Compute is emulated.

python benchmarks/time_to_model.py [SETTING ...] [--models cnn transformer recommender] [--seeds 3] [--keep FILE]
python benchmarks/time_to_model.py --losses nanogpt [--workers 4]

Each rank has a network namespace, so this needs what hosts.py needs. Gradients are real, and padded by sleep.

DDP, plain and with each hook, gets the best step size of a ladder of doublings. Its arithmetic does not depend on the
clock, so its losses come from unpadded runs, and its time is their steps times a step's, as measured in each setting.
psgd gets the serial recipe, and whatever options a short run's closing summary suggests. Its runs are timed whole.
The target is plain DDP's last loss for that seed, and everyone is evaluated after each twentieth of the gradients.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from ddp import EVALUATIONS, HOOKS, Training
from hosts import ONLY_TCP, cluster
from quality import TUNING_SEED, loss_of
from recipes import RECIPES
from timing import keywords_of, print_table

import psgd
from psgd.core.worker_times import worker_times
from psgd.options.declared import Options
from psgd.runs.time_use import time_use

PADDING = {"cnn": 0.1, "transformer": 0.2, "recommender": 0.03}  # seconds of a gradient, so that 2 cores keep up
_TIMED_SECONDS, _FEWEST_TIMED_STEPS = 4.0, 12  # for DDP's step, at an even pace
_TRIAL_SECONDS = 3.0
_NEAR_ENOUGH = 1.01  # for DDP alone, or a hook that only rounds would miss plain DDP's last loss half of the time


class Setting(NamedTuple):
    rate: str
    worker_time: Callable[[float, int], str]  # from the padding and the workers
    is_random: bool = False


SETTINGS = {
    "equal": Setting("10gbit", lambda seconds, workers: f"{seconds}"),
    "varying": Setting("10gbit", lambda seconds, workers: f"lognormal:{seconds},0.5", is_random=True),
    "straggler": Setting(
        "10gbit", lambda seconds, workers: ",".join(map(str, [seconds] * (workers - 1) + [5 * seconds]))
    ),
    "200mbit": Setting("200mbit", lambda seconds, workers: f"{seconds}"),
}


def hooks_for(model: str) -> Sequence[str]:
    return HOOKS[:1] if model == "recommender" else HOOKS  # the hooks take no sparse gradient


def ddp_losses(model: str, seeds: int, hooks: Sequence[str]) -> dict[str, Any]:
    """By hook: the best factor on the step size, and each seed's test losses."""
    found, start = {}, 2.0
    for hook in hooks:
        tried: dict[float, float] = {}
        while untried := [factor for factor in (start, start * 2, start / 2) if factor not in tried]:
            tried[untried[0]] = Training(RECIPES[model], hook, untried[0], TUNING_SEED).test_losses()[-1]
            start = min(tried, key=tried.__getitem__)
        losses = [Training(RECIPES[model], hook, start, seed).test_losses() for seed in range(seeds)]
        found[hook] = {"lr_factor": start, "losses": losses}
    return found


def ddp_seconds(model: str, name: str) -> dict[str, float]:
    """By hook, those of a whole run."""
    setting, found = SETTINGS[name], {}
    steps = max(_FEWEST_TIMED_STEPS, round(_TIMED_SECONDS / PADDING[model] / (5 if name == "straggler" else 1)))
    for hook in hooks_for(model):
        law = setting.worker_time(PADDING[model], dist.get_world_size())
        paddings = worker_times(law, np.random.default_rng(dist.get_rank()))(dist.get_rank())
        training = Training(RECIPES[model], hook, 1, 0)
        found[hook] = training.steps * training.seconds_of_a_step(paddings, steps * (1 + setting.is_random))
    return found


def psgd_curves(model: str, name: str, seeds: int, workers: int) -> dict[str, Any]:
    """The suggested options, and for each seed the seconds and the test loss of each evaluation."""

    def train(seed: int, flags: str, **limits: Any) -> psgd.Run:
        torch.manual_seed(seed)
        problem, suggested = RECIPES[model].problem(), keywords_of(flags)
        options = RECIPES[model].options(problem.model, int(suggested.get("local_steps", 1)))
        options |= {"eval_every": max(1, options["updates"] // EVALUATIONS), "eval_samples": options["batch_size"]}
        law = SETTINGS[name].worker_time(PADDING[model], workers)
        return psgd.train(problem, seed=seed, worker_time=law, threads=1, quiet=True, **options | suggested | limits)

    trial = train(TUNING_SEED, "", seconds=_TRIAL_SECONDS, eval_every="never")
    use = time_use(trial.summary, Options(**trial.config["options"]))
    flags = use.advice if use and use.advice.startswith("--") else ""
    runs = [train(seed, flags) for seed in range(seeds)]
    return {
        "flags": flags,
        "curves": [run.metrics[["seconds", "test_loss"]].values.tolist() for run in runs if run.is_main],
    }


def on_ranks(task: str, given: argparse.Namespace, name: str = "equal") -> dict[str, Any]:
    """By model, what that task of `as_a_rank` finds."""
    with (
        cluster([SETTINGS[name].rate] * (given.workers + (task == "psgd"))) as hosts,
        tempfile.TemporaryDirectory() as out,
    ):
        line = f"{sys.executable} {Path(__file__).absolute()} {name} --task {task} --keep {out}/found"
        line += f" --seeds {given.seeds} --workers {given.workers} --models {' '.join(given.models)}"
        commands = [hosts.command_on(rank, f"exec {line} --rank {rank}") for rank in range(given.workers)]
        ranks = [
            subprocess.Popen(command, env=os.environ | ONLY_TCP, cwd=out)
            for command in ([hosts.mpiexec(line)] if task == "psgd" else commands)
        ]
        try:
            assert not any(rank.wait(3600) for rank in ranks)
        finally:
            for rank in ranks:
                rank.kill()
        return json.loads(Path(out, "found").read_text())


def as_a_rank(given: argparse.Namespace) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    (name,), task = given.settings, given.task
    if task == "psgd":
        found = {model: psgd_curves(model, name, given.seeds, given.workers) for model in given.models}
        if all(each["curves"] for each in found.values()):
            given.keep.write_text(json.dumps(found))
        return
    dist.init_process_group("gloo", "tcp://192.0.2.1:29500", rank=given.rank, world_size=given.workers)
    ways: dict[str, Callable[[str], Any]] = {
        "seconds": lambda model: ddp_seconds(model, name),
        "losses": lambda model: ddp_losses(model, given.seeds, hooks_for(model)),
        "untuned": lambda model: [
            Training(RECIPES[model], HOOKS[0], 1, s).test_losses()[-1] for s in range(given.seeds)
        ],
        "tuned": lambda model: ddp_losses(model, given.seeds, HOOKS[:1])[HOOKS[0]],
    }
    found = {model: ways[task](model) for model in given.models}
    if given.rank == 0:
        given.keep.write_text(json.dumps(found))
    dist.barrier()
    os._exit(0)  # gloo may abort in its own teardown


def seconds_to(target: float, curve: Iterable[Sequence[float]]) -> float:
    return next((seconds for seconds, loss in curve if loss <= target), math.inf)


def row_of(losses: dict[str, Any], seconds: dict[str, float], ours: dict[str, Any]) -> list[str]:
    def ddp_times(targets: Sequence[float]) -> dict[str, float]:
        return {
            hook: statistics.median(
                min(
                    seconds_to(target, zip(np.linspace(0, whole, EVALUATIONS + 1)[1:], curve, strict=True)),
                    whole if curve[-1] <= _NEAR_ENOUGH * target else math.inf,
                )
                for target, curve in zip(targets, losses[hook]["losses"], strict=True)
            )
            for hook, whole in seconds.items()
        }

    targets = [curve[-1] for curve in losses[HOOKS[0]]["losses"]]
    times, own = ddp_times(targets), statistics.median(map(seconds_to, targets, ours["curves"]))
    best, (ends, last) = min(times, key=times.__getitem__), np.array([curve[-1] for curve in ours["curves"]]).T
    ending = f"{np.median(last):.3f} after {np.median(ends):.1f}"
    if own == math.inf:
        ending += f", which takes DDP {min(ddp_times(last).values()):.1f}"
    return [
        f"{statistics.median(targets):.3f}", f"{times[HOOKS[0]]:.1f}", f"{times[best]:.1f} ({best})", ours["flags"],
        f"{own:.1f}", f"{own / times[best]:.2f}", f"{own / times[HOOKS[0]]:.2f}", ending,
    ]  # fmt: skip


def final_losses(given: argparse.Namespace) -> None:
    (model,), seeds = given.models, range(given.seeds)
    tuned = on_ranks("tuned", given)[model]
    found = {
        "serial": [loss_of(model, "con", 1, seed) for seed in seeds],
        "psgd": [loss_of(model, "auto", given.workers, seed, real=True) for seed in seeds],
        "DDP": on_ranks("untuned", given)[model],
        f"DDP at {tuned['lr_factor']:g} times the step size": [curve[-1] for curve in tuned["losses"]],
    }
    print_table(list(found), [[f"{statistics.median(losses):.3f}" for losses in found.values()]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="SETTING", help=f"of {', '.join(SETTINGS)} (default: all)")
    parser.add_argument("--models", nargs="+", default=list(PADDING))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--keep", type=Path, help="a file of what has been measured, which is not measured again")
    parser.add_argument("--losses", metavar="RECIPE", help="no times, but the last losses of a loop, psgd and DDP")
    parser.add_argument("--task", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.task:
        return as_a_rank(given)
    if os.geteuid():
        parser.error("making network namespaces needs root")
    if given.losses:
        given.models = [given.losses]
        return final_losses(given)
    kept = json.loads(given.keep.read_text()) if given.keep and given.keep.exists() else {}

    def measured(task: str, name: str) -> dict[str, Any]:
        known = kept.setdefault(f"{task} {name}", {})
        if missing := [model for model in given.models if model not in known]:
            known |= on_ranks(task, argparse.Namespace(**vars(given) | {"models": missing}), name)
            if given.keep:
                given.keep.write_text(json.dumps(kept))
        return known

    rows = [
        [
            name,
            model,
            *row_of(measured("losses", "equal")[model], *(measured(task, name)[model] for task in ("seconds", "psgd"))),
        ]
        for name in given.settings or SETTINGS
        for model in given.models
    ]
    header = "setting,model,target loss,plain DDP,best DDP,psgd's options,psgd,of the best,of plain,psgd's last loss"
    print_table(header.split(","), rows)
    print(
        {
            model: {hook: own["lr_factor"] for hook, own in found.items()}
            for model, found in kept["losses equal"].items()
        }
    )


if __name__ == "__main__":
    main()
