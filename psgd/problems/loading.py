"""From a name on the command line to the object that it stands for."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from psgd.core.problem import Problem
from psgd.errors import InputError, unknown
from psgd.options.declared import PROBLEM_OPTIONS, flag_name
from psgd.problems import BUILT_IN
from psgd.problems.seeding import seeded


def absolute(name: str) -> str:
    """The same name, valid from any folder."""
    source, colon, attribute = name.rpartition(":")
    return f"{os.path.abspath(source)}:{attribute}" if colon and source.endswith(".py") else name


def source_file(name: str) -> Path | None:
    source = name.rpartition(":")[0]
    return Path(source) if source.endswith(".py") else None


def find(name: str) -> Any:
    """The object that `FILE.py:NAME` or `module:NAME` names."""
    source, _, attribute = name.rpartition(":")
    module = _run_file(Path(source)) if source.endswith(".py") else _import(source)
    if not hasattr(module, attribute):
        raise unknown(f"name in {source}:", attribute, (known for known in vars(module) if known[0] != "_"))
    return getattr(module, attribute)


def is_torch_problem(problem: Any) -> bool:
    module = sys.modules.get("psgd.pytorch.problem")
    return module is not None and isinstance(problem, module.TorchProblem)


def load_problem(problem: Any, given: Mapping[str, Any]) -> Any:
    """Build what a name or a function stands for, from the run's seed and its problem options."""
    settings = {name: given[name] for name in PROBLEM_OPTIONS if given.get(name) is not None}
    label = problem if isinstance(problem, str) else "this problem"
    if not _is_problem(problem):
        if isinstance(problem, str) and problem.endswith(".py"):
            raise InputError(f"name the problem within the file, as in {problem}:problem")
        if isinstance(problem, str) and ":" not in problem and problem not in BUILT_IN:
            raise unknown("problem", problem, BUILT_IN)
        with seeded(given.get("seed", 0)):
            problem = find(BUILT_IN.get(problem, problem)) if isinstance(problem, str) else problem
            if inspect.isroutine(problem) or inspect.isclass(problem) or hasattr(problem, "func"):
                problem, settings = _call(label, problem, settings), {}
    if not _is_problem(problem):
        raise InputError(
            f"{label} is a {type(problem).__name__}; expected a psgd.TorchProblem, "
            "or a psgd.Problem with samples, initial() and gradient()"
        )
    if settings:
        raise InputError(f"{label} takes no {flag_name(next(iter(settings)))}")
    return problem


def _is_problem(candidate: Any) -> bool:
    return is_torch_problem(candidate) or (not inspect.isclass(candidate) and isinstance(candidate, Problem))


def _call(label: str, factory: Any, settings: dict[str, Any]) -> Any:
    parameters = inspect.signature(factory).parameters
    for name in settings:
        if name not in parameters:
            raise InputError(f"{label} takes no {flag_name(name)}")
    for name, parameter in parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and name not in settings and not variadic:
            wanted = flag_name(name) if name in PROBLEM_OPTIONS else f"a default for its argument {name!r}"
            raise InputError(f"{label} needs {wanted}")
    return factory(**settings)


def _import(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{name!r} is neither a module nor a .py file")
    if os.getcwd() not in sys.path:  # as `python -m` would have it
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"there is no module {name!r}") from None
        raise


def _run_file(path: Path) -> ModuleType:
    """Run it afresh, with its neighbours importable as they are for a script."""
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    path = path.absolute()
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    # Under its own name, processes that the file starts can import it; but it must not hide another module.
    rival = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    name = path.stem if rival and rival.origin == str(path) else f"psgd_user_{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    cloudpickle.register_pickle_by_value(module)  # so that the ranks need not run the file again
    return module
