"""Objectives written in NumPy: the protocol, and its adapter."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, runtime_checkable

import numpy as np

from psgd.core.fingerprint import digest
from psgd.core.layout import Layout, Segment, Vector
from psgd.core.objective import Engine, ModelState, Objective, Weights, attributes_kept
from psgd.core.randomness import Purpose, Streams
from psgd.errors import InputError
from psgd.options.parsing import checked, whole


@runtime_checkable
class Problem(Protocol):
    """The mean of `samples` terms, to be minimised over a vector. Subclass it, or just match it.

    A problem may also have:

    - `defaults`, a dict of options such as `batch_size`, `lr` and `epochs`;
    - `lr_delay`, the largest mean delay that this `lr` has room for; it shrinks in proportion for a larger one;
    - `evaluate(x)`, which returns more metrics for each evaluation, such as `test_accuracy`;
    - `evaluation_batch`, the rows that an evaluation may take at once, if that is more than a job does;
    - `labels`, one for each row, which partitions by label need;
    - `fingerprint()`, a dict of whatever identifies the data, if its public arrays do not;
    - `constants(x)`, its exact smoothness and noise for `psgd.theory`, as docs/theory.md describes;
    - `uses_global_generators = False`, if it draws from `rng` alone, which saves 5 µs a gradient.
    """

    samples: int

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        """The first iterate. A float32 vector trains in float32, and any other in float64."""
        raise NotImplementedError("a psgd.Problem needs initial(rng)")

    def gradient(self, x: np.ndarray, rows: np.ndarray, rng: np.random.Generator, out: np.ndarray) -> float:
        """Write the mean gradient of these rows at `x` into `out`, and return their mean loss."""
        raise NotImplementedError("a psgd.Problem needs gradient(x, rows, rng, out)")


def numpy_objective(problem: Problem, batch_size: int, seed: int) -> Objective:
    return Objective(_Rows(problem), _Iterate(problem, seed), lambda place: _OwnGradient(problem, batch_size), {})


class _Iterate(ModelState):
    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem = problem
        first = np.asarray(problem.initial(Streams(seed, Purpose.INITIAL).at()))
        if first.ndim != 1 or not first.size or first.dtype.kind not in "fiu":
            raise InputError(f"initial() must return a vector of real numbers, not {first.dtype}{list(first.shape)}")
        self._own = first.astype(np.float32 if first.dtype == np.float32 else np.float64)
        self.layout = Layout([Segment("x", first.shape, self._own.dtype)])

    def weights(self) -> Weights:
        return {"x": self._own}

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        self._own[:] = weights["x"]

    def pack(self, x: Vector) -> None:
        x.parameters[:] = self._own

    def unpack(self, x: Vector) -> None:
        self._own[:] = x.parameters

    def traceless(self) -> AbstractContextManager[None]:
        return attributes_kept([self._problem])


class _Rows:
    def __init__(self, problem: Problem) -> None:
        self._problem, self.samples = problem, checked("a problem's samples", whole(0), problem.samples)

    def fingerprint(self) -> dict[str, str]:
        if hasattr(self._problem, "fingerprint"):
            parts = self._problem.fingerprint()
        else:
            attributes = getattr(self._problem, "__dict__", {}).items()
            parts = {name: part for name, part in attributes if name[0] != "_" and hasattr(part, "shape")}
        return {"samples": str(self.samples)} | {name: digest(part) for name, part in parts.items()}

    def attributes(self) -> dict[str, Any]:
        return {}  # they are the model's too, and a gradient may change any

    def owners(self) -> list[object]:
        return []

    def labels(self) -> np.ndarray:
        labels = np.asarray(getattr(self._problem, "labels", None))
        if labels.shape != (self.samples,):
            raise InputError("a partition by label needs a problem with `labels`, one for each row")
        return labels


class _OwnGradient(Engine):
    def __init__(self, problem: Problem, batch_size: int) -> None:
        self._problem, self.uses_global_generators = problem, getattr(problem, "uses_global_generators", True)
        self.evaluation_batch = checked("evaluation_batch", whole(1), getattr(problem, "evaluation_batch", batch_size))

    @contextmanager
    def bound(self, read: Vector, result: Vector) -> Iterator[None]:
        self._x, self._out = read.parameters[:], result.parameters
        self._x.flags.writeable = False
        try:
            yield
        finally:
            del self._x, self._out

    def gradient(self, rows: np.ndarray, rng: np.random.Generator) -> float:
        loss = self._problem.gradient(self._x, rows, rng, self._out)
        try:
            return float(loss)
        except TypeError:
            raise InputError(
                f"gradient() must write into `out` and return the loss, but returned {type(loss).__name__}"
            ) from None

    def measure(self, rows: np.ndarray, briefly: bool) -> Mapping[str, float]:
        return self._problem.evaluate(self._x) if hasattr(self._problem, "evaluate") else {}
