"""What the benchmarks share: medians over interleaved rounds, throwaway runs, and tables."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import psgd


def medians[Key: Hashable](measures: Mapping[Key, Callable[[], float]], rounds: int) -> dict[Key, float]:
    """Each round takes every measure once, so that a drift of the machine falls on all alike."""
    figures: dict[Key, list[float]] = {key: [] for key in measures}
    for _ in range(rounds):
        for key, measure in measures.items():
            figures[key].append(measure())
            print(f"  {key}: {figures[key][-1]:.5g}", file=sys.stderr, flush=True)
    return {key: statistics.median(found) for key, found in figures.items()}


def seconds(work: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    began = time.perf_counter()
    work(*arguments, **keywords)
    return time.perf_counter() - began


def command(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "psgd", *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def keywords_of(flags: str) -> dict[str, str]:
    """Options for `psgd.train`, from their command-line form."""
    words = flags.split()
    return {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}


def summary_of(problem: Any, **options: Any) -> dict[str, Any]:
    """Of a run with the bound and the ledger on, and with no evaluation while its clock runs."""
    with tempfile.TemporaryDirectory() as out:
        return psgd.train(
            problem, **{"out": out, "quiet": True, "eval_every": "never", "eval_samples": 32} | options
        ).summary


def rate_of(problem: Any, **options: Any) -> float:
    return summary_of(problem, **options)["gradients_per_second"]


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
