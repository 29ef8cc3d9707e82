"""Packing a user's problem so that another process sees it just as this one does."""

import os
import pickle
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from psgd.errors import InputError
from psgd.launching import pickling
from psgd.problems.loading import is_torch_problem

UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError)
_PSGD = str(Path(__file__).parents[1])
# Not all of sys.prefix, which may be /usr, or a project that is its own virtual environment.
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), _PSGD)


def ship(problem: Any, name: str | None, objects: Mapping[str, Any]) -> int:
    """The descriptor of a pickle of (torch's settings, the problem or its name, the options that are objects)."""
    settings = None
    if is_torch_problem(problem):
        from psgd.pytorch.settings import CallersSettings

        settings = CallersSettings()
    # Failing that, each rank builds a named problem, as under mpiexec.
    fallback = None if name is None else (settings, name, objects)
    try:
        return as_shipped(pickling.pack, (settings, problem, objects), fallback)
    except UNPICKLABLE as error:
        raise InputError(
            f"the problem cannot be sent to the workers ({error}); open files and connections on first use, "
            "or start the script with mpiexec, which sends nothing"
        ) from None


def as_shipped[Packed](pack: Callable[[Any], Packed], value: Any, fallback: Any = None) -> Packed:
    """With the user's modules as they are in memory, or else by their names.

    What cannot be pickled may be a module's own, which an import makes again.
    """
    with suppress(*UNPICKLABLE), _own_modules_by_value():
        return pack(value)
    return pack(value if fallback is None else fallback)


@contextmanager
def _own_modules_by_value() -> Iterator[None]:
    """Imported again, a module beside the script would lose what the script has set in it."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in _own_modules() if module.__name__ not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def is_installed(file: str | Path) -> bool:
    """Whether the file is part of Python, a library or psgd, and so not the user's own code."""
    return any(Path(file).is_relative_to(folder) for folder in _LIBRARIES if folder)


def _own_modules() -> Iterator[ModuleType]:
    """Those that were imported from the script's folder, the problem file's, or the current one."""
    homes = {os.path.abspath(folder) for folder in (sys.path[0], os.getcwd())}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not (isinstance(module, ModuleType) and isinstance(file, str)) or module.__name__ != name:
            continue
        tops = tuple(os.path.join(home, name.partition(".")[0]) for home in homes)
        if file.endswith(".py") and file.startswith(tops) and not is_installed(file):
            yield module
