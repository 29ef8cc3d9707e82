"""A TorchProblem's three parts, with the memory format that suits it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from psgd.core.objective import Objective
from psgd.core.worker import trial_worker
from psgd.errors import InputError
from psgd.options.declared import Options
from psgd.options.resolution import travels_whole
from psgd.pytorch.data import TorchData
from psgd.pytorch.engine import TorchEngine
from psgd.pytorch.flat_model import FlatModel, convolution_weights
from psgd.pytorch.loss import Loss
from psgd.pytorch.modes import first_pass
from psgd.pytorch.optimizers import is_torchs_own, users_own
from psgd.pytorch.problem import TorchProblem
from psgd.pytorch.settings import present
from psgd.pytorch.shards import Shards
from psgd.pytorch.state import TorchState
from psgd.pytorch.tables import find_tables

_TRIAL_ROWS = 2


def torch_objective(
    problem: TorchProblem, options: Options, settings: Mapping[str, Any] | None = None, shards: Shards | None = None
) -> tuple[Objective, Any, Options, list[str]]:
    """With the user's optimizer, if any; the options as the problem settles them; and notices.

    `settings` are torch's global ones, by default as they are now. Channels-last is much faster on most
    processors. It is chosen by a trial and not by timing, so that one problem always gets one answer.
    """
    if options.format_version == 1 and (problem.buffers or problem.count):
        raise InputError("a run of format version 1 had no buffers= or count=, and cannot go on with them")
    if problem.has_own_shards and shards is None:
        shards = Shards(problem, options).survey_all()
    data, settings = TorchData(problem, options, shards), settings or present()
    options = data.options
    loss = Loss(problem, counts_rows=True)
    first_pass(problem.model, lambda: loss(data.trial_batch(options.batch_size, options.seed)), options.seed)

    def objective_in(memory_format: str, tables: Collection[str]) -> Objective:
        is_channels_last = memory_format == "channels_last"
        state = TorchState(FlatModel(problem.model, is_channels_last, problem.buffers, options.format_version, tables))
        return Objective(data, state, functools.partial(TorchEngine, problem, options, data, state, settings), settings)

    chosen, given = options.memory_format, options.optimizer
    optimizer = (
        None if isinstance(given, str) else users_own(given, list(problem.model.parameters()), options.lr_scheduler)
    )
    tables = (options.tables or "").split()
    reasons: dict[str, str] = {}
    if options.tables is None:
        tables, reasons = find_tables(problem.model, options, optimizer, functools.partial(objective_in, "contiguous"))
    if chosen == "auto":
        # An optimizer that is not torch's may call .view() on a weight.
        is_worth_trying = (optimizer is None or is_torchs_own(optimizer)) and convolution_weights(problem.model)
        suits = is_worth_trying and _agree(objective_in("channels_last", tables), objective_in("contiguous", tables))
        chosen = "channels_last" if suits else "contiguous"
    notices = [*data.notices, *itertools.starmap(travels_whole, reasons.items())]
    options = dataclasses.replace(options, memory_format=chosen, tables=" ".join(tables))
    return objective_in(chosen, tables), optimizer, options, notices


def _agree(*objectives: Objective) -> bool:
    """Each runs a job, and then gives a loss in eval mode, where dropout's masks cannot differ with the format."""
    losses = []
    for objective in objectives:
        try:
            with trial_worker(objective, np.arange(min(_TRIAL_ROWS, objective.data.samples)), 0) as worker:
                worker.compute(0, 0, 0)
                losses.append(worker.training_metrics()["loss"])
        except Exception:  # .view() after a convolution; any other fault comes up again on a worker
            return False
    return math.isclose(*losses, rel_tol=1e-2)
