"""Seconds until LeNet reaches a test accuracy of 0.85 on Fashion-MNIST, with 2 workers, for psgd and for DDP.

Both only save their weights while the clock runs, and are scored afterwards. Both warm the step size up
over their first 200 gradients, and each gets its best one.
"""

import functools
import itertools
import math
import os
import statistics
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from peers import SNAPSHOT_SECONDS, Trial, gradients_per_second
from timing import print_table
from workloads import FASHION, build

import psgd
from psgd.problems.lenet import lenet

TARGET, SEEDS = 0.85, range(3)
STEP_SIZES = {"psgd": (0.07, 0.1, 0.15, 0.2), "DDP": (0.15, 0.2, 0.3, 0.4)}
REFERENCE = functools.cache(lambda: lenet(FASHION))


def first_to_reach(snapshots: Iterable[tuple[float, Path]]) -> float:
    model, (images, labels) = REFERENCE().model, REFERENCE().test_data.tensors
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for seconds, path in snapshots:
        model.load_state_dict(torch.load(path))
        with torch.no_grad():
            guesses = torch.cat([model(part).argmax(1) for part in images.split(250)])
        if (guesses == labels).double().mean() >= TARGET:
            return seconds
    return math.inf


def ours(lr: float, seed: int, folder: str) -> float:
    def save(model: torch.nn.Module) -> dict[str, float]:
        torch.save(model.state_dict(), Path(folder, str(tag := next(tags) * 10**7 + os.getpid())))
        return {"snapshot": tag}

    tags, (model, loss, data, batch_size, _) = itertools.count(), build("lenet", seed)
    try:
        run = psgd.train(
            psgd.TorchProblem(model, loss, data, evaluate=save), workers=2, seconds=7, lr=lr, lr_schedule="warmup:200",
            seed=seed, algorithm="con",
            batch_size=batch_size, eval_every=f"{SNAPSHOT_SECONDS}s", eval_samples=1, quiet=True, out=f"{folder}/run",
        )  # fmt: skip
    except psgd.Diverged:
        return math.inf
    return first_to_reach((row.seconds, Path(folder, str(int(row.snapshot)))) for row in run.metrics.itertuples())


def ddp(lr: float, seed: int, folder: str) -> float:
    gradients_per_second(Trial("ddp", "lenet", 9, lr=lr, warm_up=100, seed=seed, snapshots=folder))
    return first_to_reach((float(path.name), path) for path in sorted(Path(folder).iterdir()))


def main() -> None:
    rows = []
    for name, method in (("psgd", ours), ("DDP", ddp)):
        for lr in STEP_SIZES[name]:
            times = []
            for seed in SEEDS:
                with tempfile.TemporaryDirectory() as folder:
                    times.append(method(lr, seed, folder))
            rows.append((name, str(lr), f"{statistics.median(times):.2f}", ", ".join(f"{t:.2f}" for t in times)))
    print_table(("method", "lr", "median seconds", "each seed"), rows)


if __name__ == "__main__":
    main()
