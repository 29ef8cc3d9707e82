"""Where the workers' time goes, and what crosses the server's link."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

QUICK_TRIP = 1e-3  # seconds; to hide a shorter one would cost more than it saves


@dataclass(slots=True)
class Traffic:
    """A transport's own count."""

    sent: int = 0  # bytes
    received: int = 0
    seconds: float = 0.0  # that jobs have spent on their way, there and back, or waiting for their turn


class Links(NamedTuple):
    """What is known before a run of the workers that are across a link which takes a while."""

    distant: Sequence[int] = ()
    lone_seconds: float = 0.0  # for which one job's bytes fill the link, one way; 0 if that was not timed

    @classmethod
    def of(cls, workers: Sequence[int], lone_seconds: float, round_trip: float) -> "Links":
        return cls(workers, lone_seconds) if lone_seconds + round_trip >= QUICK_TRIP else cls()


class TimeSheet:
    """A worker's time counts up to its last answer. What no other cause explains was spent waiting for the server."""

    def __init__(self, workers: int) -> None:
        self.waited = [0.0] * workers  # without a job, since the run began
        self.traffic = Traffic()
        self._earlier: dict[str, Any] = {}  # the totals before a resume
        self.start(0.0)

    def start(self, now: float) -> None:
        self._origin, self.last_answers = now, [now] * len(self.waited)
        self.computing = self.evaluating = self.bound = 0.0
        self.pipelined = 0

    def totals(self) -> dict[str, Any]:
        """As summary.json has them."""
        known = {"computing": self.computing, "evaluating": self.evaluating, "bound": self.bound}
        idle = max(0.0, sum(last - self._origin for last in self.last_answers) - sum(known.values()))
        link = min(idle, self.traffic.seconds)  # a pipeline hides the rest
        totals = {f"{use}_seconds": seconds for use, seconds in (known | {"link": link, "server": idle - link}).items()}
        totals |= {"bytes_sent": self.traffic.sent, "bytes_received": self.traffic.received}
        totals["jobs_pipelined"] = self.pipelined
        return {name: figure + self._earlier.get(name, 0) for name, figure in totals.items()}

    def save_state(self) -> dict[str, Any]:
        return {"waited": list(self.waited), "totals": self.totals()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.waited[: len(state["waited"])] = state["waited"]
        self._earlier = state.get("totals", {})
