"""Starting the ranks of a run on this host, and standing by them. MPI is never loaded in this process.

The problem is pickled into a file without a name. Each rank calls in on a private socket, gets that file and
this process's output streams, and ends itself if the socket closes. So the user's script is never run again,
and nothing outlives this process.
"""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from typing import Any

import psutil

from psgd.core.coordinator import FAILED, INTERRUPTED
from psgd.errors import InputError
from psgd.runs.run import load_run
from psgd.runs.writer import mark_ended
from psgd.runtimes import mpich_memory
from psgd.runtimes.launch_environment import for_own_ranks
from psgd.runtimes.outcome import Outcome
from psgd.runtimes.plan import Plan
from psgd.runtimes.watcher import Watcher, in_parent

MAX_OWN_WORKERS = 256
_LONGEST_FOLDER = 80  # bytes; a socket's whole path has about 100
_POLL = 0.05  # seconds
_SECONDS_TO_START = 5.0  # within which MPI_Init follows the last rank's call
_SECONDS_TO_SAVE = 60.0  # after Ctrl-C; a second one does not wait
_SECONDS_TO_EXIT = 4.0  # once the run folder is complete


def launch(plan: Plan, parcel: int, watcher: Watcher) -> Outcome:
    """Run on `workers` + 1 new ranks, and again from the checkpoint if they are killed and `restarts` allows."""
    options = plan.options
    if options.workers > MAX_OWN_WORKERS:
        raise InputError(f"psgd starts at most {MAX_OWN_WORKERS} workers itself; for more, use mpiexec or --simulate")
    # What took a trial or an estimate to settle, rank 0 need not settle again.
    settled = {name: getattr(options, name) for name in ("workers", "memory_format", "lr_schedule")}
    settled |= {"restarts": 0, "callback": options.callback and in_parent}
    for restarts_left in range(options.restarts, -1, -1):
        with ExitStack() as cleanup:
            ranks = _Ranks(plan, parcel, settled, watcher, cleanup)
            with watcher.catching_signals():
                outcome = ranks.attend()
        if outcome:
            return outcome
        if watcher.request == INTERRUPTED or not (ranks.path and restarts_left):
            break
        watcher.notice(f"{ranks.cause_of_death.splitlines()[0]}; resuming from the last checkpoint")
        settled |= {"out": ranks.path, "resume": True}
    ended = Outcome(INTERRUPTED) if watcher.request == INTERRUPTED else Outcome(FAILED, ranks.cause_of_death)
    if ranks.path:
        mark_ended(ranks.path, FAILED, ended.reason or "killed before it could save")
        run = load_run(ranks.path)
        ended = ended._replace(path=ranks.path, config=run.config, summary=run.summary)
    watcher.ended(ended)
    return ended


