"""The source files behind a problem or a rule, and making sure that a cell runs the ones that it is named after."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

import xxhash

from psgd.errors import InputError
from psgd.launching.shipping import is_installed
from psgd.problems.loading import source_file
from psgd.runs.files import reading


def sources_of_name(name: str) -> dict[Path, str]:
    """Those of `FILE.py:NAME` or `module:NAME`. A built-in name has none."""
    source = source_file(name) or _module_file(name.rpartition(":")[0])
    return sources_of_file(source) if source else {}


def sources_of_file(path: Path) -> dict[Path, str]:
    """The digest of a file, and of each file in its own folder or package that it imports, however indirectly."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
    found, waiting = {}, [path]
    while waiting:
        file = waiting.pop()
        if file not in found:
            found[file] = file_digest(file)
            if not is_installed(file):
                waiting += _imported_by(file, {root, path.parent})
    return found


def check_unchanged(sources: Mapping[Path, str]) -> None:
    """Each cell runs its problem's file anew, and would put a new version's result under the old one's name."""
    for file, digest in sources.items():
        if file_digest(file) != digest:
            raise InputError(f"{file} was changed during the sweep; run the sweep again")


@contextmanager
def imported_afresh(files: Collection[Path]) -> Iterator[None]:
    """A notebook still holds the modules that it imported before they were edited. It gets them back afterwards."""
    own = {str(file) for file in files if not is_installed(file)}

    def taken_out() -> dict[str, ModuleType]:
        homes = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
        return {name: sys.modules.pop(name) for name, home in homes.items() if name != "__main__" and str(home) in own}

    held = taken_out()
    try:
        yield
    finally:
        taken_out()  # or an old package would lack a module that the new one imported
        sys.modules.update(held)


def file_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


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
