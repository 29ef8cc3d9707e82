"""A digest of all that decides a cell's result: its options, and the code and the data that they name."""

import ast
import functools
import importlib.util
import io
import os
import sys
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from psgd.analysis.sweeps.design import LEDGER
from psgd.core.fingerprint import digest
from psgd.errors import InputError
from psgd.problems.loading import source_file
from psgd.runs.files import reading
from psgd.runtimes.shipping import UNPICKLABLE, is_installed

_WITHOUT_EFFECT = ("quiet", "restarts", "checkpoint_every")


class Identifier:
    """Reads each file and each object once. A file counts by its name and content, so a project may move."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._of_text = functools.cache(self._describe_text)
        self._of_objects: dict[int, str] = {}

    def digest(self, problem: Any, options: Mapping[str, Any]) -> str:
        stated = {key: value for key, value in options.items() if value is not None or key == "max_delay"}
        deciding = {"problem": problem, "seed": 0, "simulate": False} | stated
        return digest(
            {key: self._describe(key, value) for key, value in deciding.items() if key not in _WITHOUT_EFFECT}
        )[:12]

    def _describe(self, key: str, value: Any) -> Any:
        if isinstance(value, str):
            return self._of_text(key, value)
        if isinstance(value, dict):
            return {name: self._describe(f"{key}.{name}", item) for name, item in value.items()}
        if value is None or isinstance(value, int | float):
            return value
        if id(value) not in self._of_objects:
            self._of_objects[id(value)] = _object_digest(key, value)
        return self._of_objects[id(value)]

    def _describe_text(self, key: str, value: str) -> Any:
        if key in ("problem", "rule") and ":" in value:
            source = source_file(value) or _module_file(value.rpartition(":")[0])
            return [os.path.basename(value), source and _source_digests(source)]
        if key in ("data", "test_data"):
            return [os.path.basename(value), self._data_digest(Path(value))]
        if key == "worker_time" and value.startswith(LEDGER):
            return _file_digest(Path(value.removeprefix(LEDGER).removesuffix("ledger.csv")) / "ledger.csv")
        return value

    def _data_digest(self, path: Path) -> Any:
        """A folder may be huge, so its files count by their sizes and times of change."""
        if not path.is_dir():
            return _file_digest(path) if path.exists() else None  # the problem says what it misses
        facts = {}
        for folder, inner, names in os.walk(path):
            inner[:] = [name for name in inner if name != "__pycache__" and Path(folder, name) != self._out]
            for file in (Path(folder, name) for name in names if not name.endswith(".toml")):
                with suppress(OSError):
                    status = file.stat()
                    facts[str(file.relative_to(path))] = status.st_size, status.st_mtime_ns
        return facts


def _file_digest(path: Path) -> str:
    hasher = xxhash.xxh3_64()
    with reading(path), path.open("rb") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
    return hasher.hexdigest()


def _module_file(name: str) -> Path | None:
    """Where the module lies, without running it or its parents."""
    top, *inner = name.split(".")
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top)
        homes = [Path(place).parent for place in spec.submodule_search_locations or [spec.origin or ""]] if spec else []
        return next((file for home in [*homes, Path.cwd()] for file in _files_of(home, [top, *inner])), None)
    return None


def _files_of(folder: Path, parts: list[str]) -> Iterator[Path]:
    """The file of the module with this dotted name, then those of the packages that hold it."""
    for length in range(len(parts), 0, -1):
        stem = folder.joinpath(*parts[:length])
        yield from filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py")))


def _source_digests(path: Path) -> list[str]:
    """Of a file, and of the files in its own folder or package that it imports, however indirectly."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
    found, waiting = {}, [path]
    while waiting:
        file = waiting.pop()
        if file not in found:
            found[file] = _file_digest(file)
            if not is_installed(file):
                waiting += _imported_by(file, {root, path.parent})
    return list(found.values())


def _imported_by(file: Path, roots: set[Path]) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return  # running the file reports it
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            for folder in file.parents[level - 1 : level] if level else sorted(roots):
                for alias in node.names:
                    yield from _files_of(folder, (f"{module}.{alias.name}" if module else alias.name).split("."))


def _object_digest(key: str, value: Any) -> str:
    describer = _Describer(pickled := io.BytesIO())
    try:
        describer.dump(value)
    except UNPICKLABLE as error:
        raise InputError(f"{key} cannot be copied for each cell ({error}); name it as FILE.py:NAME") from None
    return digest([xxhash.xxh3_64_hexdigest(pickled.getvalue()), *map(_source_digests, sorted(describer.sources))])


class _Describer(cloudpickle.Pickler):
    """A pickle that is never loaded, without the addresses, line numbers and random names of one process."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: set[Path] = set()

    def reducer_override(self, part: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(part, torch.Tensor):
            dense = part.detach().cpu().to_dense().contiguous()
            content = dense.reshape(-1).view(torch.uint8).numpy()
            return str, (f"{part.dtype}{part.shape}{part.requires_grad}{digest(content)}",)
        if torch and isinstance(part, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(part):
            return types.SimpleNamespace, (), vars(part) | {"kind": type(part).__bases__}
        if isinstance(part, np.ndarray) and not part.dtype.hasobject:
            return str, (digest(part),)
        if isinstance(part, types.CodeType):
            return tuple, ((part.co_code, part.co_consts, part.co_names),)
        if isinstance(part, type | types.FunctionType):
            home = getattr(sys.modules.get(part.__module__), "__file__", None)
            if home and part.__module__ != "__main__" and not is_installed(home) and home.endswith(".py"):
                self.sources.add(Path(home))
            if isinstance(part, type) and (part.__module__ == "__main__" or "<locals>" in part.__qualname__):
                skipped = ("__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl")
                members = {name: member for name, member in vars(part).items() if name not in skipped}
                return types.SimpleNamespace, (), {"bases": part.__bases__, "members": members}
        return super().reducer_override(part)
