"""A run, as users read it."""

import functools
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from psgd.core.coordinator import FAILED, FINISHED, STOPPED
from psgd.core.fingerprint import differences
from psgd.core.job import APPLIED
from psgd.errors import InputError
from psgd.runs.files import read_json, read_tree, read_weights, reading
from psgd.runs.first_weights import read_first_weights
from psgd.runs.folder import RunFolder, without_wrappers
from psgd.runs.ledger import read_ledger

if TYPE_CHECKING:
    import pandas as pd

RUNNING = "running"


class Run:
    """`config` and `summary` are dicts. The tables and the weights are read from the folder on first use."""

    def __init__(
        self, folder: RunFolder, config: dict[str, Any], summary: dict[str, Any], is_main: bool = True
    ) -> None:
        self.folder, self.config, self.summary, self.is_main = folder, config, summary, is_main

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def status(self) -> str:
        return self.summary["status"]

    @property
    def is_whole(self) -> bool:
        """Whether the server ended the run itself, with a ledger and weights that agree."""
        return "ledger_checksum" in self.summary and self.status != FAILED

    @property
    def stages(self) -> list[dict[str, Any]]:
        """The options, settings and ranks before each resume, and then the last ones."""
        return [*self.config["earlier_stages"], self.config]

    @functools.cached_property
    def ledger(self) -> "pd.DataFrame":
        return read_ledger(self.folder.ledger, whole=self.is_whole)

    @functools.cached_property
    def metrics(self) -> "pd.DataFrame":
        import pandas as pd

        with reading(self.folder.metrics):
            return pd.read_csv(self.folder.metrics, dtype=defaultdict(lambda: "float64", version="int64"))

    @functools.cached_property
    def weights(self) -> dict[str, np.ndarray]:
        """The last iterate by name. A NumPy problem's is `weights["x"]`."""
        return read_weights(self.folder.model)

    @functools.cached_property
    def initial_weights(self) -> dict[str, np.ndarray]:
        return read_first_weights(self.folder)

    @functools.cached_property
    def ema_weights(self) -> dict[str, np.ndarray]:
        return self._weights_of_option("ema", self.folder.ema)

    @functools.cached_property
    def best_weights(self) -> dict[str, np.ndarray]:
        return self._weights_of_option("keep_best", self.folder.best)

    def weights_like(self, own: Mapping[str, np.ndarray], initial: bool = False) -> dict[str, np.ndarray]:
        """The first or the last weights, which must have the names and shapes of `own`."""
        saved, path = (self.initial_weights, self.folder.initial) if initial else (self.weights, self.folder.model)
        saved = without_wrappers(saved)
        shapes = [{name: array.shape for name, array in weights.items()} for weights in (saved, own)]
        if changed := differences(*shapes):
            raise InputError(f"{path} does not fit the model, first at {changed[0]}")
        return saved

    def last_state(self) -> dict[str, Any] | None:
        """What the run's checkpoint holds, if it has one. It may be older than the run's end."""
        return read_tree(self.folder.checkpoint)["state"] if self.folder.checkpoint.exists() else None

    def gradient_seconds(self) -> list[list[float]]:
        """How long each applied job took over a gradient, for each worker that had one."""
        applied = self.ledger[self.ledger.outcome == APPLIED]
        # A job that was pipelined began only when the one before it had ended.
        began = np.fmax(applied.started, applied.arrived.groupby(applied.worker).shift())
        each = (applied.arrived - began) / self.config["options"]["local_steps"]
        return [seconds.tolist() for _, seconds in each.groupby(applied.worker)]

    def _weights_of_option(self, name: str, path: Path) -> dict[str, np.ndarray]:
        if self.config["options"][name] is None:
            raise InputError(f"the run in {self.path} was made without {name}=")
        return read_weights(path)

    def __repr__(self) -> str:
        return f"<psgd.Run {self.status}, {self.summary.get('updates', 0)} updates, in {self.path}>"


def load_run(path: str | os.PathLike[str]) -> Run:
    """Open a run folder, whether its run has ended or not."""
    folder = RunFolder(path)
    config, summary = folder.read_config(), read_json(folder.summary, "status")
    if summary["status"] in (FINISHED, STOPPED) or "ledger_checksum" in summary:
        summary = read_json(folder.summary, "updates", "epochs", "train_seconds", "ledger_checksum", "workers")
    return Run(folder, config, summary)
