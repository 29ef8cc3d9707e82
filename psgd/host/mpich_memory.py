"""MPICH's own files in /dev/shm, which it removes only at a clean end."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_SECONDS_TO_START = 5.0  # within which MPI_Init follows the last rank's call


def mapped_by(pid: int) -> set[str]:
    """Those that still have a name."""
    with suppress(OSError):
        return set(re.findall(r"/dev/shm/mpich_\w+$", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE))
    return set()


def unlink(paths: Iterable[str]) -> None:
    for path in paths:
        with suppress(OSError):
            Path(path).unlink()


class StartUpWatch:
    """Ranks that are killed within MPI_Init cannot remove its file, so their launcher notes the name as it appears."""

    def __init__(self) -> None:
        self._maker, self._until = 0, 0.0
        self._paths: set[str] = set()

    def rank_called(self, rank: int, pid: int) -> None:
        self._until = time.monotonic() + _SECONDS_TO_START
        if rank == 0:
            self._maker = pid

    def look(self) -> bool:
        """Returns whether the file may be about to appear."""
        if not self._maker or self._paths or time.monotonic() >= self._until:
            return False
        self._paths = mapped_by(self._maker)
        return not self._paths

    def remove(self) -> None:
        unlink(self._paths)
