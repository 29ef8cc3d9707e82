"""The processes of an mpiexec job on this host: starting them, telling when they have died, and leaving none."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from psgd.errors import InputError
from psgd.host.launch_environment import for_own_ranks

_SECONDS_TO_FORK = 2.0  # since the last rank became known, by when all have their processes


class _Rank(NamedTuple):
    process: psutil.Process
    first_parent: int


class Mpiexec:
    """Runs this Python with `arguments` on each rank. `log` has what mpiexec prints. The caller calls `end`."""

    def __init__(self, ranks: int, arguments: Sequence[str]) -> None:
        command = [_program(), "-n", str(ranks), sys.executable, *arguments]
        environment = for_own_ranks()
        home = str(Path(__file__).parents[2])
        if home != sysconfig.get_path("purelib"):  # so that the ranks run this psgd and no other
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), home]))
        self.ranks: dict[int, _Rank] = {}  # those that are known so far
        self._size, self._last_added = ranks, 0.0
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        # In a session of its own, Ctrl-C reaches only this process, which lets the server save first.
        self._process = subprocess.Popen(
            command, env=environment, start_new_session=True, stdin=subprocess.DEVNULL, stdout=self.log, stderr=self.log
        )

    def add_rank(self, rank: int, pid: int) -> None:
        process = psutil.Process(pid)
        self.ranks[rank] = _Rank(process, process.ppid())
        self._last_added = time.monotonic()

    def dying_ranks(self) -> set[int]:
        """With the dead. A process loses its memory first, and mpiexec may kill others before its files are closed."""
        alive = set()
        for number, rank in self.ranks.items():
            with suppress(psutil.Error):
                if rank.process.memory_info().vms:
                    alive.add(number)
        return self.ranks.keys() - alive

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """Pause the process that would now kill the other ranks, so that the server can save."""
        paused = []
        with suppress(psutil.Error):
            own = [psutil.Process(self._process.pid), *psutil.Process(self._process.pid).children()]
            paused = [process for process in own if process.pid in {rank.first_parent for rank in self.ranks.values()}]
            for process in paused:
                process.suspend()
        try:
            yield
        finally:
            for process in paused:
                with suppress(psutil.Error):
                    process.resume()

    def death(self) -> str | None:
        """Why the job can get no further, or None while it can."""
        if self._process.poll() is not None:
            return f"mpiexec ended with status {self._process.returncode}"
        if self._has_orphans():
            return "mpiexec's helper process was killed"
        return "a rank ended before it could start" if self._lacks_ranks() else None

    def last_words(self) -> list[str]:
        """The lines of the log, once mpiexec has had a moment to explain a death."""
        self._has_exited(1.0)
        self.log.seek(0)
        lines = [line.strip() for line in self.log.read().decode(errors="replace").splitlines()]
        return [line for line in lines if line.strip("=- ")]

    def end(self, seconds_to_exit: float) -> None:
        """The ranks die first, so that mpiexec can still remove its own files."""
        ranks = [rank.process for rank in self.ranks.values()]
        with suppress(psutil.Error):  # with those that are not yet known
            ranks += [child for child in psutil.Process(self._process.pid).children(True) if "python" in child.name()]

        def kill_ranks() -> None:
            for rank in ranks:
                with suppress(psutil.Error):
                    rank.kill()

        for seconds, insist in ((seconds_to_exit, kill_ranks), (2, self._process.terminate), (2, self._process.kill)):
            if self._has_exited(seconds):
                break
            insist()
        kill_ranks()
        self._process.wait()
        self.log.close()

    def _has_orphans(self) -> bool:
        """MPICH's mpiexec waits for ever if its proxy dies while the ranks are starting."""
        with suppress(psutil.Error):
            if self.ranks:
                return any(process.ppid() != parent or parent == 1 for process, parent in self.ranks.values())
            helpers = psutil.Process(self._process.pid).children()
            return any(helper.status() == psutil.STATUS_ZOMBIE and "proxy" in helper.name() for helper in helpers)
        return False

    def _lacks_ranks(self) -> bool:
        """MPICH's mpiexec also lets the others wait for ever for a rank that exits before MPI_Init."""
        if 0 < len(self.ranks) < self._size and time.monotonic() > self._last_added + _SECONDS_TO_FORK:
            with suppress(psutil.Error):
                siblings = psutil.Process(next(iter(self.ranks.values())).first_parent).children()
                return sum(sibling.status() != psutil.STATUS_ZOMBIE for sibling in siblings) < self._size
        return False

    def _has_exited(self, seconds: float) -> bool:
        # Popen.wait(timeout) naps for up to 50 ms, which every run would pay at its end.
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)
        return self._process.returncode is not None


def _program() -> str:
    """The one beside this Python comes first, since mpi4py loads that one's library."""
    found = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if found is None:
        raise InputError("there is no mpiexec; load your site's MPI module, run `pip install mpich`, or use --simulate")
    return found
