"""`keep_best`: the best weights that were evaluated.

They become best.safetensors only with the next checkpoint, since a resume disowns whatever came after the last.
"""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from psgd.errors import InputError
from psgd.options.parsing import Goal
from psgd.runs import files
from psgd.runs.folder import RunFolder


class BestWeights:
    def __init__(self, folder: RunFolder, goal: Goal, version: int) -> None:
        """The run starts, or resumes, from `version`."""
        self._folder, self._goal, self._pending = folder, goal, folder.best_since_checkpoint
        if self._pending.exists() and json.loads(files.read_metadata(self._pending)["best"])["best_version"] > version:
            self._pending.unlink()
        self.settle()
        is_there = folder.best.exists()
        self.figures: dict[str, Any] = json.loads(files.read_metadata(folder.best)["best"]) if is_there else {}

    def offer(self, row: Mapping[str, float], weights: Callable[[], Mapping[str, np.ndarray]]) -> None:
        metric, sign = self._goal
        if metric not in row:
            raise InputError(f"--keep-best: there is no metric {metric!r}; an evaluation has {', '.join(row)}")
        if math.isfinite(row[metric]) and sign * row[metric] < sign * self.figures.get("best_value", sign * math.inf):
            self.figures = {"best_version": int(row["version"]), "best_value": row[metric]}
            files.write_weights(self._pending, weights(), metadata={"best": json.dumps(self.figures)})

    def settle(self) -> None:
        """After a checkpoint, and at the end."""
        if self._pending.exists():
            with files.writing(self._folder.best):
                self._pending.replace(self._folder.best)
