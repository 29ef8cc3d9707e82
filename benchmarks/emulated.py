"""Scaling with emulated compute: real ranks and real transfers, but each gradient is a sleep of a set length."""

import functools

import numpy as np
from peers import Trial, gradients_per_second
from timing import medians, print_table, rate_of

LENET, SYNTHETIC = 431_080, 46_380
STRAGGLER = (0.1,) * 7 + (0.5,)


class Sized:
    """Nothing but a model's size."""

    samples = 1000

    def __init__(self, dimension: int) -> None:
        self.dimension = dimension

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        return np.ones(self.dimension, np.float32)

    def gradient(self, x: np.ndarray, rows: np.ndarray, rng: np.random.Generator, out: np.ndarray) -> float:
        out[:] = 1
        return 0.0


def main() -> None:
    def scaled(dimension: int, workers: int, transport: str) -> float:
        return rate_of(Sized(dimension), workers=workers, updates=40 * workers, worker_time=0.1, transport=transport)

    shapes = [(size, n, way) for size, n in ((LENET, 8), (SYNTHETIC, 32)) for way in ("auto", "messages")]
    measures = {
        (size, n, way): functools.partial(scaled, size, n, way) for size, most, way in shapes for n in (1, most)
    }
    rates = medians(measures, 3)
    rows = [(f"{size:,}", str(n), way, f"{rates[size, n, way] / rates[size, 1, way]:.2f}") for size, n, way in shapes]
    print_table(("parameters", "workers", "transport", "speedup"), rows)

    straggling = medians(
        {
            "psgd": lambda: rate_of(Sized(SYNTHETIC), workers=8, updates=720, worker_time=STRAGGLER),
            "DDP": lambda: gradients_per_second(Trial("ddp", "mlp", 5, workers=8, step_seconds=STRAGGLER)),
        },
        3,
    )
    ratios = [(name, f"{rate:.1f}", f"{rate / straggling['DDP']:.2f}") for name, rate in straggling.items()]
    print_table(("8 workers, one 5× slower", "gradients a second", "ratio"), ratios)


if __name__ == "__main__":
    main()
