"""Whether a model's forward pass always makes the same calls for one shape of input, and does nothing else.

Only then may a recording stand in for it. The test is by what the code is able to name, and not by what it did
once: a forward pass that counts its calls, or tosses a coin in Python, must keep running.
"""

import dis
import inspect
from collections.abc import Collection
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as module_hooks

_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
_LAYERS = (
    nn.Linear, nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Dropout, nn.Dropout2d,
    nn.Flatten, nn.Unflatten, nn.Identity, nn.Softmax, nn.LogSoftmax,
    nn.ReLU, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.GELU, nn.ELU, nn.LeakyReLU,
)  # fmt: skip
_HARMLESS_BUILTINS = {"len", "int", "range", "enumerate", "zip", "AssertionError", "ValueError"}
_HARMLESS_ATTRIBUTES = {"nn", "functional", "values", "items"}
_HARMLESS_VALUES = (torch, nn, nn.functional, nn.ModuleDict.values, nn.ModuleDict.items)
_CONSTANTS = (type(None), bool, int, float, str, np.int64, torch.Size)
_WRITES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_")
_GLOBAL_HOOKS = (
    module_hooks._global_forward_hooks, module_hooks._global_forward_pre_hooks,
    module_hooks._global_backward_hooks, module_hooks._global_backward_pre_hooks,
)  # fmt: skip
_ABSENT = object()


def is_altered(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return any(hooks) or "forward" in vars(module) or module._compiled_call_impl is not None


class Inspection:
    """`functions` are the names of those in torch that the code may call."""

    def __init__(self, model: nn.Module, functions: Collection[str]) -> None:
        self._modules, self._functions = list(model.modules()), functions
        self._seen: set[FunctionType] = set()
        self._names: set[str] = set()
        self.is_repeatable = not any(_GLOBAL_HOOKS) and all(map(self._allows_module, self._modules))
        kinds = (type(module).__name__.lower() for module in self._modules)
        self.may_drop_out = any(name.startswith("dropout") for name in (*self._names, *kinds))

    def _allows_module(self, module: nn.Module) -> bool:
        if is_altered(module):
            return False
        if type(module) in _LAYERS:
            return True
        own = [kind for kind in type(module).__mro__[:-1] if kind not in _CONTAINERS]
        if any(kind.__module__.startswith("torch.") or _changes_how_calls_work(kind) for kind in own):
            return False
        return all(self._allows_function(vars(kind)["forward"]) for kind in own if "forward" in vars(kind))

    def _allows_function(self, function: Any) -> bool:
        if type(function) is not FunctionType or function.__closure__:
            return False
        if function in self._seen:
            return True
        self._seen.add(function)
        code, defaults = function.__code__, (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        steps = list(dis.get_instructions(code))
        if any(step.opname.startswith(_WRITES) for step in steps):
            return False
        if any(isinstance(constant, CodeType) for constant in code.co_consts) or not _is_constant(defaults):
            return False
        self._names.update(code.co_names)
        # Ranks are sent only the globals that the code loads. If any other counted, a replay could take another way.
        lookups = {(step.argval, step.opname == "LOAD_GLOBAL") for step in steps if step.opcode in dis.hasname}
        return all(
            self._allows_global(name, function.__globals__) if is_global else self._allows_attribute(name)
            for name, is_global in lookups
        )

    def _allows_global(self, name: str, namespace: dict[str, Any]) -> bool:
        return self._allows_value(namespace[name]) if name in namespace else name in _HARMLESS_BUILTINS

    def _allows_attribute(self, name: str) -> bool:
        """The code may look the name up on any module, so all that it can find under it must be harmless."""
        found = []
        for module in self._modules:
            members = module._modules | module._parameters | module._buffers
            found.append(members[name] if name in members else inspect.getattr_static(module, name, _ABSENT))
        found = [value for value in found if value is not _ABSENT]
        is_known = bool(found) or name in self._functions or name in _HARMLESS_ATTRIBUTES
        return is_known and all(map(self._allows_value, found))

    def _allows_value(self, value: Any) -> bool:
        if _is_constant(value) or any(value is known for known in (*_HARMLESS_VALUES, *self._modules)):
            return True
        if inspect.isroutine(value) and str(getattr(value, "__module__", "")).partition(".")[0] == "torch":
            self._names.add(value.__name__)  # the code may know it by another
            return value.__name__ in self._functions
        return self._allows_function(value)


def _changes_how_calls_work(kind: type) -> bool:
    """As `__call__`, `__getattr__` and `__iter__` do, which run without being named."""
    private = (name for name, value in vars(kind).items() if callable(value) and name.startswith("_"))
    special = (name for name in private if name.endswith("__") or hasattr(nn.Module, name))
    return any(name not in ("__init__", "__repr__", "__annotate_func__") for name in special)


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS
