"""The simulator's cost for an update of a 100-dimensional quadratic, beside a bare loop with no bound or ledger."""

import functools
import heapq

import numpy as np
from timing import medians, print_table, seconds, summary_of

UPDATES, DIMENSION, LR = 200_000, 100, 1e-5
WORKERS = (100, 10_000)


def bare(workers: int) -> None:
    rng = np.random.default_rng(0)
    eigenvalues, x = np.arange(1, DIMENSION + 1) / DIMENSION, np.ones(DIMENSION)
    heap = [(rng.exponential(), worker, x.copy()) for worker in range(workers)]
    heapq.heapify(heap)
    for _ in range(UPDATES):
        now, worker, read = heapq.heappop(heap)
        x -= LR * (eigenvalues * read + rng.normal(0, 0.1, DIMENSION))
        heapq.heappush(heap, (now + rng.exponential(), worker, x.copy()))


def ours(workers: int) -> None:
    options = {"dimension": DIMENSION, "worker_time": "exponential:1", "updates": UPDATES, "lr": LR}
    summary_of("quadratic", simulate=True, workers=workers, **options)


def main() -> None:
    ours(1)
    measures = {(run.__name__, n): functools.partial(seconds, run, n) for n in WORKERS for run in (bare, ours)}
    costs = {key: 1e6 * taken / UPDATES for key, taken in medians(measures, 5).items()}
    rows = [
        (f"{n:,}", f"{costs['ours', n]:.1f}", f"{costs['bare', n]:.1f}", f"{costs['bare', n] / costs['ours', n]:.2f}")
        for n in WORKERS
    ]
    print_table(("workers", "psgd, µs", "bare loop, µs", "ratio of rates"), rows)


if __name__ == "__main__":
    main()
