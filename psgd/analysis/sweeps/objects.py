"""A problem or an option that is a Python object: each cell's copy of it, and a digest of what is copied."""

import io
import pickle
import sys
import types
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from psgd.analysis.sweeps.sources import sources_of_file
from psgd.core.fingerprint import digest
from psgd.errors import InputError
from psgd.launching import pickling
from psgd.launching.shipping import UNPICKLABLE, as_shipped, is_installed


def copied(value: Any) -> Any:
    """Unlike `copy.deepcopy`, with what its functions have captured, such as a model. Classes stay themselves.

    Loaded in its own process, a notebook's pickled class would overwrite the methods of the original,
    and those would no longer see the notebook's variables.
    """
    classes: dict[int, type] = {}

    class Writer(pickling.ProblemPickler):
        def persistent_id(self, part: Any) -> int | None:
            if not isinstance(part, type):
                return None
            classes[id(part)] = part
            return id(part)

    class Reader(pickle.Unpickler):
        def persistent_load(self, number: int) -> type:
            return classes[number]

    Writer(pickled := io.BytesIO(), None).dump(value)
    pickled.seek(0)
    return Reader(pickled).load()


def object_digest(key: str, value: Any) -> str:
    try:
        return as_shipped(_digest, value)
    except UNPICKLABLE as error:
        raise InputError(f"{key} cannot be copied for each cell ({error}); name it as FILE.py:NAME") from None


def _digest(value: Any) -> str:
    describer = _Describer(pickled := io.BytesIO())
    describer.dump(value)
    sources = [list(sources_of_file(file).values()) for file in sorted(describer.sources)]
    return digest([xxhash.xxh3_64_hexdigest(pickled.getvalue()), *sources])


def _is_sent_by_value(kind: type) -> bool:
    module = kind.__module__
    return module in ("__main__", *cloudpickle.list_registry_pickle_by_value()) or "<locals>" in kind.__qualname__


class _Describer(cloudpickle.Pickler):
    """A pickle that is never loaded, without the addresses, line numbers and random names of one process."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: set[Path] = set()

    def persistent_id(self, part: Any) -> str | None:
        """Each process keeps a set of texts in an order of its own, and `reducer_override` is not asked about sets."""
        is_set_of_texts = type(part) in (set, frozenset) and all(isinstance(item, str) for item in part)
        return repr(sorted(part)) if is_set_of_texts else None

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
            if isinstance(part, type) and _is_sent_by_value(part):
                skipped = ("__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl")
                members = {name: member for name, member in vars(part).items() if name not in skipped}
                return types.SimpleNamespace, (), {"bases": part.__bases__, "members": members}
        return super().reducer_override(part)
