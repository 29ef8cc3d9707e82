"""The user's callback, which may look at the run and not change it.

Workers have copies of the problem, and the server one of the optimizer. A change would miss them on real ranks,
and reach them in a simulation, where no replay could follow it.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from psgd.assembly.probing import computes_otherwise, take_probe
from psgd.assembly.spec import Spec
from psgd.core.fingerprint import data_changes, differences
from psgd.errors import InputError
from psgd.host.chore import Chore
from psgd.problems import BUILT_IN

Callback = Callable[[dict[str, Any]], Any]
_SHARE_OF_TIME, _NEGLIGIBLE = 0.05, 0.02  # the second in seconds
_IN_STAGES = "end the run there, make the change, and call psgd.train again"


class GuardedCallback:
    def __init__(self, callback: Callback, spec: Spec, fingerprint: Mapping[str, str]) -> None:
        self._callback, self._spec, self._fingerprint = callback, spec, fingerprint
        self._data_checks = Chore(_SHARE_OF_TIME, _NEGLIGIBLE)

    def __call__(self, row: dict[str, Any]) -> Any:
        spec, (data, state, *_) = self._spec, self._spec.objective
        settings, is_watched = _optimizer_settings(spec), spec.name not in BUILT_IN  # which no callback can reach
        if is_watched:
            probe, roles, sizes = take_probe(spec), state.structure(), _sizes(spec)
            attributes = data.attributes() | state.attributes()
        with state.showing():
            answer = self._callback(row)
        if settings != _optimizer_settings(spec):
            _refuse("the optimizer's settings", "pass lr_scheduler=, which runs on the server")
        if is_watched:
            for name in differences(attributes, data.attributes() | state.attributes()):
                _refuse(name)
            for name in differences(roles, state.structure()):
                _refuse(f"whether {name} is frozen")
            for name, size in _sizes(spec).items():
                if not np.allclose(size, sizes[name], rtol=1e-5, atol=1e-5 * sizes[name][0], equal_nan=True):
                    _refuse(f"the parameter {name}")
            if not getattr(spec.problem, "before_job", None):  # which may change what the data gives
                self._check_data(is_last=row["version"] == spec.budget.total_updates())
            if difference := computes_otherwise(spec, probe):
                _refuse(f"what a job computes ({difference})")
        return answer

    def _check_data(self, is_last: bool) -> None:
        """A write into an array shows only in its digest, so large data is checked less often."""
        began = time.monotonic()
        if is_last or self._data_checks.is_due():
            for name in data_changes(self._fingerprint, self._spec.objective.data.fingerprint()):
                _refuse(name)
            self._data_checks.took(time.monotonic() - began)


def _refuse(change: str, way: str = _IN_STAGES) -> None:
    raise InputError(f"the callback changed {change}, which would not reach the other ranks; {way}")


def _optimizer_settings(spec: Spec) -> Any:
    if spec.optimizer is None:
        return None
    from psgd.pytorch.optimizers import settings_of

    return settings_of(spec.optimizer)


def _sizes(spec: Spec) -> dict[str, tuple[float, float]]:
    """Two sums of each parameter. No digest, since a layer may round its weight anew when it changes mode."""
    roles = spec.objective.state.structure()
    parameters = {
        name: w for name, w in spec.objective.state.weights().items() if roles.get(name) in ("trained", "frozen")
    }
    return {name: (np.abs(w).sum(dtype=np.float64), w.sum(dtype=np.float64)) for name, w in parameters.items()}
