"""Starting the ranks of a run on this host, and standing by them. MPI is never loaded in this process.

The problem is pickled into a file without a name. Each rank calls in on a private socket, gets that file and
this process's output streams, and ends itself if the socket closes. So the user's script is never run again,
and nothing outlives this process.
"""

import os
import resource
import shutil
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import psutil

from psgd.assembly.spec import Spec
from psgd.core.coordinator import FAILED, INTERRUPTED
from psgd.errors import InputError
from psgd.host.mpich_memory import StartUpWatch
from psgd.launching import pickling
from psgd.launching.mpiexec import Mpiexec
from psgd.runs.run import load_run
from psgd.runs.writer import mark_ended
from psgd.runtimes.outcome import REFUSED, Outcome
from psgd.runtimes.watcher import Watcher

MAX_OWN_WORKERS = 256
_LONGEST_FOLDER = 80  # bytes; a socket's whole path has about 100
_FILES_OF_A_RANK, _OTHER_FILES = 4, 256
_POLL = 0.05  # seconds
_SECONDS_TO_SAVE = 60.0  # after Ctrl-C; a second one does not wait
_SECONDS_TO_EXIT = 4.0  # once the run folder is complete


def launch(program: str, spec: Spec, pickled: int, config: dict[str, Any], watcher: Watcher) -> Outcome:
    """Run the module `program` on new ranks, and again from the checkpoint if they are killed and `restarts` allows."""
    if spec.topology.size - 1 > MAX_OWN_WORKERS:
        raise InputError(f"psgd starts at most {MAX_OWN_WORKERS} workers itself; for more, use mpiexec or --simulate")
    restarts, death = spec.options.restarts * (spec.options.checkpoint_every != "never"), ""
    for restarts_left in range(restarts, -1, -1):
        with ExitStack() as cleanup:
            ranks = _Ranks(program, spec, pickled, config, watcher, cleanup)
            with watcher.catching_signals():
                outcome = ranks.attend()
        if outcome and death and outcome.status == REFUSED and not outcome.path:
            mark_ended(config["options"]["out"], FAILED, death)
            return Outcome(FAILED, f"{death}; {outcome.reason}")
        if outcome:
            return outcome
        if watcher.request == INTERRUPTED or not (ranks.path and restarts_left):
            break
        death = ranks.cause_of_death.splitlines()[0]
        watcher.notice(f"{death}; resuming from the last checkpoint")
        config = config | {"options": config["options"] | {"out": ranks.path, "resume": True}}
    ended = Outcome(INTERRUPTED) if watcher.request == INTERRUPTED else Outcome(FAILED, ranks.cause_of_death)
    if ranks.path:
        mark_ended(ranks.path, FAILED, ended.reason or "killed before it could save")
        run = load_run(ranks.path)
        if ended.status == FAILED and run.folder.checkpoint.exists():
            ended = ended._replace(reason=f"{ended.reason}\nTo go on, repeat the run with --resume --out {ranks.path}")
        ended = ended._replace(path=ranks.path, config=run.config, summary=run.summary)
    watcher.ended(ended)
    return ended


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard) if hard >= 0 else count, hard))


