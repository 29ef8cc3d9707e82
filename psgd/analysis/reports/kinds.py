"""Whether a run's times are real, emulated or simulated, which every figure of time must say."""

from collections.abc import Iterable

from psgd.runs.run import Run


def kind_of(run: Run) -> str:
    options = run.config["options"]
    return "simulated" if options["simulate"] else "emulated" if options["worker_time"] else "real"


def clock_of(runs: Iterable[Run]) -> str:
    """The label of an axis of time."""
    return f"seconds ({' and '.join(sorted(set(map(kind_of, runs))))})"
