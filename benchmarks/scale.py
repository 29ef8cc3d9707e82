"""How far several servers scale: rank 0's measured cost for a job, and the simulator's rates with that cost.

python benchmarks/scale.py

The simulated model stands for 11 million parameters on links of 10 Gbit/s. It has 400 times fewer on links that are as
much slower, so that a transfer takes as long.
"""

import functools
import itertools
import os
import tempfile
import time

import numpy as np
from emulated import Sized
from timing import medians, print_table, rate_of

import psgd
from psgd.host.launch_environment import launched_size
from psgd.runtimes.simulated_link import PAYLOAD

PARAMETERS, LINK, SHRUNK = 11_000_000, 10e9, 400  # the link in bits a second
GRADIENT_SECONDS = 0.25
UPDATE_SECONDS = 6.6e-3  # of one server for such a model, from overheads.py


class Stopwatch(psgd.Rule):
    def figures(self) -> dict[str, float]:
        is_a_rank = launched_size() != 1  # and not the trial of a rule
        if is_a_rank:
            os.nice(19)  # so that rank 0 always finds work waiting, and its time is not that of polling in vain
        return {"cpu": time.process_time() * is_a_rank}


def seconds_of_rank_0(servers: int) -> float:
    """Of its processor, for each job of a tiny model."""
    with tempfile.TemporaryDirectory() as out:
        options = {"transport": "messages", "eval_every": "never", "eval_samples": 1, "quiet": True, "out": out}
        metrics = psgd.train(Sized(1024), workers=6, servers=servers, seconds=3, rule=Stopwatch, **options).metrics
        return float(np.ptp(metrics.cpu) / metrics.version.max())


def main() -> None:
    costs = medians({servers: functools.partial(seconds_of_rank_0, servers) for servers in (1, 2, 4, 8)}, 3)
    print_table(["servers", "rank 0's µs for a job"], [[str(s), f"{1e6 * cost:.0f}"] for s, cost in costs.items()])
    each, fixed = np.polyfit(list(costs), list(costs.values()), 1)
    print(f"about {1e6 * fixed:.0f} µs, and {1e6 * each:.0f} µs for each server")
    rows = []
    for workers, servers in itertools.product((64, 256, 1024), (4, 16, 64)):
        cost = fixed + each * servers + UPDATE_SECONDS / servers
        limits = {
            "the workers": workers / GRADIENT_SECONDS,
            "the servers' links": servers * LINK * PAYLOAD / (32 * PARAMETERS),
            "rank 0": 1 / cost,
        }
        rate = rate_of(
            Sized(PARAMETERS // SHRUNK), algorithm="auto", simulate=True, workers=workers, servers=servers,
            link=f"{LINK / SHRUNK / 1e6:g}mbit", server_time=cost, worker_time=GRADIENT_SECONDS,
            updates=2000 + 2 * workers,
        )  # fmt: skip
        rows.append(
            [
                *map(str, (workers, servers, round(rate), *map(round, limits.values()))),
                min(limits, key=limits.__getitem__),
            ]
        )
    print_table(["workers", "servers", "gradients a second", *limits, "the limit"], rows)


if __name__ == "__main__":
    main()
