"""Handing a problem to other processes on this host. Its large arrays are mapped, so all share one copy."""

import importlib
import io
import marshal
import mmap
import os
import pickle
import sys
import types
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from psgd.core.layout import aligned
from psgd.host.allocator import allocate
from psgd.host.anonymous_file import anonymous_file
from psgd.host.mapped import allow_taking

_MAPPED_FROM = 1 << 16  # bytes
_SENT_AT_ONCE = 1 << 20  # bytes
_TRAILER = 8  # bytes, which say where the table of contents starts


class ProblemPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, buffer_callback: Any) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self.reduce_torch: Any = None
        if "torch" in sys.modules:
            from psgd.pytorch.pickling import TorchReducer

            self.reduce_torch = TorchReducer()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):  # cloudpickle would drop the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType:  # as torch.backends.cudnn is
            return importlib.import_module, (obj.__name__,)
        if isinstance(obj, np.memmap) and isinstance(obj.base, mmap.mmap) and obj.filename and obj.mode != "c":
            order = "C" if obj.flags.c_contiguous else "F"
            return np.memmap, (obj.filename, obj.dtype, "c", obj.offset, obj.shape, order)
        reduced = self.reduce_torch(obj) if self.reduce_torch else NotImplemented
        return super().reducer_override(obj) if reduced is NotImplemented else reduced


def send(connection: Connection, content: Any) -> None:
    """Its arrays go from where they lie."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(content, protocol=5, buffer_callback=buffers.append)
    connection.send((pickled, [len(buffer.raw()) for buffer in buffers]))
    for buffer in buffers:
        for start in range(0, len(buffer.raw()), _SENT_AT_ONCE):
            connection.send_bytes(buffer.raw()[start : start + _SENT_AT_ONCE])


def receive(connection: Connection) -> Any:
    pickled, lengths = connection.recv()
    buffers = list(map(allocate, lengths))
    for buffer in buffers:
        for start in range(0, len(buffer), _SENT_AT_ONCE):
            connection.recv_bytes_into(buffer[start:].data)
    return pickle.loads(pickled, buffers=buffers)


def dumps(content: Any) -> bytes:
    """The same pickle in one piece, for `pickle.loads`."""
    ProblemPickler(pickled := io.BytesIO(), None).dump(content)
    return pickled.getvalue()


def pack(content: Any) -> int:
    """The descriptor of a file that holds `content`. The caller closes it."""
    descriptor, spans, addresses, pickled = anonymous_file(), [], [], io.BytesIO()
    try:
        with open(descriptor, "wb", closefd=False) as file:

            def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
                if len(buffer.raw()) < _MAPPED_FROM:
                    return True
                start = file.seek(aligned(file.tell()))
                spans.append(slice(start, start + file.write(buffer.raw())))
                addresses.append(np.frombuffer(buffer.raw(), np.uint8).ctypes.data)
                return False

            (pickler := ProblemPickler(pickled, keep_in_pickle)).dump(content)
            alone = pickler.reduce_torch.unshared_addresses() if pickler.reduce_torch else ()
            unshared = [span for span, address in zip(spans, addresses, strict=True) if address in alone]
            contents_at = file.tell()
            pickle.dump((spans, unshared, pickled.getvalue()), file)
            file.write(contents_at.to_bytes(_TRAILER))
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def unpack(descriptor: int, may_take: bool = False) -> Any:
    """Closes the descriptor. A process that writes to an array gets its own copy of that page.

    If it `may_take`, then `moved_out` frees the pages of a tensor that shares them with no other.
    """
    try:
        mapped = memoryview(private := mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
        spans, unshared, pickled = pickle.loads(mapped[int.from_bytes(mapped[-_TRAILER:]) :])
        if may_take:
            allow_taking(descriptor, private, unshared)
    finally:
        os.close(descriptor)
    return pickle.loads(pickled, buffers=[mapped[span] for span in spans])
