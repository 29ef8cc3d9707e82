"""The formats of a run folder's whole files. None needs pickle, and each appears whole or not at all."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from psgd.core.wire import bfloat16
from psgd.errors import InputError


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """A name to write to, which becomes `path` once that has succeeded."""
    partial = path.with_name(path.name + ".partial")
    try:
        yield partial
        if durable:
            _sync(partial)
        partial.replace(path)
        if durable:
            _sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} is missing") from None
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{path} cannot be read: {str(error).strip()}") from None


def write_json(path: Path, content: Mapping[str, Any], durable: bool = False) -> None:
    """JSON has no NaN or infinity, so such figures become null."""
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in content.items()}
    with replacing(path, durable) as partial:
        partial.write_text(json.dumps(finite, indent=2) + "\n")


def read_json(path: Path, *required: str) -> dict[str, Any]:
    with reading(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
        if missing := [key for key in required if key not in content]:
            raise ValueError(f"it has no {missing[0]!r}")
        return content


def write_weights(
    path: Path,
    weights: Mapping[str, np.ndarray],
    durable: bool = False,
    metadata: dict[str, str] | None = None,
) -> None:
    contiguous = {name: np.asarray(array, order="C") for name, array in weights.items()}
    with replacing(path, durable) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors makes its files private, whatever the umask
        try:
            safetensors.numpy.save_file(contiguous, partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} cannot be written: {error}") from None
        partial.chmod(mode)


def read_weights(path: Path) -> dict[str, np.ndarray]:
    with reading(path), safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
            bfloat16()
        return {name: file.get_tensor(name) for name in names}


def write_tree(path: Path, tree: Any, durable: bool = False) -> None:
    """Arrays, numbers and text in dicts, lists and tuples: a safetensors file, with the rest as its metadata."""
    arrays: dict[str, np.ndarray] = {}
    outline = _outline(tree, arrays)
    write_weights(path, arrays, durable, {"outline": json.dumps(outline)})


def read_tree(path: Path) -> Any:
    arrays = read_weights(path)
    with reading(path), safetensors.safe_open(path, "numpy") as file:
        return _filled(json.loads((file.metadata() or {}).get("outline", "")), arrays)


# These two are no closures: one that calls itself is a cycle, and would hold the arrays until the next collection.
def _outline(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(node, np.ndarray):
        arrays[name := str(len(arrays))] = node
        return {"array": name}
    if isinstance(node, Mapping):
        return {"dict": [[_outline(key, arrays), _outline(item, arrays)] for key, item in node.items()]}
    if isinstance(node, list | tuple):
        return {"tuple" if isinstance(node, tuple) else "list": [_outline(item, arrays) for item in node]}
    if node is None or isinstance(node, str | int | float | np.generic):
        return node.item() if isinstance(node, np.generic) else node
    return {"absent": type(node).__name__}  # a function, say, which its owner builds again


def _filled(node: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "dict":
        return {_filled(key, arrays): _filled(item, arrays) for key, item in content if not _is_absent(item)}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(_filled(item, arrays) for item in content)
    return arrays[content] if kind == "array" else None


def _is_absent(node: Any) -> bool:
    return isinstance(node, dict) and "absent" in node
