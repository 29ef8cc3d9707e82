"""What workers and run folders need of a problem. NumPy and torch problems each have an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from psgd.core.layout import Layout, Vector

Weights = dict[str, np.ndarray]


class Objective(ABC):
    """Holds one set of named weights of its own, and computes at flat vectors once it is bound to them."""

    layout: Layout
    samples: int
    evaluation_batch: int
    uses_global_generators = True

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

    @abstractmethod
    def measure(self, rows: np.ndarray) -> Mapping[str, float]:
        """An evaluation's figures other than the loss and the gradient's norm on these training rows."""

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

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        yield
