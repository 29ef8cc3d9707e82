"""What the server knows of its workers' streams: where their passes end, and where a resume can take them up.

A worker reads as many jobs ahead as it can hold, and sends its news before each result. So the scheduler
hears of a stream's end before it could start a job beyond it.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from psgd.core.limits import UNLIMITED
from psgd.core.sampling import Feed


class Bookmark(NamedTuple):
    turn: int  # of the next batch
    epoch: int
    state: Any = None  # the stream's own; None at the start of a pass


class StreamFeed(Feed, ABC):
    @abstractmethod
    def news(self, shard: int) -> list[Bookmark]:
        """Those that have been passed since the last call."""

    @abstractmethod
    def seek(self, shard: int, bookmark: Bookmark) -> None:
        """Before its first batch."""


class StreamBook:
    def __init__(self, workers: int, epochs: int | None, steps: int) -> None:
        """A job takes `steps` batches."""
        self._epochs, self._steps = epochs, steps
        self._starts: list[dict[int, int]] = [{0: 0} for _ in range(workers)]  # each pass's first turn
        self._bookmarks = [[Bookmark(0, 0)] for _ in range(workers)]
        self.resumed: list[Bookmark] = []  # by worker

    def hear(self, worker: int, news: list[Bookmark], unapplied: int) -> None:
        """`unapplied` is the turn of the worker's first job that is not yet applied."""
        self._starts[worker] |= {mark.epoch: mark.turn for mark in news if mark.state is None}
        marks = sorted([*self._bookmarks[worker], *news], key=lambda mark: mark.turn)
        latest = self._usable(marks, unapplied)[-1]
        self._bookmarks[worker] = [mark for mark in marks if mark.turn >= latest.turn]

    def jobs(self, worker: int) -> int:
        """In all, as far as is known."""
        end = None if self._epochs is None else self._starts[worker].get(self._epochs)
        return UNLIMITED if end is None else -(-end // self._steps)

    def whole_epochs(self, unapplied: list[int]) -> int:
        """That every stream has had."""
        return min(
            max(epoch for epoch, start in starts.items() if start <= turn * self._steps)
            for starts, turn in zip(self._starts, unapplied, strict=True)
        )

    def save_state(self, unapplied: list[int]) -> dict[str, Any]:
        latest = [tuple(self._usable(*each)[-1]) for each in zip(self._bookmarks, unapplied, strict=True)]
        return {"starts": [dict(starts) for starts in self._starts], "bookmarks": latest}

    def load_state(self, state: dict[str, Any]) -> None:
        self._starts, self.resumed = state["starts"], [Bookmark(*mark) for mark in state["bookmarks"]]
        self._bookmarks = [[mark] for mark in self.resumed]

    def _usable(self, marks: list[Bookmark], unapplied: int) -> list[Bookmark]:
        """The batch after a state is read under the seed of its pass's start, so it must be one that is skipped."""
        return [mark for mark in marks if mark.turn + (mark.state is not None) <= unapplied * self._steps]
