"""Files and pipes without a name, which therefore cannot be left behind, however a process dies.

On Linux, another process of the same user on the same host opens one through /proc.
"""

import ctypes
import os
import tempfile
from typing import NamedTuple

# From the C library, because conda's Python is built without os.memfd_create.
_memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
_CLOSE_ON_EXEC = 1
IN_MEMORY = _memfd_create is not None


def anonymous_file() -> int:
    """In memory where that is possible. It does not count against the size of /dev/shm."""
    if _memfd_create is None:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    if (descriptor := _memfd_create(b"psgd", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Handle(NamedTuple):
    path: str
    identity: tuple[int, int]

    @classmethod
    def of(cls, descriptor: int) -> "Handle":
        return cls(f"/proc/{os.getpid()}/fd/{descriptor}", _identity(os.fstat(descriptor)))

    def open(self, flags: int) -> int:
        """Raises OSError where the owner is out of reach, as from another container."""
        if _identity(os.stat(self.path)) != self.identity:
            raise FileNotFoundError(self.path)
        return os.open(self.path, flags)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
