"""A container's first process: `node.py server ARGUMENT...` or `node.py worker`.

The containers form one MPI job without ssh. Each worker calls the server, on a socket in a shared volume. The
server's mpiexec then prints a command for each host in place of running it, and each worker is sent its own.

The calls stay open until the server says goodbye. So either side knows at once that the other's container is gone,
and nothing that an earlier run left in the volume can be taken for a worker.
"""

import argparse
import ctypes
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from typing import IO, Any, NamedTuple

import psutil

from psgd.host.threads import allowed_cores, explicit_threads, fair_shares

MEETING = Path("/psgd/meeting/socket")
RUNS = Path("/psgd/runs")
_SECONDS_TO_MEET = 120.0
_SECONDS_TO_END = 5.0  # for mpiexec, once it has lost a container
_POLL = 0.1  # seconds
_LAUNCH, _LAUNCH_END = b"HYDRA_LAUNCH:", b"HYDRA_LAUNCH_END"
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Worker(NamedTuple):
    host: str
    container: str  # its name, as `docker ps` shows it
    call: Connection


def say(text: str) -> None:
    print(f"psgd: {text}", file=sys.stderr, flush=True)


def send(call: Connection, message: Any) -> None:
    with suppress(OSError):  # the next read finds that the other side is gone
        call.send_bytes(json.dumps(message).encode())


def receive(call: Connection) -> Any:
    """The next message, or None if the other side is gone."""
    with suppress(EOFError, OSError):
        return json.loads(call.recv_bytes())


def work() -> int:
    deadline = time.monotonic() + _SECONDS_TO_MEET
    while True:
        with suppress(FileNotFoundError, ConnectionRefusedError, PermissionError):
            call = Client(str(MEETING))
            break
        if time.monotonic() > deadline:
            sys.exit(f"psgd: no server started within {_SECONDS_TO_MEET:.0f} s, or its run began without this worker")
        time.sleep(_POLL)
    send(call, socket.gethostname())
    last_words = "the server's container ended before the run began"
    # Until the call closes, so that `up --exit-code-from server` does not stop a server that is about to exit.
    while (order := receive(call)) is not None:
        last_words = order["if_killed"]
        if order["command"]:
            subprocess.Popen(order["command"], stdin=subprocess.DEVNULL)
    if last_words:
        say(last_words)
    return int(last_words is not None)


def become_owner_of(folder: Path) -> None:
    """Root gives up its powers for good, before anything of the user's is read."""
    if os.getuid() != 0:
        return
    owner = folder.stat()
    os.setgroups([group for group in os.getgroups() if group != 0])
    os.setgid(owner.st_gid)
    os.setuid(owner.st_uid)
    # Staying root, for a folder of root's, clears no capability. These are capset's version 3, and three empty sets.
    if ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()):
        sys.exit("psgd: the server could not give up its capabilities")


def running_workers() -> int:
    """`--scale` sets no variable, but Docker's name server has an address for each container of a service."""
    try:
        return len(socket.gethostbyname_ex("worker")[2])
    except OSError:
        return 0


def container_name(host: str) -> str:
    try:
        return socket.gethostbyaddr(host)[0].partition(".")[0]
    except OSError:
        return host


def meet() -> list[Worker]:
    workers: list[Worker] = []
    deadline = time.monotonic() + _SECONDS_TO_MEET
    MEETING.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(MEETING))
        MEETING.chmod(0o666)  # the workers may run as another user
        listener.listen(socket.SOMAXCONN)
        while len(workers) < (running := running_workers()):
            if time.monotonic() > deadline:
                sys.exit(f"psgd: only {len(workers)} of {running} workers called within {_SECONDS_TO_MEET:.0f} s")
            if wait([listener], _POLL) and (host := receive(call := Connection(listener.accept()[0].detach()))):
                workers.append(Worker(host, container_name(host), call))
    return sorted(workers, key=lambda worker: worker.container)


def pass_on(output: IO[bytes]) -> None:
    for line in output:
        sys.stdout.buffer.write(line)
        sys.stdout.flush()


