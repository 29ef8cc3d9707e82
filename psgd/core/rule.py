"""The protocol of update rules. The base class is plain SGD."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from psgd.core.blas import add_scaled
from psgd.core.plain_state import restored


@dataclass(slots=True)
class Arrival:
    """What a rule knows of one gradient that is about to be applied."""

    job: int
    worker: int
    workers: int
    version: int
    delay: int
    samples: int
    x: np.ndarray  # the current parameters
    read: np.ndarray | None  # those that the gradient was taken at, if the rule `needs_read`
    aggregate: int = 1  # gradients in a full update


@dataclass(slots=True)
class Update:
    """What a rule knows of the update that it is about to make."""

    lr: float  # the step size: the option's, times `factor`
    factor: float  # from the schedule and the rule's scales; an optimizer applies it to step sizes of its own
    version: int
    samples: int
    worker: int  # whose result completed the update
    marks: np.ndarray  # which parameters have a gradient, in the problem's own encoding
    share: float = 1.0  # for a step to set: the part of its whole length that it made


class Rule:
    """How gradients become updates: x ← x − lr g, unless a subclass says otherwise.

    Override any of the methods. They run on the server, on flat NumPy vectors, in place. Keep whatever
    changes from update to update in `state`, so that checkpoints and replays see it.
    """

    needs_read = False
    state: dict[str, np.ndarray]

    def initial_state(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """The named arrays that become `self.state` before the first update.

        An override that has an argument `workers` gets their number. If a resume brings more, the saved state
        fills the first rows of each array or list that has grown.
        """
        return {}

    def correct(self, gradient: np.ndarray, arrival: Arrival) -> None:
        """Change one gradient, before it is averaged with the others of its update."""

    def scale(self, arrival: Arrival) -> float:
        """This gradient's factor on the step size."""
        return 1.0

    def step(self, x: np.ndarray, gradient: np.ndarray, update: Update) -> None:
        """Make one update from the mean gradient of its samples."""
        add_scaled(x, -update.lr, gradient)

    def end_epoch(self) -> None:
        """Called after each epoch's worth of gradients."""

    def figures(self) -> Mapping[str, float]:
        """Further columns for metrics.csv, taken at each evaluation."""
        return {}

    def observe(self, evaluation: Mapping[str, float]) -> None:
        """Called when an evaluation comes back. When that is depends on timing, so a replay skips it."""

    def own_lr(self) -> float | None:
        """The step size that `update.factor` multiplies, for a rule that has one of its own."""
        return None

    def evaluated_weights(self) -> np.ndarray | None:
        """The vector to evaluate and save, for a method that takes its gradients at another."""
        return None

    def save_state(self) -> Any:
        """Arrays, numbers and text, nested in dicts and lists."""
        return self.state

    def load_state(self, state: Any) -> None:
        self.state = restored(self.state, state)


def overrides(rule: Rule, method: str) -> bool:
    return getattr(type(rule), method) is not getattr(Rule, method)


def undeclared_state(rule: Rule) -> dict[str, Any]:
    """What a user's rule keeps beside `state`, unless it does its own saving."""
    if type(rule).__module__.startswith("psgd.") or overrides(rule, "save_state"):
        return {}
    return {name: value for name, value in vars(rule).items() if name != "state"}


def first_state(rule: Rule, x: np.ndarray, workers: int) -> Any:
    initial: Any = rule.initial_state
    return initial(x, workers=workers) if "workers" in inspect.signature(initial).parameters else initial(x)
