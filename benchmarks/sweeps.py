"""Time a sweep against its cells' training, time a report on a long ledger, and test the simulator's forecast.

python benchmarks/sweeps.py [sweep] [report] [forecast]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from timing import command, seconds

import psgd

CELL: dict[str, Any] = {"simulate": True, "updates": 1000, "threads": 1, "checkpoint_every": "never"}
WORKERS, SEEDS = [1, 2, 4, 8, 16], list(range(20))
LEDGER_ROWS = (100_000, 1_000_000)


def time_sweep(folder: Path) -> None:
    """The yardstick is the same cells in a plain loop over `psgd.train`, with imports and data already loaded."""
    from psgd.problems.digits import digits

    problem, grid = digits(), {"workers": WORKERS, "seed": SEEDS}
    psgd.train(problem, out=folder / "warm-up", quiet=True, **CELL)
    training = sum(
        seconds(psgd.train, problem, workers=n, seed=seed, out=folder / f"{n}-{seed}", quiet=True, **CELL)
        for n in WORKERS
        for seed in SEEDS
    )
    print(
        f"{len(WORKERS) * len(SEEDS)} cells of digits, {CELL['updates']:,} updates each: {training:.2f} s of training"
    )
    for label, out, processes in (("one process", "one", 1), ("every core", "all", None), ("run again", "all", None)):
        taken = seconds(psgd.sweep, "digits", folder / out, processes=processes, quiet=True, grid=grid, **CELL)
        print(f"  sweep, {label}: {taken:.2f} s, {taken / training:.2f}× the training")
    print(f"  load_sweep and its results: {seconds(lambda: psgd.load_sweep(folder / 'all').results):.2f} s")
    print(f"  psgd report: {seconds(command, 'report', folder / 'all'):.2f} s")


def time_report(folder: Path) -> None:
    for rows in LEDGER_ROWS:
        run = psgd.train(
            "quadratic", dimension=2, simulate=True, workers=16, worker_time="exponential:0.01", lr=0.01,
            updates=rows, out=folder / f"ledger-{rows}", quiet=True,
        )  # fmt: skip
        taken = seconds(command, "report", run.path)
        megabytes = (run.path / "report.html").stat().st_size / 1e6
        print(f"psgd report on {len(run.ledger):,} ledger rows: {taken:.2f} s, {megabytes:.2f} MB")


def compare_forecast(folder: Path) -> None:
    """The simulator, fed a run's job times, against that run."""
    cases: dict[str, dict[str, Any]] = {
        "real, 2 workers": {"problem": "synthetic-mlp", "samples": 20_000, "workers": 2, "updates": 20_000},
        "emulated, 4 workers and a straggler": {
            "problem": "digits", "workers": 4, "worker_time": "0.005,0.005,0.005,0.04", "max_delay": 12,
            "updates": 1500,
        },
        "emulated, 8 exponential workers": {
            "problem": "digits", "workers": 8, "worker_time": "exponential:0.02", "updates": 1500,
        },
    }  # fmt: skip
    for number, (label, options) in enumerate(cases.items()):
        options |= {"eval_every": "never", "quiet": True}
        run = psgd.train(**options, out=folder / f"run-{number}")
        twin = options | {"simulate": True, "worker_time": f"ledger:{run.path}"}
        forecast = psgd.train(**twin, out=folder / f"forecast-{number}")
        print(label)
        for name in ("gradients_per_second", "mean_delay"):
            seen, foreseen = run.summary[name], forecast.summary[name]
            print(f"  {name}: {seen:,.2f} measured, {foreseen:,.2f} simulated ({foreseen / seen - 1:+.1%})")


PARTS = {"sweep": time_sweep, "report": time_report, "forecast": compare_forecast}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time sweeps and reports, and test the simulator's forecast.")
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS), help="default: all")
    parts = parser.parse_args().parts or list(PARTS)
    if not set(parts) <= set(PARTS):
        parser.error(f"choose from {', '.join(PARTS)}")
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            PARTS[part](Path(folder))


if __name__ == "__main__":
    main()
