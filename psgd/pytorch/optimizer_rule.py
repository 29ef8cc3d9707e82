"""A torch optimizer, and its scheduler, as the server's rule."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from psgd.core.cuts import Cuts
from psgd.core.fingerprint import differences
from psgd.core.objective import ModelState
from psgd.core.overlap import Overlap
from psgd.core.plain_state import restored_attributes, saved_attributes
from psgd.core.rule import Rule, Update
from psgd.core.tables import RowMethod
from psgd.errors import InputError
from psgd.host.mapped import moved_out
from psgd.options.declared import Options, is_built_scheduler, is_object
from psgd.pytorch import optimizers
from psgd.pytorch.combined import members_of
from psgd.pytorch.cut_state import OptimizerCuts
from psgd.pytorch.flat_model import SPARSE, Slot
from psgd.pytorch.hooks import Hooked
from psgd.pytorch.state import TorchState
from psgd.pytorch.steering import Steering
from psgd.pytorch.tables import ROW_METHODS, moves_other_rows
from psgd.pytorch.tensors import to_arrays, to_tensor, to_tensors


class TorchOptimizer(Rule):
    """Steps views of the flat vector. `update.factor` multiplies each group's own step size.

    `log` gathers what a replay needs: first the optimizer's description, then each change of its settings
    with the first version to use it. A replay follows that log and runs no scheduler, so
    it needs none of the user's functions, and does not depend on when an evaluation came back.
    """

    _observations_lag = 0  # versions, until a change that an evaluation caused is first used

    def __init__(
        self,
        slots: Sequence[Slot],
        build: optimizers.Build | None,
        users_own: bool,
        make_scheduler: Callable[[Any], Any] | None = None,
        interval: str | None = None,
        hooked: Hooked | None = None,
    ) -> None:
        self.hooked = hooked
        # These three are set before `initial_state`.
        self.cuts: OptimizerCuts | None = None  # if it steps only a part
        self.steered_by: Overlap | None = None
        self.tables: dict[str, np.ndarray] = {}  # the server's, by name
        self._slots, self._build, self._users_own = slots, build, users_own
        self._make_scheduler, self._interval = make_scheduler, interval
        self._gradient_views: dict[int, tuple[np.ndarray, list[torch.Tensor]]] = {}
        self._scheduler: Any = None
        self._version = self._epochs = self._epochs_observed = 0
        self._change: dict[str, Any] | None = None
        self.log: list[dict[str, Any]] = []

    def initial_state(self, x: np.ndarray) -> dict[str, np.ndarray]:
        self._x, self._homes = x, self._views(x)
        self._parameters = self.hooked.parameters if self.hooked else [nn.Parameter(view) for view in self._homes]
        self._table_weights = [nn.Parameter(torch.from_numpy(table)) for table in self.tables.values()]
        with self._on_the_iterate():
            assert self._build
            self.optimizer = self._build([*self._parameters, *self._table_weights])
            optimizers.fit_state(self.optimizer)
        self._steering = self.steered_by and Steering(self.steered_by, self.optimizer, self._parameters, self._slots, x)
        self._has_sparse_gradients = self._users_own and any(slot.row_marks for slot in self._slots)
        self._in_place = optimizers.is_torchs_own(self.optimizer) and not self.hooked
        self._has_modes = optimizers.has_modes(self.optimizer)
        places = optimizers.group_places(self.optimizer)
        self._table_groups = [places.get(id(weight)) for weight in self._table_weights]
        if self._make_scheduler:
            for each in (self.optimizer, *members_of(self.optimizer)):
                each._opt_called = True  # type: ignore[attr-defined]  # it may have nothing to step itself
            self._scheduler = self._make_scheduler(self.optimizer)
            if getattr(self._scheduler, "optimizer", None) not in (self.optimizer, *members_of(self.optimizer)):
                raise InputError("lr_scheduler= must return a scheduler of the optimizer that it is given")
            if not (self._interval or isinstance(self._scheduler, ReduceLROnPlateau)):
                raise InputError('lr_scheduler= needs lr_scheduler_interval="update" or "epoch", to say when it steps')
        names = dict(zip(map(id, (*self._parameters, *self._table_weights)), self._names(), strict=True))
        # As the user gave it, for a replay to start from.
        first = self.save_state() if self.optimizer.state else None
        self._first_state = copy.deepcopy(first) if self._has_modes else first
        self._enter_training()
        self._logged = optimizers.settings_of(self.optimizer)
        members = [[names.get(id(p)) for p in group["params"]] for group in self.optimizer.param_groups]
        if self.cuts:
            order = {name: place for place, name in enumerate(self._names())}
            self.cuts.places = [order.get(name or "") for group in members for name in group]
        self.log.append(
            {
                **optimizers.described(self.optimizer),
                "parameters": members,
                "scheduler": self._scheduler and type(self._scheduler).__name__,
                "groups": self._logged,
                "users_own": self._users_own,
            }
            | ({"hooks": len(optimizers.hooks_of(self.optimizer))} if self.hooked else {})
        )
        return {}

    def follow(self, script: Iterator[dict[str, Any]]) -> None:
        """Before `initial_state`: be the optimizer of this log. One that is not torch's own must have been given."""
        self._script, self._change = script, next(script)
        self._make_scheduler = self._interval = None
        if recorded := optimizers.from_record(self._change, self._names()):
            if not self.hooked:  # a run of format version 1 did not record its hooks
                self._build, self._users_own = recorded, self._change["users_own"]
        elif not self._users_own:
            kind = self._change["optimizer"] + " with hooks" * bool(self._change.get("hooks"))
            raise InputError(f"the run's optimizer is {kind}; pass one as psgd.replay(..., optimizer=)")

    def step(self, x: np.ndarray, gradient: np.ndarray, update: Update) -> None:
        groups = self.optimizer.param_groups
        self._follow_until(update.version)
        own = [group["lr"] for group in groups]
        if update.factor != 1:
            for group in groups:
                group["lr"] = group["lr"] * update.factor
        if not self._slots:  # the model is all tables
            pass
        elif self._in_place:
            self._attach(gradient, update.marks)
            if self._steering:
                self._steering.prepare(gradient, update)
                if self._has_sparse_gradients:  # those are copies, of the gradient as it was
                    self._attach(gradient, update.marks)
            self.optimizer.step()
        else:
            with self._on_the_iterate(), self.hooked.stepping() if self.hooked else nullcontext():
                self._attach(gradient, update.marks)
                self.optimizer.step()
                self._take_assigned()
        if update.factor != 1:
            for group, lr in zip(groups, own, strict=True):
                group["lr"] = lr
        self._version = update.version + 1
        self._step_scheduler("update")

    def row_method(self, table: int, update: Update) -> RowMethod | None:
        """Before `step`, for each table that has a gradient. None if no optimizer has it."""
        self._follow_until(update.version)
        if (place := self._table_groups[table]) is None:
            return None
        (member, group), weight = optimizers.groups_of(self.optimizer)[place], self._table_weights[table]
        if moves_other_rows(group):
            raise InputError(
                f"the scheduler has turned on momentum or weight decay for the table {[*self.tables][table]}"
            )
        state = {} if type(member) is torch.optim.SGD else member.state[weight]
        return ROW_METHODS[type(member)](weight, group, float(group["lr"]) * update.factor, state)

    def end_epoch(self) -> None:
        self._epochs += 1
        self._step_scheduler("epoch")

    def observe(self, evaluation: Mapping[str, float]) -> None:
        is_due = self._interval != "epoch" or self._epochs > self._epochs_observed
        if isinstance(self._scheduler, ReduceLROnPlateau) and is_due:
            self._epochs_observed = self._epochs
            watched = ("test_loss", "loss") if self._scheduler.mode == "min" else ("test_accuracy", "accuracy")
            name = next((name for name in watched if name in evaluation), None)
            if name is None:
                raise InputError("ReduceLROnPlateau(mode='max') watches test_accuracy, which this problem lacks")
            self._scheduler.step(evaluation[name])
            self._log_changes(self._version + self._observations_lag)

    def own_lr(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def skip_warm_up(self) -> None:
        """For trial updates, which show nothing at the step size of 0 that a built scheduler may have left."""
        for group in self.optimizer.param_groups:
            group["lr"] = group.get("initial_lr", group["lr"])

    def evaluated_weights(self) -> np.ndarray | None:
        if not self._has_modes:
            return None
        with self._in_eval_mode():
            return self._x.copy()

    def save_state(self) -> Any:
        if self.hooked:
            self.hooked.check()
        scheduler = self._scheduler and _saved_scheduler(self._scheduler)
        counts = {"version": self._version, "epochs_unobserved": self._epochs - self._epochs_observed}
        return optimizers.saved_state(self.optimizer) | {"scheduler": scheduler} | counts

    def state_for_user(self) -> Any:
        """The state that goes with the evaluated weights."""
        if not self._has_modes:
            return self.save_state()
        with self._in_eval_mode():
            return copy.deepcopy(self.save_state())

    def load_state(self, state: Any) -> None:
        if self._scheduler:
            given = _arguments_of(self._scheduler)
            load_scheduler(self._scheduler, state["scheduler"])
            for name in differences(saved := _arguments_of(self._scheduler), given):
                raise InputError(
                    f"cannot resume: the scheduler has changed; {name} was {saved.get(name)} and is {given.get(name)}"
                )
        with self._on_the_iterate():
            optimizers.load_state(self.optimizer, state)
        self._enter_training()
        self._version, self._logged = state["version"], optimizers.settings_of(self.optimizer)
        self._first_state = state if self.optimizer.state and not self._version else None
        self._epochs, self._epochs_observed = state.get("epochs_unobserved", 0), 0
        self.log.clear()
        while self._change is not None and self._change.get("version", 0) < self._version:  # the state has these
            self._change = next(self._script, None)

    def start_from(self, state: Any) -> None:
        """For a run that begins again. A server that died has taken the state of the tables with it."""
        optimizers.load_state(self.optimizer, state)
        self._first_state = None

    def take_first_state(self) -> Any:
        """Once, before the first step."""
        state, self._first_state = self._first_state, None
        return state

    def _names(self) -> list[str]:
        return [*(slot.name for slot in self._slots), *self.tables]

    def _follow_until(self, version: int) -> None:
        while self._change is not None and self._change.get("version", 0) <= version:
            for group, settings in zip(self.optimizer.param_groups, self._change["groups"], strict=True):
                group.update(optimizers.from_json(settings))
            self._change = next(self._script, None)

    def _on_the_iterate(self) -> AbstractContextManager[None]:
        return self.hooked.bound_to(self._homes) if self.hooked else nullcontext()

    def _enter_training(self) -> None:
        if self._has_modes:
            self._call("train")

    @contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        """The way back rounds, so the iterate comes from a copy, and a replay without evaluations agrees."""
        iterate = self._x.copy()
        self._call("eval")
        try:
            yield
        finally:
            self._call("train")
            self._x[:] = iterate

    def _call(self, method: str) -> None:
        with self._on_the_iterate():
            getattr(self.optimizer, method)()
            self._take_assigned()

    def _views(self, vector: np.ndarray) -> list[torch.Tensor]:
        flat = torch.from_numpy(vector)
        return [slot.view(flat) for slot in self._slots]

    def _attach(self, gradient: np.ndarray, marks: np.ndarray) -> None:
        """A parameter that no job touched gets no gradient, so momentum and weight decay leave it alone."""
        if id(gradient) not in self._gradient_views:  # one entry for each worker's slot
            self._gradient_views[id(gradient)] = gradient, self._views(gradient)
        views = self._gradient_views[id(gradient)][1]
        kinds = marks[: len(views)].tolist() or [True]  # a NumPy problem has no marks
        for parameter, slot, view, kind in zip(self._parameters, self._slots, views, kinds, strict=True):
            # The named optimizers take dense gradients only; a user's own gets what a plain loop would give it.
            if slot.elements.start == slot.elements.stop:  # it is another server's
                pass
            elif kind == SPARSE and self._users_own:
                rows = torch.from_numpy(np.flatnonzero(marks[slot.row_marks]))
                parameter.grad = torch.sparse_coo_tensor(
                    rows[None], view[rows], view.shape, is_coalesced=True, check_invariants=False
                )
            else:
                parameter.grad = view if kind else None

    def _take_assigned(self) -> None:
        """After `p.data = ...`, a parameter is no longer a view of the vector."""
        for parameter, home in zip(self._parameters, self._homes, strict=True):
            if parameter.data_ptr() != home.data_ptr():
                parameter.data = home.copy_(parameter.data)

    def _step_scheduler(self, interval: str) -> None:
        if interval == self._interval and not isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step()
            self._log_changes(self._version)

    def _log_changes(self, version: int) -> None:
        before, self._logged = self._logged, optimizers.settings_of(self.optimizer)
        changes = [
            {key: value for key, value in new.items() if old.get(key) != value}
            for old, new in zip(before, self._logged, strict=True)
        ]
        if any(changes):
            self.log.append({"version": version, "groups": changes})


def _arguments_of(scheduler: Any) -> dict[str, Any]:
    """The numbers that one of torch's own was built with, which a checkpoint would overwrite."""
    kind = type(scheduler)
    names = inspect.signature(kind).parameters if getattr(torch.optim.lr_scheduler, kind.__name__, None) is kind else ()
    return {n: x for n in names if n != "last_epoch" and isinstance(x := getattr(scheduler, n, None), int | float)}


def _own_state(scheduler: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its `state_dict`, apart from any schedulers that it has left there whole, as a warm-up may; and those."""
    state = scheduler.state_dict()
    inner = {name: part for name, part in state.items() if isinstance(part, LRScheduler)}
    return to_arrays({name: part for name, part in state.items() if name not in inner}), inner


def _saved_scheduler(scheduler: Any) -> dict[str, Any]:
    own, inner = _own_state(scheduler)
    return saved_attributes(own) | {"inner": {name: _saved_scheduler(part) for name, part in inner.items()}}


def load_scheduler(scheduler: Any, saved: dict[str, Any]) -> None:
    saved = saved if "held" in saved else {"held": saved, "inner": {}}  # format version 1 has the `state_dict` alone
    state, (_, inner) = scheduler.state_dict(), _own_state(scheduler)
    scheduler.load_state_dict(
        state | restored_attributes(scheduler, state, saved | {"held": to_tensors(saved["held"])})
    )
    for name, part in saved["inner"].items():
        load_scheduler(inner[name], part)


def trained_parameters(state: ModelState) -> list[nn.Parameter]:
    """Tables come last. A NumPy problem gets a new one, which is a view of its vector."""
    if isinstance(state, TorchState):
        return [*state.flat.parameters, *state.flat.tables.values()]
    return [nn.Parameter(to_tensor(state.weights()["x"]))]


def stepper_for[Kind: "TorchOptimizer"](
    kind: type[Kind], options: Options, state: ModelState, optimizer: Any, cuts: Cuts | None = None, part: int = 0
) -> Kind:
    """`optimizer` is the user's, if there is one. Where the options name an object that is absent, call `follow`."""
    size, scheduler = state.layout.dimension, (options.lr_scheduler, options.lr_scheduler_interval)
    slots = state.flat.slots if isinstance(state, TorchState) else [Slot("x", (size,), (1,), slice(0, size))]
    own_cuts = OptimizerCuts(cuts, slots) if cuts else None
    slots = own_cuts.slots_of(part) if own_cuts else slots
    if optimizer is None:
        stepper = kind(slots, None if is_object(options.optimizer) else optimizers.by_name(options), False, *scheduler)
    else:
        if is_built_scheduler(options.lr_scheduler):
            scheduler = optimizers.moved_scheduler(options.lr_scheduler, optimizer), options.lr_scheduler_interval
        trainable = trained_parameters(state) if isinstance(state, TorchState) else optimizer.param_groups[0]["params"]
        hooked = Hooked(optimizer, trainable, getattr(state, "model", None)) if optimizers.hooks_of(optimizer) else None
        for_server: dict[int, Any] = dict.fromkeys(range(len(slots), len(trainable)), moved_out)  # the tables'
        if own_cuts:
            for_server = {at: functools.partial(own_cuts.piece_of, at, part=part) for at in range(len(trainable))}
        stepper = kind(slots, optimizers.moved(optimizer, trainable, for_server), True, *scheduler, hooked)
    stepper.cuts = own_cuts
    return stepper
