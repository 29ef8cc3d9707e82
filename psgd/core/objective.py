"""What workers and run folders need of a problem. NumPy and torch problems each have an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from psgd.core.layout import Layout, Vector

Weights = dict[str, np.ndarray]


class Objective(ABC):
    """Holds one set of named weights of its own, and computes at flat vectors once it is bound to them."""

    layout: Layout
    samples: int
    evaluation_batch: int
    settings: Mapping[str, Any] = {}  # a library's global ones, which hold while the objective is borrowed
    uses_global_generators = True
    is_counting = False  # whether `count` is wanted of training jobs too, and not of evaluations alone
    takes_shortcuts = True  # whether faster code may stand in for the user's own

    @abstractmethod
    def weights(self) -> Weights:
        """The problem's own weights, as a run folder saves them. They may be views."""

    def copy_of_weights(self) -> Weights:
        return {name: array.copy() for name, array in self.weights().items()}

    @abstractmethod
    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        """Replace the problem's own weights."""

    @abstractmethod
    def pack(self, x: Vector) -> None:
        """Copy the problem's own weights into `x`."""

    @abstractmethod
    def unpack(self, x: Vector) -> None:
        """Copy `x` into the problem's own weights."""

    @abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """A digest of each part of the data."""

    @abstractmethod
    def labels(self) -> np.ndarray:
        """Each row's label, for partitions."""

    @abstractmethod
    def bind(self, read: Vector, result: Vector) -> None:
        """From now on compute at `read`, into `result`."""

    @abstractmethod
    def gradient(self, rows: np.ndarray, rng: np.random.Generator) -> float:
        """Write the rows' mean gradient, change the result's buffers in place, and return the mean loss."""

    def count(self, rows: np.ndarray) -> float:
        """How many terms the last loss, which was of these rows, is the mean of."""
        return len(rows)

    @abstractmethod
    def measure(self, rows: np.ndarray, briefly: bool) -> Mapping[str, float]:
        """An evaluation's figures other than the loss and the gradient's norm on these training rows.

        `briefly` asks for no more test rows than that.
        """

    def structure(self) -> dict[str, str]:
        """How each part of the model takes part in training, by name, beyond its shape."""
        return {}

    def check_batch_size(self, rows: int) -> None:  # noqa: B027
        """Refuse now an epoch's short batch that the model would fail on."""

    def unsaved_state(self) -> Weights:
        """Arrays that the problem computes with and that are no weights. Ranks must agree on them too."""
        return {}

    def load_unsaved_state(self, arrays: Mapping[str, np.ndarray]) -> None:  # noqa: B027
        pass

    def seed(self, seed: int) -> None:  # noqa: B027
        """Seed any global generator beside those of NumPy and `random`."""

    def place(self, worker_on_host: int) -> str:
        """Choose this worker's device, and return its name."""
        return "cpu"

    @abstractmethod
    def borrowed(self) -> AbstractContextManager[None]:
        """Around all computing: afterwards the user's objects are as they were, and nothing is bound."""

    @abstractmethod
    def traceless(self) -> AbstractContextManager[None]:
        """Around a pass of psgd's own, which must not advance a counter that the user's code keeps."""

    @contextmanager
    def showing(self) -> Iterator[None]:
        """Around a callback, whose `model.eval()` or `model.train()` does not last."""
        yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        yield


@contextmanager
def attributes_kept(owners: Iterable[object]) -> Iterator[None]:
    before = [(vars(owner), dict(vars(owner))) for owner in owners if hasattr(owner, "__dict__")]
    try:
        yield
    finally:
        for attributes, saved in before:
            attributes.clear()
            attributes.update(saved)
