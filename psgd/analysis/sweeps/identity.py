"""A digest of all that decides a cell's result: its options, and the code and the data that they name."""

import functools
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from psgd.analysis.sweeps.design import LEDGER
from psgd.analysis.sweeps.objects import object_digest
from psgd.analysis.sweeps.sources import file_digest, sources_of_name
from psgd.core.fingerprint import digest
from psgd.runs.folder import RunFolder

_WITHOUT_EFFECT = ("quiet", "restarts", "checkpoint_every")


class Identifier:
    """Reads each file and each object once. A file counts by its name and content, so a project may move."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._of_text = functools.cache(self._describe_text)
        self._sources_of = functools.cache(sources_of_name)
        self._of_objects: dict[int, str] = {}

    def digest(self, problem: Any, options: Mapping[str, Any]) -> str:
        stated = {key: value for key, value in options.items() if value is not None or key == "max_delay"}
        deciding = {"problem": problem, "seed": 0, "simulate": False} | stated
        return digest(
            {key: self._describe(key, value) for key, value in deciding.items() if key not in _WITHOUT_EFFECT}
        )[:12]

    def sources(self, problem: Any, options: Mapping[str, Any]) -> dict[Path, str]:
        """The files that a problem and a rule are run from when they are given by name, as `digest` saw them."""
        names = [name for name in (problem, options.get("rule")) if isinstance(name, str)]
        return {file: content for name in names for file, content in self._sources_of(name).items()}

    def _describe(self, key: str, value: Any) -> Any:
        if isinstance(value, str):
            return self._of_text(key, value)
        if isinstance(value, dict):
            return {name: self._describe(f"{key}.{name}", item) for name, item in value.items()}
        if value is None or isinstance(value, int | float):
            return value
        if id(value) not in self._of_objects:
            self._of_objects[id(value)] = object_digest(key, value)
        return self._of_objects[id(value)]

    def _describe_text(self, key: str, value: str) -> Any:
        if key in ("problem", "rule") and ":" in value:
            return [os.path.basename(value), list(self._sources_of(value).values())]
        if key in ("data", "test_data"):
            return [os.path.basename(value), self._data_digest(Path(value))]
        if key == "worker_time" and value.startswith(LEDGER):
            run = RunFolder(value.removeprefix(LEDGER))  # or its ledger itself
            return file_digest(run.path if run.path.name == run.ledger.name else run.ledger)
        return value

    def _data_digest(self, path: Path) -> Any:
        """A folder may be huge, so its files count by their sizes and times of change."""
        if not path.is_dir():
            return file_digest(path) if path.exists() else None  # the problem says what it misses
        facts = {}
        for folder, inner, names in os.walk(path):
            inner[:] = [name for name in inner if name != "__pycache__" and Path(folder, name) != self._out]
            for file in (Path(folder, name) for name in names if not name.endswith(".toml")):
                with suppress(OSError):
                    status = file.stat()
                    facts[str(file.relative_to(path))] = status.st_size, status.st_mtime_ns
        return facts
