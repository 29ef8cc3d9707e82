"""What psgd itself costs: start-up, the server's time and memory, checkpoints, and the commands around a run.

python benchmarks/overheads.py [start] [server] [memory] [checkpoints] [commands]
"""

import functools
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from emulated import Sized
from timing import command, medians, print_table, seconds, summary_of
from workloads import build

import psgd


class Stopwatch(psgd.Rule):
    """Plain SGD, whose evaluations also report the server's processor time and peak memory."""

    def figures(self) -> dict[str, float]:
        peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
        return {"cpu": time.process_time(), "peak": 1024 * int(peak.split()[1])}


def start(folder: Path) -> None:
    def first_update(problem: str) -> float:
        out, began = Path(tempfile.mkdtemp(dir=folder)), time.perf_counter()
        words = [sys.executable, "-m", "psgd", "train", problem, "--workers", "2", "--updates", "1", "--quiet"]
        with subprocess.Popen([*words, "--out", out]):
            ledger = out / "ledger.csv"
            while not (ledger.exists() and b"applied" in ledger.read_bytes()):
                time.sleep(0.005)
            return time.perf_counter() - began

    measures: dict[str, Callable[[], float]] = {"psgd --help": lambda: seconds(command, "--help")}
    measures |= {f"first update of {name}": functools.partial(first_update, name) for name in ("quadratic", "digits")}
    print_table(("start-up", "seconds"), [(name, f"{taken:.2f}") for name, taken in medians(measures, 5).items()])


def _server_figures(problem: Any, **options: Any) -> Any:
    with tempfile.TemporaryDirectory() as out:
        settings = {"workers": 2, "rule": Stopwatch, "eval_every": "never", "eval_samples": 1, "quiet": True}
        return psgd.train(problem, out=out, **settings | options).metrics


def server(folder: Path) -> None:
    def cost(problem: Any, **options: Any) -> float:
        metrics = _server_figures(problem, seconds=3, **options)
        return 1e6 * np.ptp(metrics.cpu) / metrics.version.max()

    model, loss, data, batch_size, _ = build("resnet")
    resnet = psgd.TorchProblem(model, loss, data)
    costs = medians({"10 parameters": lambda: cost(Sized(10)), "resnet": lambda: cost(resnet)}, 3)
    step = (
        1e6
        * 2
        / summary_of(resnet, algorithm="con", workers=2, seconds=3, batch_size=batch_size)["gradients_per_second"]
    )
    rows = [("10 parameters", f"{costs['10 parameters']:.1f}", "")]
    rows.append(("resnet", f"{costs['resnet']:,.0f}", f"{costs['resnet'] / step:.1%}"))
    print_table(("model", "server's processor time for an update, µs", "of a worker's step"), rows)


def memory(folder: Path) -> None:
    size, rows = 25_000_000, []
    for workers, updates in ((2, 20), (2, 200), (4, 20)):
        large, tiny = (_server_figures(Sized(n), workers=workers, updates=updates).peak.max() for n in (size, 10))
        rows.append((str(workers), str(updates), f"{(large - tiny) / (4 * size):.1f}", str(2 * workers + 3)))
    print_table(("workers", "updates", "server's peak, in copies of the model", "2N + 3"), rows)
    peaks = [_server_figures(Sized(10), updates=updates).peak.max() / 1e6 for updates in (20_000, 500_000)]
    print(f"a tiny model's server peaks at {peaks[0]:.1f} MB after 20,000 updates, and {peaks[1]:.1f} MB after 500,000")


def checkpoints(folder: Path) -> None:
    """A checkpoint's cost is taken from a run that makes one at each update, and auto waits 100 times as long."""

    def taken(every: str) -> float:
        options = {"workers": 2, "updates": 12, "optimizer": "adam", "checkpoint_every": every}
        return summary_of(Sized(11_000_000), **options)["train_seconds"] / 11

    times = medians({every: functools.partial(taken, every) for every in ("1", "never")}, 3)
    print(f"a checkpoint of 11 million parameters with Adam takes {times['1'] - times['never']:.2f} s")


def commands(folder: Path) -> None:
    rows = []
    for updates in (20_000, 200_000):
        options = {"sampling": "iid", "lr": 0.01, "eval_every": updates // 100, "worker_time": "exponential:1"}
        run = psgd.train(
            "quadratic", simulate=True, updates=updates, out=folder / str(updates), quiet=True, **options
        ).path
        calls: dict[str, Callable[[Path], Any]] = {
            "load_run, with its ledger": lambda run: psgd.load_run(run).ledger,
            "replay": psgd.replay,
            "report": psgd.report,
            "theory": psgd.theory,
        }
        for name, call in calls.items():
            measures = {"python": functools.partial(seconds, call, run)}
            if name.isidentifier():
                measures["cli"] = functools.partial(seconds, command, name, run)
            times = medians(measures, 3)
            rows.append((name, f"{updates:,} updates", f"{times['python']:.2f}", f"{times.get('cli', np.nan):.2f}"))
    for seeds in (4, 40):
        file, out = folder / "sweep.toml", folder / "sweep"
        grid = f"workers = [1, 2, 4, 8, 16]\nseed = {list(range(seeds))}"
        file.write_text(f'problem = "quadratic"\nsimulate = true\nepochs = 3\n[grid]\n{grid}\n')

        def afresh(work: Callable[..., Any], *words: Any, out: Path = out, **keywords: Any) -> float:
            shutil.rmtree(out, ignore_errors=True)
            return seconds(work, *words, **keywords)

        python = functools.partial(afresh, psgd.sweep, file, out, quiet=True)
        times = medians(
            {"python": python, "cli": functools.partial(afresh, command, "sweep", file, "--out", out, "--quiet")}, 3
        )
        rows.append(("sweep", f"{5 * seeds} cells", f"{times['python']:.2f}", f"{times['cli']:.2f}"))
    print_table(
        ("command", "size", "Python, s", "command line, s"), [[cell.replace("nan", "") for cell in row] for row in rows]
    )


PARTS = {part.__name__: part for part in (start, server, memory, checkpoints, commands)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[1:] or PARTS:
            PARTS[part](Path(scratch))
