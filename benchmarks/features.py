"""The seconds of a whole run with each feature, start-up included, through Python and through the command line.

python benchmarks/features.py [--rounds 3]
"""

import argparse
import functools
import tempfile

from timing import command, keywords_of, medians, print_table, seconds
from torch.utils.data import DataLoader
from workloads import build

import psgd

UPDATES = {"separable": 200, "vae": 600}  # a small model and a larger one, neither of which was tuned to
FEATURES = (
    "--algorithm auto",
    "--pipeline on",
    "--wire int4",
    "--local-steps 4",
    "--servers 2",
    "--ema 0.99 --keep-best loss",
)


def problem(name: str) -> psgd.TorchProblem:
    model, loss, data, batch_size, _ = build(name)
    return psgd.TorchProblem(model, loss, DataLoader(data, batch_size, shuffle=True))


separable, vae = (functools.partial(problem, name) for name in UPDATES)


def taken(name: str, feature: str, is_command: bool) -> float:
    updates = UPDATES[name] // int(keywords_of(feature).get("local_steps", 1))
    with tempfile.TemporaryDirectory() as out:
        flags = f"{feature} --workers 2 --updates {updates} --optimizer adam --lr 0.001 --out {out}"
        if is_command:
            return seconds(command, "train", f"{__file__}:{name}", "--quiet", *flags.split())
        return seconds(lambda: psgd.train(problem(name), quiet=True, **keywords_of(flags)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    ways = [(name, is_command) for name in UPDATES for is_command in (False, True)]
    measures = {(each, way): functools.partial(taken, way[0], each, way[1]) for each in FEATURES for way in ways}
    times = medians(measures, parser.parse_args().rounds)
    header = ["options", *(f"{name}, {'command line' if is_command else 'Python'}" for name, is_command in ways)]
    print_table(header, [[f"`{each}`", *(f"{times[each, way]:.1f}" for way in ways)] for each in FEATURES])


if __name__ == "__main__":
    main()
