"""A problem as psgd sees it: its data, its model's state, and an engine for gradients.

NumPy and torch problems each have an adapter for the three.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np

from psgd.core.layout import Layout, Vector
from psgd.core.randomness import fresh_generator, seed_global_generators
from psgd.core.sampling import Feed, Rows

Weights = dict[str, np.ndarray]


def plain_name(name: str) -> str:
    """A tensor's name without the wrappers that torch.compile puts around a module."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


class Data(Protocol):
    samples: int

    def fingerprint(self) -> dict[str, str]:
        """A digest of each part."""

    def labels(self) -> np.ndarray:
        """Each row's label, for partitions."""

    def feed(self, by_options: Callable[[], Feed]) -> Feed:
        """The jobs' batches. `by_options` makes psgd's own sampler of these rows."""

    def attributes(self) -> dict[str, Any]:
        """Of the user's objects, in a form that is cheap to take and to compare."""

    def owners(self) -> list[object]:
        """The user's objects, whose attributes a fetch may change."""


class ModelState(ABC):
    """The problem's own named weights, and where they lie in a flat vector."""

    layout: Layout

    @abstractmethod
    def weights(self, tables: Sequence[np.ndarray] = ()) -> Weights:
        """As a run folder saves them, with any `tables` in place of the problem's own. They may be views."""

    def tables(self) -> list[np.ndarray]:
        """The problem's own, in the layout's order."""
        return []

    def load_tables(self, tables: Sequence[np.ndarray]) -> None:
        for own, table in zip(self.tables(), tables, strict=True):
            own[:] = table

    def weights_for_workers(self) -> Weights:
        stand_ins = [table[:0] for table in self.tables()]
        return {name: own for name, own in self.weights(stand_ins).items() if not any(own is s for s in stand_ins)}

    def copy_of_weights(self, tables: Sequence[np.ndarray] = ()) -> Weights:
        return {name: array.copy() for name, array in self.weights(tables).items()}

    @abstractmethod
    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        """Any that are not among them stay as they are."""

    @abstractmethod
    def pack(self, x: Vector) -> None:
        """Copy the problem's own weights into `x`."""

    @abstractmethod
    def unpack(self, x: Vector) -> None:
        """Copy `x` into the problem's own weights."""

    def structure(self) -> dict[str, str]:
        """How each part of the model takes part in training, by name."""
        return {}

    def attributes(self) -> dict[str, Any]:
        """The settings of the model's stock layers."""
        return {}

    def unsaved(self) -> Weights:
        """Arrays that the problem computes with and that are no weights. Ranks must agree on them too."""
        return {}

    def load_unsaved(self, arrays: Mapping[str, np.ndarray]) -> None:  # noqa: B027
        pass

    @abstractmethod
    def traceless(self) -> AbstractContextManager[None]:
        """Around a pass of psgd's own, which must not advance a counter that the user's code keeps."""

    def showing(self) -> AbstractContextManager[None]:
        """Around a callback, whose `model.eval()` or `model.train()` does not last."""
        return nullcontext()


class JobProgress(NamedTuple):
    job: int
    epoch: int  # the whole ones before the job's batch


COMPILED, TRACED, EAGER = "compiled", "traced", "eager"  # a graph made into machine code; one as it is; and none


class Choice(NamedTuple):
    kind: str
    why: str = ""  # it is not the kind that was asked for


class Staging(Protocol):
    """An engine's way to and from a device's memory."""

    def use(self, read: np.ndarray, result: np.ndarray, upcoming: Callable[[], np.ndarray | None]) -> None:
        """For the next job, the values lie there and not in its vectors. `upcoming` may have those of the job after."""


class Engine(ABC):
    """Computes at flat vectors, while it is bound to them."""

    evaluation_batch: int
    device = "cpu"
    uses_global_generators = True
    # Seeding takes a tenth of a small job. So an engine whose jobs seldom draw is only told the seed.
    seeds_itself, pending_seed = False, 0
    before_job: Callable[[JobProgress], None] | None = None
    staging: Staging | None = None
    square: float | None = None  # of the last gradient's norm, if the engine has it at hand

    @abstractmethod
    def bound(self, read: Vector, result: Vector) -> AbstractContextManager[None]:
        """Compute at `read`, into `result`. Afterwards the user's objects are as they were."""

    @abstractmethod
    def gradient(self, rows: Any, rng: np.random.Generator) -> float:
        """Write the rows' mean gradient, change the result's state in place, and return the mean loss.

        The rows are a `Batch` only if this engine's own data has made one.
        """

    def batches_of(self, rows: np.ndarray) -> Iterable[Rows]:
        """For an evaluation."""
        return (rows[start : start + self.evaluation_batch] for start in range(0, len(rows), self.evaluation_batch))

    def count(self, rows: Rows) -> float:
        """How many terms an evaluation's last loss, which was of these rows, is the mean of."""
        return len(rows)

    @abstractmethod
    def measure(self, rows: np.ndarray, briefly: bool) -> Mapping[str, float]:
        """An evaluation's metrics other than the loss and the gradient's norm on these training rows.

        `briefly` asks for no more test rows than that.
        """

    def choose(self, kind: str, is_proven: bool = False, must_pay: bool = False) -> Choice:
        """How to compute from now on, under the present threads. Unless the kind `is_proven`, it is tried first.

        That happens at the read, which must hold weights.
        """
        return Choice(EAGER)

    def seconds_of_a_job(self) -> float:
        """Of a trial, at the read."""
        return 0.0

    def seed(self, seed: int) -> None:
        seed_global_generators(seed)

    def evaluating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def check_batch_size(self, rows: int) -> None:  # noqa: B027
        """Before it is bound: refuse an epoch's short batch that the model would fail on."""


class Objective(NamedTuple):
    data: Data
    state: ModelState
    # A worker's engine, given its place among its host's workers. For None, a plain one on the CPU, for trials.
    engine: Callable[[int | None], Engine]
    settings: Mapping[str, Any]  # a library's global ones, which hold while an engine is bound


@contextmanager
def attributes_kept(owners: Iterable[object], fresh_generators: bool = True) -> Iterator[None]:
    """With `fresh_generators` in place of their own, a pass repeats itself and draws none of their numbers."""
    before = [(vars(owner), dict(vars(owner))) for owner in owners if isinstance(getattr(owner, "__dict__", 0), dict)]
    try:
        for attributes, saved in before if fresh_generators else ():
            attributes.update({name: fresh for name, part in saved.items() if (fresh := fresh_generator(part))})
        yield
    finally:
        for attributes, saved in before:
            attributes.clear()
            attributes.update(saved)
