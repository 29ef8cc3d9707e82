"""The user's callback, which may look at the run and not change it.

Workers have copies of the problem, and the server one of the optimizer. A change would miss them on real ranks,
and reach them in a simulation, where no replay could follow it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from psgd.assembly.probing import computes_otherwise, take_probe
from psgd.assembly.spec import Spec
from psgd.core.fingerprint import differences
from psgd.errors import InputError
from psgd.problems import BUILT_IN

Callback = Callable[[dict[str, Any]], Any]
_IN_STAGES = "end the run there, make the change, and call psgd.train again"


def guarded(callback: Callback, spec: Spec) -> Callback:
    objective = spec.objective
    can_reach_problem = spec.name not in BUILT_IN

    def call(row: dict[str, Any]) -> Any:
        settings = _optimizer_settings(spec)
        if can_reach_problem:
            probe, parts = take_probe(spec), objective.data.fingerprint() | objective.state.structure()
            sizes = _sizes(spec, parts)
        with objective.state.showing():
            answer = callback(row)
        if settings != _optimizer_settings(spec):
            _refuse("the optimizer's settings", "pass lr_scheduler=, which runs on the server")
        if can_reach_problem:
            for name in differences(parts, objective.data.fingerprint() | objective.state.structure()):
                _refuse(f"whether {name} is frozen" if name in sizes else name)
            for name, size in _sizes(spec, parts).items():
                if not np.allclose(size, sizes[name], rtol=1e-5, atol=1e-5 * sizes[name][0], equal_nan=True):
                    _refuse(f"the parameter {name}")
            if difference := computes_otherwise(spec, probe):
                _refuse(f"what a job computes ({difference})")
        return answer

    return call


def _refuse(change: str, way: str = _IN_STAGES) -> None:
    raise InputError(f"the callback changed {change}, which would not reach the other ranks; {way}")


def _optimizer_settings(spec: Spec) -> Any:
    if spec.optimizer is None:
        return None
    from psgd.pytorch.optimizers import settings_of

    return settings_of(spec.optimizer)


def _sizes(spec: Spec, roles: dict[str, str]) -> dict[str, tuple[float, float]]:
    """Two sums of each parameter. No digest, since a layer may round its weight anew when it changes mode."""
    parameters = {
        name: w for name, w in spec.objective.state.weights().items() if roles.get(name) in ("trained", "frozen")
    }
    return {name: (np.abs(w).sum(dtype=np.float64), w.sum(dtype=np.float64)) for name, w in parameters.items()}
