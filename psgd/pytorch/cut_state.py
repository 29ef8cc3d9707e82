"""A torch optimizer on several servers. Each has a copy with all the parameters, of which it steps its own pieces."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch import optim

from psgd.core.cuts import Cuts, StateCuts, zipped
from psgd.core.objective import ModelState
from psgd.errors import InputError
from psgd.host.mapped import moved_out
from psgd.pytorch.flat_model import Slot, strides_of
from psgd.pytorch.optimizers import groups_of, hooks_of
from psgd.pytorch.state import TorchState

_ELEMENTWISE = (
    optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam,
    optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD,
)  # fmt: skip


class OptimizerCuts(StateCuts):
    """A parameter is known by its place: the vector's slots, and then the tables."""

    places: list[int | None]  # of the optimizer's parameters in its own order, once it is built

    def __init__(self, cuts: Cuts, slots: Sequence[Slot]) -> None:
        self._cuts, self._slots = cuts, slots

    def slots_of(self, part: int) -> list[Slot]:
        slots, end = [], 0
        for slot, segment, piece in zip(
            self._slots, self._cuts.layouts[part].parameters, self._cuts.pieces[part], strict=True
        ):
            strides, marks = slot.strides if segment.shape == slot.shape else strides_of(segment.shape), slot.row_marks
            if marks and segment.size:
                first = marks.start + piece.start // slot.shape[1]
                marks = slice(first, first + segment.shape[0])
            slots.append(Slot(slot.name, segment.shape, strides, slice(end, end := end + segment.size), marks))
        return slots

    def piece_of(self, place: int, array: np.ndarray, part: int) -> np.ndarray:
        """A copy, of state that has its parameter's shape."""
        if place >= len(self._slots):
            return moved_out(self._cuts.table_of(array, part))
        if (shape := self._shape(place, part)) == array.shape:
            return array.copy("K")
        flat = np.empty(array.size, array.dtype)
        if math.prod(shape):
            self._as_tensor(place, flat)[...] = array
        return flat[self._cuts.pieces[part][place]].reshape(shape).copy()

    def joined_state(self, states: Sequence[Any]) -> Any:
        """One that is None has no state yet."""

        def join(place: int | None, entries: list[Any]) -> Any:
            owners = [part for part, entry in enumerate(entries) if entry and self._has(place, part)]
            if place is None or len(owners) < 2:
                return entries[owners[0]] if owners else None
            return zipped(lambda arrays: self._joined(place, owners, arrays), [entries[part] for part in owners])

        return self._with_entries(list(states), join)

    def state_of(self, state: Any, part: int) -> Any:
        def cut(place: int | None, entries: list[Any]) -> Any:
            def of_array(arrays: Sequence[np.ndarray]) -> np.ndarray:
                is_like_it = place is not None and arrays[0].shape == self._shape(place, None)
                return self.piece_of(place or 0, arrays[0], part) if is_like_it else np.array(arrays[0])

            return zipped(of_array, entries) if self._has(place, part) else None

        return self._with_entries([state], cut)

    def _with_entries(self, states: list[Any], change: Any, places: Iterator[int | None] | None = None) -> Any:
        """The first state, with each parameter's entry as `change` makes it of all the states'."""
        first, places = next(filter(None, states)), iter(self.places) if places is None else places
        if "members" in first:
            members = ([state and state["members"][at] for state in states] for at in range(len(first["members"])))
            return first | {"members": [self._with_entries(own, change, places) for own in members]}
        keys = [key for group in first["optimizer"]["param_groups"] for key in group["params"]]
        entries = {
            key: change(next(places), [state and state["optimizer"]["state"].get(key) for state in states])
            for key in keys
        }
        return first | {"optimizer": first["optimizer"] | {"state": {key: own for key, own in entries.items() if own}}}

    def _has(self, place: int | None, part: int) -> bool:
        """A parameter that is not trained stays with the first part."""
        if place is None:
            return part == 0
        return place >= len(self._slots) or bool(self._cuts.layouts[part].parameters[place].size)

    def _shape(self, place: int, part: int | None) -> tuple[int, ...]:
        layout = self._cuts.whole if part is None else self._cuts.layouts[part]
        return (*layout.parameters, *layout.tables)[place].shape

    def _joined(self, place: int, owners: list[int], arrays: Sequence[np.ndarray]) -> np.ndarray:
        if any(array.shape != self._shape(place, part) for part, array in zip(owners, arrays, strict=True)):
            return arrays[0]
        if place >= len(self._slots):
            return self._cuts.joined_table(arrays)
        return self._as_tensor(place, np.concatenate([array.reshape(-1) for array in arrays]))

    def _as_tensor(self, place: int, flat: np.ndarray) -> np.ndarray:
        slot = self._slots[place]
        return as_strided(flat, slot.shape, [stride * flat.itemsize for stride in slot.strides])


def what_may_be_cut(optimizer: optim.Optimizer, state: ModelState) -> tuple[set[str], set[str]]:
    """The tensors that it is known to step value by value, and those whose gradient may be a list of rows."""
    if hooks_of(optimizer):
        raise InputError("an optimizer's hooks see the whole model, which no server has; use --servers 1")
    others = {
        id(p) for member, group in groups_of(optimizer) if type(member) not in _ELEMENTWISE for p in group["params"]
    }
    if not isinstance(state, TorchState):
        return set() if others else {"x"}, set()
    pairs = list(zip(state.flat.slots, state.flat.parameters, strict=True))
    return {slot.name for slot, p in pairs if id(p) not in others}, {slot.name for slot, _ in pairs if slot.row_marks}