class _Ranks:
    """One mpiexec job."""

    def __init__(
        self, plan: Plan, parcel: int, settled: Mapping[str, Any], watcher: Watcher, cleanup: ExitStack
    ) -> None:
        self._plan, self._parcel, self._settled = plan, parcel, settled
        self._size, self._watcher, self._cleanup = plan.options.workers + 1, watcher, cleanup
        self.path: str | None = None
        self.cause_of_death = ""
        self._connections: dict[Connection, int] = {}  # each one's rank
        self._processes: list[psutil.Process] = []
        self._parents: dict[psutil.Process, int] = {}  # as each rank had it at first
        self._first_pid = 0  # of rank 0, which makes MPICH's file
        self._mpich_files: set[str] = set()
        self._outcome: Outcome | None = None
        command = [_mpiexec(), "-n", str(self._size), sys.executable, "-P", "-m", "psgd.runtimes.mpi.own_rank"]
        short = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER else "/tmp"
        self._folder = cleanup.enter_context(
            tempfile.TemporaryDirectory("", "psgd-", short, ignore_cleanup_errors=True)
        )
        self._listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(address := os.path.join(self._folder, "s"))
        self._listener.listen(self._size)
        self._log = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        environment = for_own_ranks()
        home = os.path.dirname(os.path.dirname(__file__))
        if home != sysconfig.get_path("purelib"):  # so that the ranks run this psgd and no other
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), home]))
        # In a session of its own, Ctrl-C reaches only this process, which lets the server save first.
        self._mpiexec = subprocess.Popen(
            [*command, address], env=environment, start_new_session=True,
            stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log,
        )  # fmt: skip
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
        # Killed within MPI_Init, the ranks cannot remove its file themselves, so its name is noted as it appears.
        starting = self._first_pid and not (self._mpich_files or self.path) and time.monotonic() < self._watch_until
        if starting:
            self._mpich_files = mpich_memory.mapped_by(self._first_pid)
        ready = wait([self._listener, *self._connections], _POLL / 25 if starting else _POLL)
        if not ready and self._mpiexec.poll() is not None:
            self._note_death(f"mpiexec ended with status {self._mpiexec.returncode}")
        elif not ready and self._has_orphans():
            self._note_death("mpiexec's helper process was killed")
        dead = []
        for source in ready:
            if not isinstance(source, Connection):
                self._welcome()
                continue
            try:
                event, content = source.recv()
            except (EOFError, OSError):
                dead.append(self._connections.pop(source))
                continue
            if event == "snapshot":
                self._plan.objective.load(content)
            elif event == "opened":
                self.path = content
            elif event == "ended":
                self._outcome = self._outcome or content
            getattr(self._watcher, event)(content)
        if dead and self._outcome and self._outcome.status == INTERRUPTED != self._watcher.request:
            self._outcome = None  # by Open MPI, because of that death
        if dead and not self._outcome:
            self._note_death(f"{' or '.join(f'rank {rank}' for rank in dead)} was killed, or crashed")

    def _has_orphans(self) -> bool:
        """MPICH's mpiexec waits for ever if its proxy dies while the ranks are starting."""
        with suppress(psutil.Error):
            if any(process.ppid() != parent or parent == 1 for process, parent in self._parents.items()):
                return True
            helpers = [] if self._processes else psutil.Process(self._mpiexec.pid).children()
            return any(helper.status() == psutil.STATUS_ZOMBIE and "proxy" in helper.name() for helper in helpers)
        return False

    def _welcome(self) -> None:
        connection = self._cleanup.enter_context(Connection(self._listener.accept()[0].detach()))
        with suppress(EOFError, OSError, psutil.Error):  # a rank that is dead already ends mpiexec
            rank, pid = connection.recv()
            self._processes.append(process := psutil.Process(pid))
            self._parents[process] = process.ppid()
            self._first_pid = pid if rank == 0 else self._first_pid
            self._watch_until = time.monotonic() + _SECONDS_TO_START
            connection.send((sys.path, sys.argv, self._plan.name, self._settled))
            # A stream that was closed at start-up has had its number taken by some file since.
            for descriptor in (
                self._parcel,
                *(n if s else self._log.fileno() for n, s in ((1, sys.__stdout__), (2, sys.__stderr__))),
            ):
                send_handle(connection, descriptor, pid)
            self._connections[connection] = rank
        if len(self._processes) == self._size:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _note_death(self, cause: str) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._mpiexec.wait(1.0)
        self._log.seek(0)
        said = [line.strip() for line in self._log.read().decode(errors="replace").splitlines()]
        self.cause_of_death = "\n".join([cause, *(line for line in said if line.strip("=- "))])

    def _end(self) -> None:
        """The ranks die first, so that mpiexec can still remove its own files."""
        for connection in self._connections:
            connection.close()  # rank 0 may be blocked on it
        with suppress(psutil.Error):
            self._processes += [p for p in psutil.Process(self._mpiexec.pid).children(True) if "python" in p.name()]
        steps = (
            (_SECONDS_TO_EXIT if self._outcome else 0, self._kill_ranks),
            (2, self._mpiexec.terminate),
            (2, self._mpiexec.kill),
        )
        for seconds, insist in steps:
            if self._has_exited(seconds):
                break
            insist()
        self._kill_ranks()
        self._mpiexec.wait()
        mpich_memory.unlink(self._mpich_files)

    def _has_exited(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._mpiexec.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)
        return self._mpiexec.returncode is not None

    def _kill_ranks(self) -> None:
        for process in self._processes:
            with suppress(psutil.Error):
                process.kill()


def _mpiexec() -> str:
    """The one beside this Python comes first, since mpi4py loads that one's library."""
    found = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if found is None:
        raise InputError("there is no mpiexec; load your site's MPI module, run `pip install mpich`, or use --simulate")
    return found
