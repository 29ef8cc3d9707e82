"""Several servers behind the interface of one. Its state is that of a single server, so any number can take it up."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np

from psgd.core.cuts import Cuts, StateCuts
from psgd.core.job import Job
from psgd.core.layout import Fetch, Vector, Wanted
from psgd.core.overlap import Overlap
from psgd.core.server import Server
from psgd.core.shard_memory import ShardMemory

Call = Callable[[Any], Any]  # on a part's server; it may have to be pickled
_ALIKE_ON_ALL = ("version", "applied", "jobs_per_epoch", "overwritten", "rule", "lr", "metrics")


class CutServer(ABC):
    """`here` are the parts in this process, from the first on. A job's share in the ledger is the first part's."""

    def __init__(self, cuts: Cuts, here: Sequence[Any]) -> None:
        self.cuts, self.here, self.first = cuts, here, here[0]
        has_optimizer = isinstance(getattr(self.first.stepper, "cuts", None), StateCuts)
        self.stepper: Any = _Optimizers(self, self.first.stepper) if has_optimizer else self.first.stepper

    def __getattr__(self, name: str) -> Any:
        if name in _ALIKE_ON_ALL:
            return getattr(self.first, name)
        raise AttributeError(name)

    @abstractmethod
    def ask_each(self, call_for: Callable[[int], Call]) -> list[Any]:
        """The answers, by part."""

    @abstractmethod
    def tell(self, call: Call) -> None:
        """All parts, without waiting."""

    def ask(self, call: Call) -> list[Any]:
        return self.ask_each(lambda part: call)

    def discard_open_update(self) -> None:
        self.tell(methodcaller("discard_open_update"))

    def observe(self, evaluation: Mapping[str, float]) -> None:
        self.tell(methodcaller("observe", evaluation))

    def hold(self, holder: Hashable, version: int) -> None:
        for server in self.here:
            server.hold(holder, version)

    def release(self, job: Job) -> None:
        for server in self.here:
            server.release(job)

    def release_evaluations(self, last: int) -> None:
        self.tell(methodcaller("release_evaluations", last))

    def evaluated_iterate(self) -> Vector:
        return self.cuts.joined(self.ask(functools.partial(_bytes_of, "evaluated_iterate")))

    def averaged_iterate(self) -> Vector | None:
        raws = self.ask(functools.partial(_bytes_of, "averaged_iterate"))
        return None if raws[0] is None else self.cuts.joined(raws)

    def table_weights(self, version: int | None = None) -> list[np.ndarray]:
        return self._joined_tables(self.ask(methodcaller("table_weights", version))) if self.cuts.whole.tables else []

    def is_finite(self) -> bool:
        return all(self.ask(methodcaller("is_finite")))

    def check_state(self) -> None:
        self.ask(methodcaller("check_state"))

    def save_state(self) -> dict[str, Any]:
        states = self.ask(methodcaller("save_state"))
        of = {key: [state[key] for state in states] for key in states[0]}
        by_rule = zip(self.first.rules, zip(*of["rules"], strict=True), strict=True)
        return states[0] | {
            "x": self.cuts.joined(of["x"]).raw,
            "rules": [self._cuts_for(rule).joined_state(own) for rule, own in by_rule],
            "rule_attributes": self.cuts.joined_state(of["rule_attributes"]),
            **({"tables": self._joined_tables(of["tables"])} if "tables" in of else {}),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        whole, cuts = Vector(self.cuts.whole), self.cuts
        end = cuts.whole.state_region.stop
        whole.raw[:end] = state["x"][:end]

        def loading(part: int) -> Call:
            cuts.cut(whole, part, x := Vector(cuts.layouts[part]))
            by_rule = zip(self.first.rules, state["rules"], strict=True)
            own = {
                "x": x.raw,
                "rules": [self._cuts_for(rule).state_of(saved, part) for rule, saved in by_rule],
                "rule_attributes": cuts.state_of(state.get("rule_attributes", {}), part),
                "tables": [cuts.table_of(table, part) for table in state.get("tables", ())],
            }
            return methodcaller("load_state", state | own)

        self.ask_each(loading)

    def _joined_tables(self, by_part: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        return list(map(self.cuts.joined_table, zip(*by_part, strict=True)))

    def _cuts_for(self, rule: Any) -> Any:
        if isinstance(rule, Overlap):
            return _UsualSquares
        if isinstance(rule, ShardMemory):
            return _ButForMarks(self.cuts)
        return rule.cuts if rule is self.first.stepper and self.stepper is not rule else self.cuts


def _bytes_of(method: str, server: Server) -> np.ndarray | None:
    return (vector := getattr(server, method)()) and vector.raw


class _UsualSquares:
    """Each part guards against its own spikes. After a resume it learns anew what is usual."""

    @staticmethod
    def joined_state(states: Sequence[dict[str, np.ndarray]]) -> Any:
        return {"usual_square": sum(state["usual_square"] for state in states)}

    @staticmethod
    def state_of(state: Any, part: int) -> Any:
        return {"usual_square": np.zeros(1)}


class _ButForMarks:
    """Those are whole on every part, even where there are as many as the vector has values."""

    def __init__(self, cuts: Cuts) -> None:
        self._cuts = cuts

    def joined_state(self, states: Sequence[Any]) -> Any:
        return self._cuts.joined_state(states) | {"marks": states[0]["marks"]}

    def state_of(self, state: Any, part: int) -> Any:
        return self._cuts.state_of(state, part) | {"marks": state["marks"]}


def _on_stepper(call: Call, server: Server) -> Any:
    return call(server.stepper)


class _Optimizers:
    """The parts' copies of a torch optimizer, as one. All have the same settings, so the first one's log serves."""

    hooked = None

    def __init__(self, server: CutServer, first: Any) -> None:
        self._server, self._cuts, self.log = server, first.cuts, first.log

    def take_first_state(self) -> Any:
        states = self._ask(methodcaller("take_first_state"))
        return self._cuts.joined_state(states) if any(states) else None

    def state_for_user(self) -> Any:
        return self._cuts.joined_state(self._ask(methodcaller("state_for_user")))

    def load_state(self, state: Any) -> None:
        self._give("load_state", state)

    def start_from(self, state: Any) -> None:
        self._give("start_from", state)

    def _ask(self, call: Call) -> list[Any]:
        return self._server.ask(functools.partial(_on_stepper, call))

    def _give(self, method: str, state: Any) -> None:
        self._server.ask_each(
            lambda part: functools.partial(_on_stepper, methodcaller(method, self._cuts.state_of(state, part)))
        )


class ServersInProcess(CutServer):
    """For the simulator and replay, which hand it whole vectors and read a whole iterate."""

    def __init__(self, cuts: Cuts, parts: Sequence[Server]) -> None:
        super().__init__(cuts, parts)
        self.x = cuts.joined([part.x.raw for part in parts])
        self._vectors = [(Vector(layout), Vector(layout)) for layout in cuts.layouts]

    def ask_each(self, call_for: Callable[[int], Call]) -> list[Any]:
        answers = [call_for(part)(server) for part, server in enumerate(self.here)]
        self._join()
        return answers

    def tell(self, call: Call) -> None:
        for server in self.here:
            call(server)

    def take(self, job: Job, result: Vector, read: Vector) -> None:
        for part, (own_result, own_read) in enumerate(self._vectors):
            self.cuts.cut_result(result, part, own_result)
            self.cuts.cut(read, part, own_read)
            self.here[part].take(job, own_result, own_read)

    def update(self) -> None:
        square = sum(server.finish_mean() for server in self.here)
        for server in reversed(self.here):
            server.apply_mean(square)
        self._join()

    def fetcher(self, version: int) -> Fetch | None:
        def ask(requests: list[Wanted]) -> list[list[np.ndarray]]:
            return [server.fetcher(version)(wanted) for server, wanted in zip(self.here, requests, strict=True)]

        return functools.partial(self.cuts.fetched, ask=ask) if self.cuts.whole.tables else None

    def _join(self) -> None:
        self.cuts.joined(list(map(attrgetter("x.raw"), self.here)), self.x)
