"""What a sweep is to run: its file or dict, read and checked."""

import dataclasses
import math
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from psgd.analysis.sweeps.targets import Target, read_target
from psgd.errors import InputError, unknown
from psgd.options import declared as config
from psgd.problems import BUILT_IN
from psgd.problems.data.files import opened_text
from psgd.problems.loading import absolute
from psgd.runs.files import reading

MAX_CELLS = 10_000
LEDGER = "ledger:"
_TABLES = ("grid", "variant", "speedup")
_SET_BY_THE_SWEEP = ("out", "resume")


@dataclasses.dataclass
class Variant:
    """Options that every cell of it has, and the values to cross. `problem` counts as an option."""

    name: str
    fixed: dict[str, Any]
    grid: dict[str, list[Any]]

    def changed_by(self, other: "Variant") -> "Variant":
        """An option that `other` sets, to one value or to a list, is no longer ours."""
        fixed = {key: value for key, value in self.fixed.items() if key not in other.grid}
        grid = {key: values for key, values in self.grid.items() if key not in other.fixed}
        return Variant(other.name or self.name, fixed | other.fixed, grid | other.grid)


@dataclasses.dataclass
class Design:
    variants: list[Variant]
    target: Target | None


def read_design(source: Any, overrides: Mapping[str, Any]) -> Design:
    """`source` is a sweep file, a dict like one, or a problem. `overrides` is a dict like one too, and wins."""
    content, folder, label = source if isinstance(source, Mapping) else {"problem": source}, Path(), "the sweep"
    if _is_sweep_file(source):
        path = Path(source).expanduser()
        content, folder, label = _read_file(path), path.parent, str(path)
    with within(label):
        common, variants, target = _read_top(content, folder)
    last_word, other_variants, other_target = _read_top(overrides, Path())
    variants = [common.changed_by(own).changed_by(last_word) for own in other_variants or variants or [common]]
    if not all("problem" in variant.fixed or "problem" in variant.grid for variant in variants):
        raise InputError(f'{label} names no problem; add a line such as problem = "digits" above the first table')
    count = sum(math.prod(map(len, variant.grid.values())) for variant in variants)
    if count > MAX_CELLS:
        raise InputError(f"{label} has {count:,} cells, and a sweep may have {MAX_CELLS:,}; cross fewer values")
    return Design(variants, other_target or target)


def _is_sweep_file(source: Any) -> bool:
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    if source in BUILT_IN or re.search(r"(:\w+|\.py)$", source):
        return False
    return os.path.isfile(source) or not re.fullmatch(r"[\w-]+", source)  # a bare word is a misspelt problem


def _read_file(path: Path) -> dict[str, Any]:
    with reading(path), opened_text(path) as file:
        return tomllib.loads(file.read())


@contextmanager
def within(place: str) -> Iterator[None]:
    """Name the place in any error about the input."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _read_top(content: Mapping[str, Any], folder: Path) -> tuple[Variant, list[Variant], Target | None]:
    common = _read_variant("", content, folder, _TABLES)
    tables = content.get("variant", [])
    if not (isinstance(tables, list | tuple) and all(isinstance(table, Mapping) for table in tables)):
        raise InputError("write each variant under [[variant]], with two brackets")
    variants: dict[str, Variant] = {}
    for number, table in enumerate(tables, 1):
        name = table.get("name")
        if not (isinstance(name, str) and name.strip()):
            raise InputError(f'variant {number} needs a name, as in name = "async"')
        if name in variants:
            raise InputError(f"two variants are named {name!r}")
        with within(f"variant {name!r}"):
            variants[name] = _read_variant(name, table, folder, ("grid", "name"))
    with within("[speedup]"):
        target = read_target(content["speedup"]) if "speedup" in content else None
    return common, list(variants.values()), target


def _read_variant(name: str, table: Mapping[str, Any], folder: Path, own_keys: tuple[str, ...]) -> Variant:
    fixed = {key: _read_value(key, value, folder) for key, value in _options_in(table, own_keys)}
    with within("[grid]"):
        if not isinstance(lists := table.get("grid", {}), Mapping):
            raise InputError("it must be a table of lists")
        grid = {key: _read_values(key, values, folder) for key, values in _options_in(lists, ())}
    return Variant(name, {key: value for key, value in fixed.items() if key not in grid}, grid)


def _options_in(table: Mapping[str, Any], own_keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    known = ["problem", *(name for name in config.FIELDS if name not in _SET_BY_THE_SWEEP), *own_keys]
    seen = set()
    for written, value in table.items():
        key = str(written).replace("-", "_")
        if key in _SET_BY_THE_SWEEP:
            raise InputError(f"a sweep takes no {key}: it gives each cell a folder under --out, and resumes by itself")
        if key not in known:
            raise unknown("key", written, known)
        if key in seen:
            raise InputError(f"{key} is given twice")
        seen.add(key)
        if key not in own_keys:
            yield key, value


def _read_values(key: str, values: Any, folder: Path) -> list[Any]:
    if isinstance(values, str) and "," in values:
        raise InputError(f"{key} must be a list in brackets, with quotes around each text, not {values!r}")
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{key} must be a list, as in {key} = [{values!r}]; a single value goes above the first table")
    read: dict[str, Any] = {}
    for value in values:
        checked = _read_value(key, value, folder)
        # By identity for objects, whose text may be the same for two different ones.
        mark = repr(checked) if isinstance(checked, str | int | float | dict | None) else str(id(checked))
        if mark in read:
            raise InputError(f"{key} lists {value!r} twice")
        if len(read) == MAX_CELLS:
            raise InputError(f"{key} has more values than the {MAX_CELLS:,} cells that a sweep may have")
        read[mark] = checked
    if not read:
        raise InputError(f"{key} lists no value")
    return list(read.values())


def _read_value(key: str, value: Any, folder: Path) -> Any:
    if key in ("problem", "rule") and isinstance(value, list | dict | int | float):
        raise InputError(f"{key} must be a name, not {value!r}{'; lists go under [grid]' * isinstance(value, list)}")
    if isinstance(value, str) and value:
        value = _seen_from(folder, key, value)
    if key == "rule" and value == "none":  # TOML has no null, and a grid of rules needs its control
        return None
    try:
        return value if key == "problem" else config.check({key: value}).get(key)
    except InputError as error:
        raise InputError(f"{error}{'; lists go under [grid]' * isinstance(value, list)}") from None


def _seen_from(folder: Path, key: str, value: str) -> str:
    """A value that holds a path, with that path made absolute."""

    def located(path: str) -> str:
        return os.path.abspath(folder / os.path.expanduser(path))

    if key in ("data", "test_data"):
        return located(value)
    if key in ("problem", "rule") and ".py:" in value:
        return absolute(located(value))
    if key == "worker_time" and value.startswith(LEDGER):
        return LEDGER + located(value.removeprefix(LEDGER))
    return value