class _Ranks:
    """The calls of one job's ranks: what each is handed, and what it tells."""

    def __init__(
        self, program: str, spec: Spec, pickled: int, config: dict[str, Any], watcher: Watcher, cleanup: ExitStack
    ) -> None:
        self._state, self._pickled, self._config = spec.objective.state, pickled, config
        self._size, self._watcher, self._cleanup = spec.topology.size, watcher, cleanup
        self._servers = spec.options.servers
        self.path: str | None = None
        self.cause_of_death = ""
        self._connections: dict[Connection, int] = {}  # each one's rank
        self._outcome: Outcome | None = None
        self._links: list[int] = []
        short = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER else "/tmp"
        self._folder = cleanup.enter_context(
            tempfile.TemporaryDirectory("", "psgd-", short, ignore_cleanup_errors=True)
        )
        self._listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(address := os.path.join(self._folder, "s"))
        self._listener.listen(self._size)
        _allow_open_files(_FILES_OF_A_RANK * self._size + _OTHER_FILES)
        self._mpich_file = StartUpWatch()
        self._job = Mpiexec(self._size, ["-P", "-m", program, address])
        cleanup.callback(self._end)

    def attend(self) -> Outcome | None:
        """The run's outcome, or None if the ranks died without one."""
        told, deadline, raised = None, float("inf"), None
        while not self._outcome and not self.cause_of_death and time.monotonic() < deadline:
            try:
                self._hear()
            except Exception as error:  # from the user's callback; the weights are saved first
                raised, self._watcher.request = raised or error, INTERRUPTED
            if self._watcher.request != told:
                told = self._watcher.request
                if told == INTERRUPTED:
                    deadline = time.monotonic() + (_SECONDS_TO_SAVE if self.path else 0)
                for connection in [connection for connection, rank in self._connections.items() if rank == 0]:
                    with suppress(OSError):
                        connection.send(told)
        if raised:
            raised.add_note(f"The run was saved in {self.path}, and can be resumed.")
            raise raised
        return self._outcome

    def _hear(self) -> None:
        starting = not self.path and self._mpich_file.look()
        ready = wait([self._listener, *self._connections], _POLL / 25 if starting else _POLL)
        if not ready and (cause := self._job.death()):
            self._note_death(cause)
        dead = []
        for source in ready:
            if not isinstance(source, Connection):
                self._welcome()
                continue
            try:
                event, content = pickling.receive(source)
            except (EOFError, OSError):
                dead.append(self._connections.pop(source))
                continue
            if event == "snapshot":
                self._state.load(content)
            elif event == "opened":
                self.path = content
            elif event == "ended":
                self._outcome = self._outcome or content
            getattr(self._watcher, event)(content)
        if dead and self._outcome and self._outcome.status == INTERRUPTED != self._watcher.request:
            self._outcome = None  # by Open MPI, because of that death
        if dead and not self._outcome:
            suspects = " or ".join(f"rank {rank}" for rank in sorted({*dead, *self._job.dying_ranks()}))
            if self.path and min(*dead, *self._job.dying_ranks(), self._size) >= self._servers:
                with self._job.held_back():
                    self._let_server_save()
            self._note_death(f"{suspects} was killed, or crashed")

    def _let_server_save(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_SAVE
        for server in [connection for connection, rank in self._connections.items() if rank == 0]:
            with suppress(EOFError, OSError):
                server.send(INTERRUPTED)
                while server.poll(deadline - time.monotonic()) and pickling.receive(server)[0] != "ended":
                    pass

    def _welcome(self) -> None:
        connection = self._cleanup.enter_context(Connection(self._listener.accept()[0].detach()))
        # A stream that was closed at start-up has had its number taken by some file since.
        streams = [n if stream else self._job.log.fileno() for n, stream in ((1, sys.__stdout__), (2, sys.__stderr__))]
        with suppress(EOFError, OSError, psutil.Error):  # a rank that is dead already ends mpiexec
            rank, pid, links = connection.recv()
            # MPICH learns of a death when one of a rank's links closes, and then kills the server before it can save.
            for _ in range(links):
                self._links.append(recv_handle(connection))
            self._job.add_rank(rank, pid)
            self._mpich_file.rank_called(rank, pid)
            connection.send((sys.path, sys.argv, self._config))
            for descriptor in (self._pickled, *streams):
                send_handle(connection, descriptor, pid)
            self._connections[connection] = rank
        if len(self._job.ranks) == self._size:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _close_links(self) -> None:
        while self._links:
            os.close(self._links.pop())

    def _note_death(self, cause: str) -> None:
        self._close_links()
        self.cause_of_death = "\n".join([cause, *self._job.last_words()])

    def _end(self) -> None:
        for connection in self._connections:
            connection.close()  # rank 0 may be blocked on it
        self._close_links()
        self._job.end(_SECONDS_TO_EXIT if self._outcome else 0)
        self._mpich_file.remove()
