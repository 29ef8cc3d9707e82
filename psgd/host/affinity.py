"""Helping Linux to schedule the server's host, when the server has no core of its own."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from psgd.host.threads import allowed_cores


@contextmanager
def taking_turns() -> Iterator[None]:
    """A rank that wakes does not interrupt one that is computing, whose caches it would empty."""
    changed = False
    with suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class SharedCore(NamedTuple):
    """With one worker to a core, the server belongs on the core of the worker that has just replied.

    Left to itself, the kernel often wakes it where it last ran: one worker waits, and the other's core idles.
    """

    thread: int
    cores: frozenset[int]  # those that the server's launcher allows it

    @classmethod
    @contextmanager
    def offered(cls) -> Iterator["SharedCore"]:
        """On the server, whose affinity is as it was afterwards."""
        offer = cls(threading.get_native_id(), allowed_cores())
        try:
            yield offer
        finally:
            os.sched_setaffinity(0, offer.cores)

    def caller(self) -> Callable[[], None] | None:
        """On a worker: what moves the server to the current core, or None if that is not allowed."""
        current_core, thread, cores = ctypes.CDLL(None).sched_getcpu, self.thread, self.cores

        def call_over() -> None:
            if (core := current_core()) in cores:
                os.sched_setaffinity(thread, (core,))

        with suppress(OSError):
            os.sched_setaffinity(thread, cores)
            return call_over
        return None
