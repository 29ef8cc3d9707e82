"""A container's first process: `node.py server ARGUMENT...` or `node.py worker`.

The containers form one MPI job without ssh. Each worker signs in on a shared volume. The server's mpiexec then
prints a command for each host in place of running it, and each container picks up its own.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from psgd.runtimes.threads import allowed_cores, explicit_threads, fair_shares

MEETING = Path("/psgd/meeting")
_SECONDS_TO_MEET = 120.0
_LAUNCH, _LAUNCH_END = b"HYDRA_LAUNCH:", b"HYDRA_LAUNCH_END"


def wait_until(condition: Callable[[], bool], complaint: str) -> None:
    deadline = time.monotonic() + _SECONDS_TO_MEET
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"psgd: {complaint} within {_SECONDS_TO_MEET:.0f} s")
        time.sleep(0.05)


def work() -> NoReturn:
    host = socket.gethostname()
    (MEETING / f"{host}.here").touch()
    order = MEETING / f"{host}.command"
    wait_until(order.exists, "no server called")
    command = order.read_text().split()
    os.execv(command[0], command)


def serve(arguments: list[str]) -> int:
    workers = int(os.environ["PSGD_WORKERS"])
    signal.signal(signal.SIGINT, lambda *_: sys.exit(130))
    wait_until(lambda: len(list(MEETING.glob("*.here"))) >= workers, f"not all {workers} workers started")
    hosts = [socket.gethostname(), *sorted(path.stem for path in MEETING.glob("*.here"))]

    # Each container takes itself for a host of its own, and would use every core of the one that they share.
    threads = explicit_threads(None) or fair_shares([allowed_cores()] * workers)[0]
    launcher = ["mpiexec", "-launcher", "manual", "-localhost", hosts[0], "-hosts", ",".join(hosts)]
    # In sessions of their own, a terminal's Ctrl-C reaches only this process.
    mpiexec = subprocess.Popen(
        [*launcher, "-n", str(workers + 1), "psgd", "train", *arguments],
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True,
    )  # fmt: skip
    assert mpiexec.stdout is not None
    commands = []
    while (line := mpiexec.stdout.readline()) and not line.startswith(_LAUNCH_END):
        if line.startswith(_LAUNCH):
            commands.append(line.removeprefix(_LAUNCH).decode())
    if not commands:
        return mpiexec.wait() or 1
    for host, command in zip(hosts[1:], commands[1:], strict=True):
        (partial := MEETING / f"{host}.partial").write_text(command)
        partial.rename(partial.with_suffix(".command"))
    proxy = psutil.Popen(commands[0].split(), stdin=subprocess.DEVNULL, start_new_session=True)

    interrupted = False

    def interrupt(*_: object) -> None:
        """Rank 0 saves the weights and dismisses the workers."""
        nonlocal interrupted
        interrupted = True
        with suppress(psutil.Error):
            (proxy.children() or [mpiexec])[0].terminate()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, interrupt)
    for line in mpiexec.stdout:
        sys.stdout.buffer.write(line)
        sys.stdout.flush()
    return 130 if mpiexec.wait() and interrupted else mpiexec.returncode


if __name__ == "__main__":
    sys.exit(serve(sys.argv[2:]) if sys.argv[1] == "server" else work())
