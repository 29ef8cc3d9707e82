"""The clock of a cell with imposed delays.

The simulator divides each job's time by `--workers`, whatever the delay. But the two go together: while one of N busy
workers computes, the others deliver N − 1 gradients. So a sweep times such a cell as the N that would cause its delay.
"""

from collections.abc import Mapping
from typing import Any

from psgd.options.resolution import imposed_delay


def mean_imposed_delay(spec: str) -> float:
    return sum(imposed_delay(spec)) / 2


def timed_workers(options: Mapping[str, Any]) -> float:
    """N = 1 + mean delay × gradients per update, which may lie between two whole numbers."""
    if not options["delay"]:
        return options["workers"]
    workers = 1 + mean_imposed_delay(options["delay"]) * options["aggregate"]
    return workers if workers % 1 else int(workers)


def stretch(options: Mapping[str, Any]) -> float:
    """The sweep's seconds for each second in the run's folder."""
    return options["workers"] / timed_workers(options)


def retimed(summary: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    if not (options["delay"] and summary.get("train_seconds")):
        return summary
    seconds = summary["train_seconds"] * stretch(options)
    rate = summary["gradients_applied"] / seconds
    return summary | {"train_seconds": seconds, "gradients_per_second": rate, "timed_workers": timed_workers(options)}
