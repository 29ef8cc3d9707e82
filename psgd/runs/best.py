"""`keep_best`: the best weights that were evaluated.

They become best.safetensors only with the next checkpoint or the run's end.
A resume disowns whatever came after its checkpoint.
"""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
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
        if _figures(self._pending).get("best_version", 0) > version:
            self._pending.unlink()
        if _figures(folder.best).get("best_version", 0) > version:
            folder.best.replace(folder.best.with_stem("best-before-resume"))
            if folder.best_at_checkpoint.exists():
                folder.best_at_checkpoint.replace(folder.best)
        self.settle()
        self.figures = _figures(folder.best)

    def check(self, row: Mapping[str, float]) -> None:
        """Only an evaluation tells which metrics the user's code returns."""
        if (metric := self._goal.metric) not in row:
            raise InputError(f"--keep-best: there is no metric {metric!r}; an evaluation has {', '.join(row)}")

    def offer(self, row: Mapping[str, float], weights: Callable[[], Mapping[str, np.ndarray]]) -> None:
        metric, sign = self._goal
        if math.isfinite(row[metric]) and sign * row[metric] < sign * self.figures.get("best_value", sign * math.inf):
            self.figures = {"best_version": int(row["version"]), "best_value": row[metric]}
            files.write_weights(self._pending, weights(), metadata={"best": json.dumps(self.figures)})

    def settle(self, has_checkpoint: bool = True) -> None:
        """After a checkpoint, or at the end of a run that has none of its end."""
        folder = self._folder
        with files.writing(folder.best):
            if has_checkpoint:
                folder.best_at_checkpoint.unlink(missing_ok=True)
            if self._pending.exists():
                if not has_checkpoint and folder.best.exists():
                    folder.best.replace(folder.best_at_checkpoint)
                self._pending.replace(folder.best)


def _figures(path: Path) -> dict[str, Any]:
    return json.loads(files.read_metadata(path)["best"]) if path.exists() else {}
