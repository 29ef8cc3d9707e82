"""Toy problems, an auditor of ledgers, and commands that always have a timeout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import psgd
from psgd.host.launch_environment import for_own_ranks

ROOT = Path(__file__).parent.parent
GOLDEN = json.loads((ROOT / "tests/data/golden.json").read_text())
PSGD = [sys.executable, "-m", "psgd"]


class Line:
    """Least squares on a few seeded rows."""

    def __init__(self, samples=64, dimension=5, seed=0):
        rng = np.random.default_rng(seed)
        self.samples = samples
        self.inputs = rng.standard_normal((samples, dimension))
        self.labels = self.inputs @ np.arange(dimension) + 0.1 * rng.standard_normal(samples)

    def initial(self, rng):
        return rng.standard_normal(self.inputs.shape[1])

    def gradient(self, x, rows, rng, out):
        errors = self.inputs[rows] @ x - self.labels[rows]
        out[:] = errors @ self.inputs[rows] / len(rows)
        return errors @ errors / len(rows) / 2


class Counting:
    """From zero with lr 1, x[i] is the sum over the updates of row i's share of the update."""

    def __init__(self, samples):
        self.samples = samples

    def initial(self, rng):
        return np.zeros(self.samples)

    def gradient(self, x, rows, rng, out):
        out[:] = -np.bincount(rows, minlength=self.samples) / len(rows)
        return 0.0


class Ones:
    """Every iterate is a uniform vector. The loss is the spread of what was read."""

    samples = 100

    def __init__(self, dimension=1000):
        self.dimension = dimension

    def initial(self, rng):
        return np.zeros(self.dimension, np.float32)

    def gradient(self, x, rows, rng, out):
        out[:] = 1
        return x.max() - x.min()


def simulate(problem, **options):
    return psgd.train(problem, **{"simulate": True, "quiet": True, "threads": 1} | options)


def applied(run):
    return run.ledger[run.ledger.outcome == "applied"]


def audit(run, jobs=None):
    """What must hold of any finished run's ledger and summary."""
    ledger, done, options, summary = run.ledger, applied(run), run.config["options"], run.summary
    assert sorted(done.job) == list(range(len(done) if jobs is None else jobs))
    assert set(ledger.job) == set(done.job)
    assert (ledger.delay == ledger.version - ledger.read_version).all()
    assert ledger.version.is_monotonic_increasing and ledger.seconds.is_monotonic_increasing
    assert done.delay.min() >= 0
    assert options["max_delay"] is None or done.delay.max() <= options["max_delay"]
    assert done.version.unique().tolist() == list(range(summary["updates"]))
    assert summary["gradients_applied"] == len(done) == sum(worker["gradients"] for worker in summary["workers"])
    assert summary["gradients_dropped"] == (ledger.outcome == "dropped").sum()
    assert summary["max_delay_seen"] == done.delay.max()
    assert np.isclose(summary["mean_delay"], done.delay.mean())
    assert run.metrics.version.iloc[[0, -1]].tolist() == [0, summary["updates"]]


def mpiexec(ranks, *flags):
    return [shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec", *flags, "-n", str(ranks)]


class Command:
    """A command whose descendants, orphans too, are known by a mark in their environment."""

    def __init__(self, words, **environment):
        self._mark = uuid.uuid4().hex
        self._shared_before = set(os.listdir("/dev/shm"))
        self.scratch = Path(f"tmp{self._mark[:4]}").absolute()
        self.scratch.mkdir()
        self._streams = [self.scratch.with_suffix(suffix) for suffix in (".out", ".err")]
        inherited = {name: value for name, value in for_own_ranks().items() if name != "OMP_NUM_THREADS"}
        own = {"PYTHONPATH": str(ROOT), "TEST_MARK": self._mark, "TMPDIR": str(self.scratch)}
        with self._streams[0].open("w") as out, self._streams[1].open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, words)), env=inherited | own | environment, stdin=subprocess.DEVNULL,
                stdout=out, stderr=err, start_new_session=True,
            )  # fmt: skip

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait(10)

    @property
    def stdout(self):
        return self._streams[0].read_text()

    @property
    def stderr(self):
        return self._streams[1].read_text()

    def processes(self):
        everyone = psutil.process_iter(["environ", "status"])
        marked = [p for p in everyone if (p.info["environ"] or {}).get("TEST_MARK") == self._mark]
        return [process for process in marked if process.info["status"] != psutil.STATUS_ZOMBIE]

    def rank(self, number):
        names = ("PMI_RANK", "OMPI_COMM_WORLD_RANK")
        return next(p for p in self.processes() if str(number) in map(p.info["environ"].get, names))

    def until(self, condition, timeout=60):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"waited in vain\n{self.stdout}\n{self.stderr}"
            time.sleep(0.02)

    def until_training(self, out, rows=20):
        ledger = Path(out, "ledger.csv")
        self.until(lambda: ledger.exists() and ledger.read_bytes().count(b"\n") > rows)

    def finish(self, timeout=60):
        """The exit status, once no process, shared memory or temporary file of psgd's is left."""
        self.until(lambda: self.process.poll() is not None and not self.processes(), timeout)
        self.status = self.process.returncode
        assert not list(self.scratch.glob("psgd*"))
        assert not [name for name in set(os.listdir("/dev/shm")) - self._shared_before if "psgd" in name]
        return self.status


def run_command(words, timeout=60, **environment):
    with Command(words, **environment) as command:
        command.finish(timeout)
    return command


def is_open_mpi():
    return "Open MPI" in run_command([mpiexec(1)[0], "--version"]).stdout
