"""The program of the ranks that psgd starts itself: `python -m psgd.training.own_rank SOCKET`.

A data set's subprocesses may import this module again, so its top level must not start MPI.
"""

import gc
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
from multiprocessing.connection import Client, Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

from psgd.core.coordinator import INTERRUPTED
from psgd.host.launch_environment import launched_rank
from psgd.launching import pickling
from psgd.runtimes.outcome import failure
from psgd.runtimes.watcher import Progress, Watcher

_SECONDS_AS_ORPHAN = 6  # for rank 0 to save the weights


class Relay(Watcher):
    """Passes everything on to the parent, whose terminal and callback are the user's, and hears its requests."""

    has_the_model = False

    def __init__(self, parent: Connection) -> None:
        self._parent, self._has_ended = parent, False
        threading.Thread(target=self._listen, daemon=True).start()

    def opened(self, path: str) -> None:
        self._tell("opened", path)

    def notice(self, text: str) -> None:
        self._tell("notice", text)

    def progress(self, progress: Progress) -> None:
        self._tell("progress", progress)

    def snapshot(self, weights: Any) -> None:
        self._tell("snapshot", weights)

    def evaluated(self, row: dict[str, float]) -> None:
        self._tell("evaluated", row)

    def ended(self, outcome: Any) -> None:
        """The parent stops listening after the first."""
        if not self._has_ended:
            self._has_ended = True
            self._tell("ended", outcome)

    def last_words(self, outcome: Any) -> None:
        self.ended(outcome)

    def _tell(self, *event: Any) -> None:
        try:
            pickling.send(self._parent, event)
        except OSError:
            self.request = INTERRUPTED

    def _listen(self) -> None:
        try:
            while True:
                self.request = self._parent.recv()
        except (EOFError, OSError):  # the parent is dead
            self.request = INTERRUPTED
            time.sleep(_SECONDS_AS_ORPHAN)
            os._exit(1)


def main(address: str) -> None:
    try:
        parent = Client(address)
        links_to_mpich = [int(os.environ["PMI_FD"]), 1, 2] if "PMI_FD" in os.environ else []
        parent.send((launched_rank(), os.getpid(), len(links_to_mpich)))
        for link in links_to_mpich:
            send_handle(parent, link, os.getppid())
        sys.path[:], sys.argv[:], config = parent.recv()
        content = recv_handle(parent)
        for stream in (sys.stdout, sys.stderr):  # the parent's own, and not the launcher's pipes
            os.dup2(handle := recv_handle(parent), stream.fileno())
            os.close(handle)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    except (EOFError, OSError):  # the parent is dead, and could not tidy up
        shutil.rmtree(os.path.dirname(address), ignore_errors=True)
        signal.alarm(_SECONDS_AS_ORPHAN)  # MPI_Init never returns if a rank is missing
        from psgd.runtimes.mpi.process import PROCESS

        PROCESS.join()  # the others may be within MPI_Init, and would leave its files if they died there
        os._exit(1)
    relay = Relay(parent)
    # The script's classes came by value, so a process that the user's code starts could not import them.
    multiprocessing.set_start_method("fork", force=True)
    gc.disable()  # imports make a million objects that all stay, and each full collection walks them
    try:
        from psgd.training.session import Session

        session = Session(relay)
        _, problem, objects = pickling.unpack(content, may_take=session.is_main)
    except Exception as error:
        relay.ended(failure(error, launched_rank()))
        os._exit(1)
    gc.freeze()
    gc.enable()
    outcome = session.run_for_caller(problem, objects, config)
    if session.is_main:  # for a run that did not get under way
        relay.ended(outcome)


if __name__ == "__main__":
    main(sys.argv[1])
