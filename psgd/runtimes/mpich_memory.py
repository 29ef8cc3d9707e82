"""MPICH's own files in /dev/shm, which it removes only at a clean end."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def mapped_by(pid: int) -> set[str]:
    """Those that still have a name."""
    with suppress(OSError):
        return set(re.findall(r"/dev/shm/mpich_\w+$", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE))
    return set()


def unlink(paths: Iterable[str]) -> None:
    for path in paths:
        with suppress(OSError):
            Path(path).unlink()
