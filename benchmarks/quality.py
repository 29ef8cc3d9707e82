"""The test loss that a serial recipe ends with on many workers, for the same number of gradients.

    python benchmarks/quality.py [RECIPE ...] [--workers 4 16 64] [--algorithms auto sync con] [--seeds 3] [--real]
    python benchmarks/quality.py [RECIPE ...] --step-sizes

`sync` is DDP's arithmetic. An algorithm may have options after it, as in "auto --wire int4". Runs are simulated unless
`--real` is given. `finetune` needs the transformers package.
"""

import argparse
import math
import statistics
import sys
from collections.abc import Sequence
from typing import Any

import torch
from recipes import RECIPES
from timing import keywords_of, print_table, summary_of

import psgd

LR_FACTORS = (0.25, 0.5, 1, 2, 4)
TUNING_SEED = 100  # none of those that are compared


def loss_of(name: str, algorithm: str, workers: int, seed: int, real: bool = False, lr_factor: float = 1) -> float:
    """Of one run, or infinity if it diverged."""
    recipe = RECIPES[name]
    torch.manual_seed(seed)
    problem = recipe.problem()
    options = keywords_of(f"--algorithm {algorithm}")
    per_update = (workers if options["algorithm"] == "sync" else 1) * int(options.get("local_steps", 1))
    clock: dict[str, Any] = {} if real else {"simulate": True, "worker_time": "lognormal:1,0.2"}
    given = recipe.options(problem.model, per_update, lr_factor) | clock | options
    try:
        loss = summary_of(problem, workers=workers, seed=seed, threads=1, **given)["test_loss"]
    except psgd.Diverged:
        loss = math.inf
    print(f"  {name}, {algorithm} on {workers}, seed {seed}: {loss:.4g}", file=sys.stderr, flush=True)
    return loss


def _shown(loss: float) -> str:
    return f"{loss:#.3g}" if math.isfinite(loss) else "diverges"


def step_sizes(names: Sequence[str]) -> None:
    rows = [
        [name, f"{RECIPES[name].lr:g}", *(_shown(loss_of(name, "con", 1, TUNING_SEED, False, f)) for f in LR_FACTORS)]
        for name in names
    ]
    print_table(["recipe, on one worker", "lr", *(f"× {factor}" for factor in LR_FACTORS)], rows)


def compare(names: Sequence[str], counts: Sequence[int], algorithms: Sequence[str], seeds: int, real: bool) -> None:
    def median(name: str, algorithm: str, workers: int) -> float:
        return statistics.median(loss_of(name, algorithm, workers, seed, real) for seed in range(seeds))

    rows, ratios = [], []
    has_ratio = {"auto", "sync"} <= set(algorithms)
    for name in names:
        serial = _shown(median(name, "con", 1))
        for workers in counts:
            losses = {algorithm: median(name, algorithm, workers) for algorithm in algorithms}
            rows.append([f"`{name}`", serial, str(workers), *map(_shown, losses.values())])
            if has_ratio:
                ratios.append(losses["auto"] / losses["sync"])
                rows[-1].append(f"{ratios[-1]:.2f}")
    print(f"Final test loss, {'real' if real else 'simulated'}, median of {seeds} seed(s)\n")
    columns = [f"`{algorithm}`" for algorithm in algorithms] + ["`auto` / `sync`"] * has_ratio
    print_table(["recipe", "serial", "workers", *columns], rows)
    if ratios and all(0 < ratio < math.inf for ratio in ratios):
        print(f"\nauto / sync: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "recipes", nargs="*", metavar="RECIPE", help=f"of {', '.join(RECIPES)}; by default the first four"
    )
    parser.add_argument("--workers", type=int, nargs="+", help="by default 4, 16 and 64, or with --real only 4")
    parser.add_argument("--algorithms", nargs="+", default=["auto", "sync", "con"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--real", action="store_true", help="start MPI ranks")
    parser.add_argument("--step-sizes", action="store_true", help="try multiples of each step size on one worker")
    given = parser.parse_args()
    names = given.recipes or list(RECIPES)[:4]
    if unknown := [name for name in names if name not in RECIPES]:
        parser.error(f"no such recipe: {', '.join(unknown)}")
    torch.set_num_threads(1)
    if given.step_sizes:
        step_sizes(names)
    else:
        counts = given.workers or ([4] if given.real else [4, 16, 64])
        compare(names, counts, given.algorithms, given.seeds, given.real)


if __name__ == "__main__":
    main()
