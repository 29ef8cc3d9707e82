"""Seconds for a run whose rows each take 10 ms to read, beside a plain loop over a DataLoader of as many processes.

python benchmarks/loading.py [--rounds 3]

Both count from the first batch that is asked for, so starting the loading processes is included.
"""

import argparse
import functools
import time
from collections.abc import Callable

import torch
from timing import medians, print_table, seconds, summary_of
from torch import nn
from torch.utils.data import DataLoader, Dataset

import psgd

WORKERS = 2
CASES = ((2, 16, 0.0), (4, 16, 0.0), (4, 16, 0.02), (8, 64, 0.05))  # processes in all, batch size, seconds of computing


class Slow(Dataset):
    def __len__(self) -> int:
        return 2048

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        time.sleep(0.01)
        return torch.randn(3, 32, 32), row % 10


def _model() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 10))


def plain_loop(processes: int, batch_size: int, computing: float) -> None:
    optimizer = torch.optim.SGD((model := _model()).parameters(), 0.01)
    for images, labels in DataLoader(Slow(), batch_size, shuffle=True, num_workers=processes):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        time.sleep(computing)
        optimizer.step()


def ours(processes: int, batch_size: int, computing: float) -> float:
    def loss(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        time.sleep(computing)
        return nn.functional.cross_entropy(scores, labels)

    loader = DataLoader(Slow(), batch_size, shuffle=True, num_workers=processes // WORKERS)
    return summary_of(psgd.TorchProblem(_model(), loss, loader), workers=WORKERS)["train_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    ways: dict[str, Callable[..., float]] = {"psgd": ours, "loop": functools.partial(seconds, plain_loop)}
    measures = {(name, case): functools.partial(way, *case) for case in CASES for name, way in ways.items()}
    found = medians(measures, parser.parse_args().rounds)
    rows = [
        [
            *map(str, case),
            *(f"{found[name, case]:.2f}" for name in ways),
            f"{found['psgd', case] / found['loop', case]:.2f}",
        ]
        for case in CASES
    ]
    print_table(["loading processes", "batch size", "seconds of computing", *ways, "ratio"], rows)


if __name__ == "__main__":
    main()