def train(arguments: list[str], workers: list[Worker], advice: str) -> int:
    """Run the job, and return the status for the container."""
    hosts = [socket.gethostname(), *(worker.host for worker in workers)]
    # Each container takes itself for a host of its own, and would use every core of the one that they share.
    threads = explicit_threads(None) or fair_shares([allowed_cores()] * len(workers))[0]
    launcher = ["mpiexec", "-launcher", "manual", "-localhost", hosts[0], "-hosts", ",".join(hosts)]
    parser = argparse.ArgumentParser("psgd train", add_help=False, allow_abbrev=False)
    parser.add_argument("--servers")
    given, others = parser.parse_known_args(arguments)
    if per_host := given.servers == "per-host":  # the ranks go round the hosts twice
        arguments = [*others, "--servers", str(len(hosts))]
    # In sessions of their own, a terminal's Ctrl-C reaches only this process.
    mpiexec = subprocess.Popen(
        [*launcher, "-n", str(len(hosts) * (1 + per_host)), "psgd", "train", *arguments],
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True,
    )  # fmt: skip
    assert mpiexec.stdout is not None
    commands = []
    while (line := mpiexec.stdout.readline()) and not line.startswith(_LAUNCH_END):
        if line.startswith(_LAUNCH):
            commands.append(line.removeprefix(_LAUNCH).decode().split())
    if not commands:
        return mpiexec.wait() or 1
    if_killed = f"the server's container was killed{advice and '; '}{advice}"
    for worker, command in zip(workers, commands[1:], strict=True):
        send(worker.call, {"command": command, "if_killed": if_killed})
        if_killed = ""  # one worker's word is enough
    proxy = psutil.Popen(commands[0], stdin=subprocess.DEVNULL, start_new_session=True)

    interrupted = False

    def interrupt(*_: object) -> None:
        """Rank 0 saves the weights and dismisses the workers."""
        nonlocal interrupted
        interrupted = True
        with suppress(psutil.Error):
            (proxy.children() or [mpiexec])[0].terminate()

    for number in _SIGNALS:
        signal.signal(number, interrupt)
    (output := threading.Thread(target=pass_on, args=[mpiexec.stdout])).start()
    calls = [worker.call for worker in workers]
    while mpiexec.poll() is None and not wait(calls, _POLL):
        pass
    # mpiexec would wait for ever for a container that was killed before it had called in.
    with suppress(subprocess.TimeoutExpired):
        mpiexec.wait(_SECONDS_TO_END)
    mpiexec.kill()
    output.join()
    status = mpiexec.wait()
    gone = wait(calls, _POLL) if status else []
    for rank, worker in enumerate(workers, 1):
        if worker.call in gone:
            say(f"the container {worker.container} (rank {rank}) was killed or stopped, which ended the run")
    if status not in (0, 1, 2, 130) and not (gone or interrupted):  # those are psgd's own
        say(f"a rank was killed, or crashed (status {status})")
    return 130 if status and interrupted else 1 if gone else status


def train_and_tell(arguments: list[str], workers: list[Worker]) -> int:
    """What train.sh does around a run, for plain compose: choose its folder, and say how to go on."""
    from psgd.errors import InputError
    from psgd.runs.folder import RunFolder, fresh_path
    from psgd.runs.run import load_run

    parser = argparse.ArgumentParser("psgd train", add_help=False, allow_abbrev=False)
    parser.add_argument("--out")
    parser.add_argument("--resume", action="store_true")
    given, rest = parser.parse_known_args(arguments)
    try:
        if given.resume and not given.out:
            raise InputError("--resume needs --out, the folder of the run")
        folder = RunFolder(given.out or fresh_path(next(iter(rest), None)))
        if not folder.path.resolve().is_relative_to(RUNS):
            raise InputError(f"--out {given.out} would not be kept; give a folder under runs/, or use train.sh")
    except InputError as error:
        say(str(error))
        return 2
    out = os.path.relpath(folder.path)
    again = shlex.quote(shlex.join([*rest, "--out", out, "--resume"]))
    advice = f"to go on from the last checkpoint: PSGD_ARGS={again} docker compose up --scale worker={len(workers)}"
    say(f"training into {out}")
    status = train([*arguments, "--out", out], workers, advice)
    if not folder.holds_run:
        with suppress(OSError):
            folder.path.rmdir()  # a refused run leaves no empty folder
    elif status != 2 and load_run(folder.path).status in ("running", "interrupted"):
        say(f"the run was cut short; {advice}")
    return status


def serve(arguments: list[str]) -> int:
    become_owner_of(RUNS)
    for number in _SIGNALS:
        signal.signal(number, lambda *_: sys.exit(130))
    if not (workers := meet()):
        say("no worker container is running; start at least one, as with `docker compose up --scale worker=4`")
        return 2
    status = train(arguments, workers, "") if os.environ.get("PSGD_WRAPPED") else train_and_tell(arguments, workers)
    for worker in workers:
        send(worker.call, {"command": None, "if_killed": None})
        os.dup(worker.call.fileno())  # so that the call closes only with this process
    return status


if __name__ == "__main__":
    sys.exit(serve(sys.argv[2:]) if sys.argv[1] == "server" else work())
