"""Objectives written in NumPy: the protocol, and its adapter."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, runtime_checkable

import numpy as np

from psgd.core.fingerprint import digest
from psgd.core.layout import Layout, Segment, TableRows, Vector
from psgd.core.objective import Engine, ModelState, Objective, Weights, attributes_kept
from psgd.core.randomness import Purpose, Streams
from psgd.core.sampling import Feed
from psgd.core.tables import distinct_ids, kernels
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
    - `coordinates(rows)`, the distinct ones that these rows' terms depend on, or None if the problem is not sparse,
      with `sparse_gradient(x, coordinates, rows, rng, out)`, where `x` and `out` have just those coordinates;
    - `uses_global_generators = False`, if it draws from `rng` alone, which saves 5 µs a gradient.
    """

    samples: int

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        """The first iterate. A float32 vector trains in float32, and any other in float64."""
        raise NotImplementedError("a psgd.Problem needs initial(rng)")

    def gradient(self, x: np.ndarray, rows: np.ndarray, rng: np.random.Generator, out: np.ndarray) -> float:
        """Write the mean gradient of these rows at `x` into `out`, and return their mean loss."""
        raise NotImplementedError("a psgd.Problem needs gradient(x, rows, rng, out)")


def numpy_objective(problem: Problem, batch_size: int, seed: int, is_table: bool = False) -> Objective:
    """If the vector `is_table`, each coordinate is a row of it."""
    state, engine = (_Table, _SparseGradient) if is_table else (_Iterate, _OwnGradient)
    return Objective(_Rows(problem), state(problem, seed), lambda place: engine(problem, batch_size), {})


def is_sparse(problem: Any) -> bool:
    if not (hasattr(problem, "coordinates") and hasattr(problem, "sparse_gradient") and problem.samples):
        return False
    nearest: Any = next(
        (vars(kind) for kind in type(problem).__mro__ if {"gradient", "sparse_gradient"} & vars(kind).keys()), {}
    )
    if "gradient" in nearest and "sparse_gradient" not in nearest:  # a subclass has changed one and not the other
        return False
    with attributes_kept([problem]):
        return problem.coordinates(np.arange(1)) is not None


class _Iterate(ModelState):
    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem = problem
        first = np.asarray(problem.initial(Streams(seed, Purpose.INITIAL).at()))
        if first.ndim != 1 or not first.size or first.dtype.kind not in "fiu":
            raise InputError(f"initial() must return a vector of real numbers, not {first.dtype}{list(first.shape)}")
        self._own = first.astype(np.float32 if first.dtype == np.float32 else np.float64)
        self.layout = Layout([Segment("x", first.shape, self._own.dtype)])

    def weights(self, tables: Sequence[np.ndarray] = ()) -> Weights:
        return {"x": tables[0] if tables else self._own}

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        self._own[:] = weights.get("x", self._own)

    def pack(self, x: Vector) -> None:
        x.parameters[:] = self._own

    def unpack(self, x: Vector) -> None:
        self._own[:] = x.parameters

    def traceless(self) -> AbstractContextManager[None]:
        return attributes_kept([self._problem])


class _Table(_Iterate):
    def __init__(self, problem: Problem, seed: int) -> None:
        super().__init__(problem, seed)
        self.layout = Layout([], tables=self.layout.parameters)

    def tables(self) -> list[np.ndarray]:
        return [self._own]

    def pack(self, x: Vector) -> None:
        pass

    def unpack(self, x: Vector) -> None:
        pass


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

    def feed(self, by_options: Callable[[], Feed]) -> Feed:
        return by_options()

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
        return _checked_loss(self._problem.gradient(self._x, rows, rng, self._out))

    def measure(self, rows: np.ndarray, briefly: bool) -> Mapping[str, float]:
        return self._problem.evaluate(self._x) if hasattr(self._problem, "evaluate") else {}


class _SparseGradient(_OwnGradient):
    @contextmanager
    def bound(self, read: Vector, result: Vector) -> Iterator[None]:
        self._read, self._result = read, result
        kernels().distinct(np.zeros(0, np.int64))  # loaded now, before the clock starts
        try:
            yield
        finally:
            del self._read, self._result

    def gradient(self, rows: np.ndarray, rng: np.random.Generator) -> float:
        problem: Any = self._problem
        named = np.asarray(problem.coordinates(rows))
        if named.ndim != 1 or (named.size and named.dtype.kind not in "iu"):
            raise InputError(
                f"coordinates() must return a vector of whole numbers, not {named.dtype}{list(named.shape)}"
            )
        ids, _ = distinct_ids(self._read.layout, 0, named.astype(np.int64))
        if len(ids) < len(named):
            raise InputError("coordinates() must name each coordinate once; pass them through numpy.unique")
        (x,) = self._read.fetch([(0, ids)])
        self._result.rows = [TableRows(0, ids, out := np.zeros_like(x))]
        return _checked_loss(problem.sparse_gradient(x[:, 0], named, rows, rng, out[:, 0]))

    def measure(self, rows: np.ndarray, briefly: bool) -> Mapping[str, float]:
        if not hasattr(self._problem, "evaluate"):
            return {}
        (x,) = self._read.fetch([(0, np.arange(self._read.layout.tables[0].size))])
        return self._problem.evaluate(x[:, 0])


def _checked_loss(loss: Any) -> float:
    try:
        return float(loss)
    except TypeError:
        raise InputError(
            f"gradient() must write into `out` and return the loss, but returned {type(loss).__name__}"
        ) from None
