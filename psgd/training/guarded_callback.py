"""The user's callback, which may look at the run and not change it.

Workers have copies of the problem, and the server one of the optimizer. A change would miss them on real ranks,
and reach them in a simulation, where no replay could follow it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from psgd.assembly.probing import computes_otherwise, take_probe
from psgd.assembly.spec import Plan
from psgd.core.fingerprint import differences
from psgd.errors import InputError
from psgd.problems import BUILT_IN

Callback = Callable[[dict[str, Any]], Any]
_IN_STAGES = "end the run there, make the change, and call psgd.train again"


def guarded(callback: Callback, plan: Plan) -> Callback:
    objective = plan.objective
    can_reach_problem = plan.name not in BUILT_IN

    def call(row: dict[str, Any]) -> Any:
        settings = _optimizer_settings(plan)
        if can_reach_problem:
            probe, parts = take_probe(plan), objective.fingerprint() | objective.structure()
            sizes = _sizes(plan, parts)
        with objective.showing():
            answer = callback(row)
        if settings != _optimizer_settings(plan):
            _refuse("the optimizer's settings", "pass lr_scheduler=, which runs on the server")
        if can_reach_problem:
            for name in differences(parts, objective.fingerprint() | objective.structure()):
                _refuse(f"whether {name} is frozen" if name in sizes else name)
            for name, size in _sizes(plan, parts).items():
                if not np.allclose(size, sizes[name], rtol=1e-5, atol=1e-5 * sizes[name][0], equal_nan=True):
                    _refuse(f"the parameter {name}")
            if difference := computes_otherwise(plan, probe):
                _refuse(f"what a job computes ({difference})")
        return answer

    return call


def _refuse(change: str, way: str = _IN_STAGES) -> None:
    raise InputError(f"the callback changed {change}, which would not reach the other ranks; {way}")


def _optimizer_settings(plan: Plan) -> Any:
    if not hasattr(plan.given_optimizer, "param_groups"):
        return None
    from psgd.pytorch.optimizers import settings_of

    return settings_of(plan.given_optimizer)


def _sizes(plan: Plan, roles: dict[str, str]) -> dict[str, tuple[float, float]]:
    """Two sums of each parameter. No digest, since a layer may round its weight anew when it changes mode."""
    parameters = {name: w for name, w in plan.objective.weights().items() if roles.get(name) in ("trained", "frozen")}
    return {name: (np.abs(w).sum(dtype=np.float64), w.sum(dtype=np.float64)) for name, w in parameters.items()}
