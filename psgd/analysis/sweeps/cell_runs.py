"""Checking and training one cell, in whichever process. Cells of a built-in problem share its data."""

import contextlib
import copy
import functools
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cloudpickle

from psgd.analysis.sweeps.cells import Cell
from psgd.config import PROBLEM_OPTIONS
from psgd.errors import Diverged, InputError, PsgdError
from psgd.problems import BUILT_IN
from psgd.problems.loading import find, is_torch_problem, load_problem
from psgd.runtimes.plan import make_plan
from psgd.training import train_as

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
                if loaded != (cell.variant, data_key(cell)):
                    problem = load_problem(_problem_of(cell), cell.options)
                    loaded = cell.variant, data_key(cell)
                make_plan(problem, None, _copied(cell.options))
            except InputError:
                raise
            except Exception:
                continue


def run_cell(cell: Cell, folder: Path) -> str | None:
    """Train the cell, or go on with it. Returns why it failed, if it did; diverging is a result, not a failure."""
    defaults = {"quiet": True} | (_SIMULATED_DEFAULTS if cell.simulated else {})
    place = {"out": folder, "resume": folder.exists()}
    try:
        if hasattr(cell.options.get("optimizer"), "param_groups"):  # it must stay tied to the model's copy
            problem, options = _copied((cell.problem, cell.options))
        else:
            problem, options = _problem_of(cell), _copied(cell.options)
        with contextlib.suppress(Diverged):
            train_as(cell.problem if isinstance(cell.problem, str) else None, problem, defaults | options | place)
    except PsgdError as error:
        return str(error)
    except (Exception, SystemExit):
        return traceback.format_exc().rstrip()
    return None


def _copied(objects: Any) -> Any:
    """Training changes a model and a rule, and each cell must start from the user's own."""
    return cloudpickle.loads(cloudpickle.dumps(objects))


def _problem_of(cell: Cell) -> Any:
    if not isinstance(cell.problem, str):
        return _copied(cell.problem)
    if cell.problem not in BUILT_IN:
        return cell.problem
    build, seed = find(BUILT_IN[cell.problem]), cell.options.get("seed", 0)

    @functools.wraps(build)
    def build_once(**settings: Any) -> Any:
        # A NumPy problem draws its first iterate later, but a torch model is drawn with its problem.
        for_any_seed = (cell.problem, repr(settings))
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
