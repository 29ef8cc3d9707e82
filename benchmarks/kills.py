"""Kill a random rank, mpiexec or psgd itself at a random moment, resume, and repeat; then audit the whole run.

python benchmarks/kills.py [KILLS] [SERVERS]
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import psgd

OPTIONS = "digits --resume --restarts 0 --quiet --worker-time 0.002 --checkpoint-every 25 --eval-every 100"


def kill_once(out: Path, scratch: Path, rng: random.Random, servers: int) -> str:
    more = f"--updates 1000000 --workers {rng.randint(1, 4)} --transport {rng.choice(['auto', 'messages'])}"
    more += f" --aggregate 2 --servers {servers}"
    words = [sys.executable, "-m", "psgd", "train", *OPTIONS.split(), *more.split(), "--out", str(out)]
    parent = psutil.Popen(words, env=os.environ | {"TMPDIR": str(scratch)}, stderr=subprocess.PIPE, text=True)
    while len(parent.children(recursive=True)) < 3:
        assert parent.poll() is None, parent.stderr.read()
        time.sleep(0.02)
    time.sleep(rng.uniform(0, 1 + servers))  # more ranks take longer to start
    family = [parent, *parent.children(recursive=True)]
    victim = rng.choice(family)
    role = "psgd" if victim is parent else "rank" if "python" in victim.name() else "launcher"
    victim.kill()
    deadline = time.monotonic() + 10
    while alive := [process for process in family if _is_alive(process)]:
        assert time.monotonic() < deadline, f"{alive} outlived a killed {role}"
        time.sleep(0.02)
    assert parent.wait() not in (0, 2), parent.stderr.read()
    assert not list(scratch.glob("psgd*")), "a temporary folder was left"
    return role


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def main(kills: int = 50, servers: int = 1) -> None:
    shared_before, rng = set(os.listdir("/dev/shm")), random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        victims = Counter(kill_once(out, Path(scratch), rng, servers) for _ in range(kills))
        updates = int(psgd.load_run(out).ledger.version.max()) + 100
        run = psgd.train("digits", out=out, resume=True, updates=updates, quiet=True)
        jobs = sorted(run.ledger.job[run.ledger.outcome == "applied"])
        assert jobs == list(range(len(jobs))), "the ledger has a gap, or a job twice"
        assert psgd.replay(run).identical
    print(
        f"killed {dict(victims)}; {len(run.config['earlier_stages']) + 1} stages, {updates:,} updates, replayed exactly"
    )
    print(f"left in /dev/shm: {sorted(set(os.listdir('/dev/shm')) - shared_before)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
