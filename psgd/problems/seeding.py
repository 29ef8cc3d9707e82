"""Seeding the global generators while a problem is built, torch's included."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from psgd.core.randomness import seed_global_generators


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A file that seeds nothing still builds the same model and split on each rank, and in a replay."""
    seed_global_generators(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)
    finder = _TorchSeeder(seed)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _TorchSeeder(importlib.abc.MetaPathFinder):
    """Seeds torch as it is first imported. Importing it beforehand would cost NumPy problems a second."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_seed(module: ModuleType) -> None:
                run(module)
                module.default_generator.manual_seed(self._seed)

            spec.loader.exec_module = run_and_seed  # type: ignore[method-assign]
        return spec
