"""The formats of a run folder's whole files. None needs pickle, and each appears whole or not at all."""

import json
import math
import os
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from psgd.core import plain_state
from psgd.core.codecs import bfloat16
from psgd.core.fingerprint import digest
from psgd.errors import InputError, WriteFailed

_CONTAINERS = {"list": list, "tuple": tuple, "set": set}
_BIT_GENERATORS = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except WriteFailed:
        raise
    except (OSError, safetensors.SafetensorError) as error:
        raise WriteFailed(f"{path} cannot be written: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """A name to write to, which becomes `path` once that has succeeded."""
    partial = path.with_name(path.name + ".partial")
    try:
        with writing(path):
            partial.unlink(missing_ok=True)  # in a stranger's folder it could be a link to one of the user's files
            yield partial
            if durable:
                sync(partial)
            partial.replace(path)
            if durable:
                sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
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
        safetensors.numpy.save_file(contiguous, partial, metadata)
        partial.chmod(mode)


def read_weights(path: Path) -> dict[str, np.ndarray]:
    with reading(path), safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
            bfloat16()
        return {name: file.get_tensor(name) for name in names}


def read_metadata(path: Path) -> dict[str, str]:
    with reading(path), safetensors.safe_open(path, "numpy") as file:
        return file.metadata() or {}


def write_tree(path: Path, tree: Any, durable: bool = False) -> None:
    """Plain state as a safetensors file, with all but its arrays in one entry, since several have no fixed order."""
    arrays: dict[str, np.ndarray] = {}
    outline = json.dumps(_outline(tree, arrays))
    write_weights(path, arrays, durable, {"digest and outline": f"{digest([outline, arrays])} {outline}"})


def read_tree(path: Path) -> Any:
    arrays = read_weights(path)
    with reading(path):
        metadata = read_metadata(path)
        if "outline" in metadata:  # format version 1 had no digest
            return _filled(json.loads(metadata["outline"]), arrays)
        expected, _, outline = metadata.get("digest and outline", "").partition(" ")
        if expected != digest([outline, arrays]):
            raise ValueError("it is damaged, and no longer matches its digest")
        return _filled(json.loads(outline), arrays)


# These two are no closures: one that calls itself is a cycle, and would hold the arrays until the next collection.
def _outline(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(node, np.ndarray):
        arrays[name := str(len(arrays))] = node
        return {"array": name}
    if isinstance(node, Mapping):
        return {"dict": [[_outline(key, arrays), _outline(item, arrays)] for key, item in node.items()]}
    if isinstance(node, deque):
        return {"deque": _outline((list(node), node.maxlen), arrays)}
    if isinstance(node, np.random.Generator):
        return {"generator": _outline(node.bit_generator.state, arrays)}
    for kind, container in _CONTAINERS.items():
        if isinstance(node, container):
            return {kind: [_outline(item, arrays) for item in node]}
    if isinstance(node, plain_state.CODE):
        return {"absent": type(node).__name__}
    return node.item() if isinstance(node, np.generic) else node


def _filled(node: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "dict":
        return {_filled(key, arrays): _filled(item, arrays) for key, item in content if not _is_absent(item)}
    if kind == "deque":
        return deque(*_filled(content, arrays))
    if kind == "generator":
        state = _filled(content, arrays)
        bits = _BIT_GENERATORS[state["bit_generator"]]()
        bits.state = state
        return np.random.Generator(bits)
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](_filled(item, arrays) for item in content)
    return arrays[content] if kind == "array" else None


def _is_absent(node: Any) -> bool:
    return isinstance(node, dict) and "absent" in node
