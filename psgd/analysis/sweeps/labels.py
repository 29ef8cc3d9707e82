"""What tells a sweep's cells apart, as short text. `givens` has each cell's problem and options as JSON."""

import os
from collections.abc import Mapping, Sequence
from typing import Any


def varied_keys(givens: Sequence[Mapping[str, Any]]) -> list[str]:
    """The options that are not the same in all."""
    keys = dict.fromkeys(key for given in givens for key in given)
    return [key for key in keys if len({repr(given.get(key, ...)) for given in givens}) > 1]


def differing_values(givens: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each cell's values of the varied keys. A path loses the folders that all paths of its key are in."""
    rows: list[dict[str, Any]] = [{} for _ in givens]
    for key in varied_keys(givens):
        values = [given.get(key) for given in givens]
        paths = {value for value in values if isinstance(value, str) and os.path.isabs(value)}
        short = {}
        if paths:
            shared = os.path.commonpath([os.path.dirname(path) for path in paths])
            short = {path: os.path.relpath(path, shared) for path in paths}
        for row, value in zip(rows, values, strict=True):
            row[key] = short.get(value, value) if isinstance(value, str) else value
    return rows


def label(variant: str, values: Mapping[str, Any]) -> str:
    return ", ".join([variant] * bool(variant) + [f"{key}={_short(value)}" for key, value in values.items()])


def _short(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}:{item}" for key, item in value.items())
    if isinstance(value, float):
        return f"{value:g}"
    return "none" if value is None else str(value)
