"""How long workers take over a gradient, for the simulator and for emulated slow workers."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from psgd.core.randomness import draws
from psgd.errors import InputError
from psgd.options.parsing import Expected, build_from_spec, not_negative, positive

# For a worker, the seconds of its jobs one after another.
WorkerTimes = Callable[[int], Iterator[float]]


def _exponential(rng: np.random.Generator, mean: float) -> Iterator[float]:
    positive(mean)
    return draws(lambda count: rng.exponential(mean, count))


def _lognormal(rng: np.random.Generator, mean: float, sigma: float = 1.0) -> Iterator[float]:
    """`sigma` is the standard deviation of the time's logarithm."""
    if sigma > 10:
        raise Expected("a sigma of at most 10")
    centre = np.log(positive(mean)) - sigma**2 / 2
    return draws(lambda count: rng.lognormal(centre, sigma, count))


def _pareto(rng: np.random.Generator, mean: float, shape: float = 2.0) -> Iterator[float]:
    if shape <= 1:
        raise Expected("a shape above 1, since the mean is infinite otherwise")
    least = positive(mean) * (shape - 1) / shape
    return draws(lambda count: least * (1 + rng.pareto(shape, count)))


LAWS: dict[str, Callable[..., Iterator[float]]] = {
    "constant": lambda rng, seconds: itertools.repeat(float(seconds)),
    "exponential": _exponential,
    "lognormal": _lognormal,
    "pareto": _pareto,
}


def worker_times(spec: str, rng: np.random.Generator) -> WorkerTimes:
    """From a law, or from seconds that are cycled over the workers."""
    if spec[:1].isalpha():
        law = build_from_spec("--worker-time", spec, LAWS, rng)
        return lambda worker: law
    try:
        seconds = [not_negative(word) for word in spec.split(",")]
    except Expected:
        raise InputError(
            f"--worker-time must be seconds (0.1 or 0.1,0.5), a law (exponential:0.1) or ledger:RUN, not {spec!r}"
        ) from None
    return lambda worker: itertools.repeat(seconds[worker % len(seconds)])


def recorded_times(recorded: Sequence[Sequence[float]]) -> WorkerTimes:
    """Each worker repeats one recorded worker's times. Those who share a record start at different places."""

    def times(worker: int) -> Iterator[float]:
        lap, which = divmod(worker, len(recorded))
        record = recorded[which]
        return (record[place % len(record)] for place in itertools.count(lap * 7919))

    return times


def summed(times: WorkerTimes, steps: int) -> WorkerTimes:
    """For jobs of so many gradients."""
    return times if steps == 1 else lambda worker: map(sum, zip(*[times(worker)] * steps, strict=True))
