"""What a checkpoint can hold: arrays, numbers and text, nested in Python's own containers."""

import functools
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from psgd.core.fingerprint import digest
from psgd.errors import InputError

_ADVICE = "keep state in arrays, tensors, numbers, text or NumPy generators, within dicts and lists"
# These are no state. Their owner makes them again, so they are left out.
CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)


def _unfit_parts(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each part that cannot be held, with the way to it."""
    if isinstance(node, Mapping):
        for key, item in node.items():
            yield from _unfit_parts(key, f"a key of {path}")
            yield from _unfit_parts(item, f"{path}[{key!r}]")
    elif isinstance(node, list | tuple | set | deque):
        for place, item in enumerate(node):
            yield from _unfit_parts(item, f"{path}[{place}]")
    elif isinstance(node, np.ndarray | np.generic):
        if node.dtype.kind not in "biuf" and node.dtype.name not in ("bfloat16", "complex64"):
            yield path, node
    elif not (node is None or isinstance(node, (str, int, float, np.random.Generator, *CODE))):
        yield path, node


def can_hold(state: Any) -> bool:
    return not any(_unfit_parts(state, ""))


def check_fit(state: Any, path: str) -> None:
    for way, part in _unfit_parts(state, path):
        raise InputError(
            f"a checkpoint cannot hold {way}, which is a {type(part).__name__}; {_ADVICE}, "
            "or give --checkpoint-every never"
        )


def saved_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """For an object's state that it does not save itself: what can be held, and a digest of the rest."""
    unfit = {name: _digest(value) for name, value in attributes.items() if any(_unfit_parts(value, name))}
    return {"held": {name: value for name, value in attributes.items() if name not in unfit}, "digests": unfit}


def restored_attributes(owner: object, own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The values to give the owner's attributes. One that could not be held must be as it was then."""
    for name, expected in saved.get("digests", {}).items():
        if _digest(own.get(name)) != expected:
            raise InputError(
                f"cannot resume: {type(owner).__name__}.{name} changed during the run, and a checkpoint cannot hold "
                f"it; {_ADVICE}"
            )
    return {name: restored(own.get(name), value) for name, value in saved.get("held", {}).items()}


def _digest(value: Any) -> str:
    state = getattr(value, "getstate", None) or getattr(value, "get_state", None)  # of a random generator
    return digest(state() if state else value)


def restored(own: Any, saved: Any) -> Any:
    """`saved`, in the arrays and the kinds of dict that its owner has built, and with the owner's functions."""
    if isinstance(own, CODE):
        return own
    if isinstance(own, np.ndarray) and isinstance(saved, np.ndarray) and own.shape == saved.shape:
        if own.dtype == saved.dtype and own.flags.writeable:  # it may be a view, which must stay one
            own[...] = saved
            return own
    elif isinstance(own, dict) and isinstance(saved, dict):
        items = {key: item for key, item in own.items() if isinstance(item, CODE)}
        items |= {key: restored(own.get(key), item) for key, item in saved.items()}
        own.clear()
        own.update(items)
        return own
    elif type(own) in (list, tuple) and type(saved) in (list, tuple) and len(own) == len(saved):
        return type(saved)(map(restored, own, saved))
    return saved


def grown(fresh: Any, saved: Any) -> Any:
    """`saved`, with the further rows, items and keys that a state for more workers begins with."""
    if isinstance(fresh, dict) and isinstance(saved, dict):
        return fresh | {key: grown(fresh.get(key), item) for key, item in saved.items()}
    if isinstance(fresh, list) and isinstance(saved, list):
        return saved + fresh[len(saved) :]
    if isinstance(fresh, np.ndarray) and isinstance(saved, np.ndarray) and fresh.ndim == saved.ndim > 0:
        return np.concatenate([saved, fresh[len(saved) :]]) if fresh.shape[1:] == saved.shape[1:] else saved
    return saved
