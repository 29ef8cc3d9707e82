"""What a run asks of a runtime, beyond executing actions on its workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from psgd.core.actions import Action, Workers
from psgd.core.layout import Vector
from psgd.runtimes.outcome import Outcome

Execute = Callable[[Iterable[Action]], None]
Tick = Callable[[float], Iterable[Action]]  # the chores that need no haste, given the run's clock
TICK = 0.05  # seconds between two; Open MPI kills a rank a quarter of a second after Ctrl-C


class Runtime(Workers, ABC):
    @abstractmethod
    def run(self, execute: Execute, tick: Tick) -> Outcome | None:
        """Tell the coordinator what happens, and execute its answers, until it is done. Returns a worker's failure."""

    @abstractmethod
    def now(self) -> float:
        """The run's clock."""

    @abstractmethod
    def snapshot(self, version: int) -> Vector:
        """The weights of the evaluation that is being reported. Kept only for a callback, or for `keep_best`."""

    def finish_writes(self) -> None:
        """Return once the iterate holds every update, where workers write to it themselves."""
