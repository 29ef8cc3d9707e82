"""Checking and training one cell, in whichever process. Cells of a built-in problem share its data."""

import contextlib
import copy
import functools
import shutil
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from psgd.analysis.sweeps.cells import Cell
from psgd.analysis.sweeps.objects import copied
from psgd.analysis.sweeps.sources import check_unchanged
from psgd.assembly.settling import checked_spec
from psgd.errors import Diverged, InputError, PsgdError
from psgd.options.declared import PROBLEM_OPTIONS
from psgd.problems import BUILT_IN
from psgd.problems.loading import find, is_torch_problem, load_problem
from psgd.runs.folder import RunFolder
from psgd.training.train import train_as

_SIMULATED_DEFAULTS = {"checkpoint_every": "never", "threads": 1}
_kept: dict[tuple[Any, ...], Any] = {}  # the last built-in problem that this process made


def data_key(cell: Cell) -> str:
    """The same for cells that train on the same data."""
    return repr([cell.given.get(key) for key in ("problem", *PROBLEM_OPTIONS)])


def forget_data() -> None:
    _kept.clear()


def check_cells(cells: Iterable[Cell]) -> None:
    """Refuse what `train` would refuse. A fault in the user's own code is left for its cell to record."""
    loaded, problem, checked = None, None, set()
    for cell in sorted(cells, key=data_key):
        shape = repr([cell.variant, *(item for item in cell.given.items() if item[0] not in ("seed", "lr"))])
        if shape in checked:
            continue
        checked.add(shape)
        with cell.named_in_errors():
            try:
                source, options = _own_copy(cell)
                if loaded != data_key(cell) or not isinstance(cell.problem, str):
                    problem, loaded = load_problem(source, options), data_key(cell)
                checked_spec(problem, {key: value for key, value in options.items() if key not in PROBLEM_OPTIONS})
            except InputError:
                raise
            except Exception:
                continue


def run_cell(cell: Cell, folder: Path) -> str | None:
    """Train the cell, or go on with it. Returns why it failed, if it did; diverging is a result, not a failure."""
    defaults = {"quiet": True} | (_SIMULATED_DEFAULTS if cell.simulated else {})
    if RunFolder(folder).holds_run and not RunFolder(folder).checkpoint.exists():
        shutil.rmtree(folder)  # the sweep's own unfinished cell, which can only start again
    place = {"out": folder, "resume": folder.exists()}
    try:
        check_unchanged(cell.sources)
        problem, options = _own_copy(cell)
        with contextlib.suppress(Diverged):
            train_as(cell.problem if isinstance(cell.problem, str) else None, problem, defaults | options | place)
    except PsgdError as error:
        return str(error)
    except (Exception, SystemExit):
        return traceback.format_exc().rstrip()
    return None


def _own_copy(cell: Cell) -> tuple[Any, dict[str, Any]]:
    """Training changes a model, its optimizer and a rule. Copied together, they stay tied to each other."""
    problem, options = copied((cell.problem, cell.options))
    if "rule" in options:  # the control in a list of rules must not get the one that auto would choose
        options["rule"] = options["rule"] or "none"
    built_in = isinstance(problem, str) and problem in BUILT_IN
    return _sharing_data(problem, options.get("seed", 0)) if built_in else problem, options


def _sharing_data(name: str, seed: int) -> Callable[..., Any]:
    """A built-in problem's function, which reuses what its last call made."""
    build = find(BUILT_IN[name])

    @functools.wraps(build)
    def build_once(**settings: Any) -> Any:
        # A NumPy problem draws its first iterate later, but a torch model is drawn with its problem.
        for_any_seed = (name, repr(settings))
        problem = _kept.get(for_any_seed) or _kept.get((*for_any_seed, seed))
        if problem is None:
            forget_data()
            problem = build(**settings)
            _kept[(*for_any_seed, seed) if is_torch_problem(problem) else for_any_seed] = problem
        if is_torch_problem(problem):
            problem = copy.copy(problem)
            problem.model = copy.deepcopy(problem.model)
        return problem

    return build_once
