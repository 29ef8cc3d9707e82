"""The scripts of launch/ on real ranks of this host, and docker/train.sh against a stand-in for docker."""

import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from psgd.runtimes.launch_environment import for_own_ranks

CHECKOUT = Path(__file__).parents[1]
MPIEXEC, SLURM, DOCKER = "launch/mpiexec.sh", "launch/slurm.sbatch", "docker/train.sh"
TIMEOUT = 60

# At its 30th gradient a worker does what the file `fault` says, once.
PROBLEM = """
import os, pathlib, signal, time
import numpy as np

class Faulty:
    samples, calls = 100, 0
    defaults = {"updates": 100, "batch_size": 1, "checkpoint_every": 10, "eval_every": "never"}

    def initial(self, rng):
        return np.ones(3)

    def gradient(self, x, rows, rng, out):
        self.calls += 1
        out[:] = x
        if self.calls == 30 and (note := pathlib.Path("fault")).exists():
            fault = note.read_text()
            note.unlink()
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif fault == "raise":
                raise ValueError("a fault of the problem")
            elif fault == "diverge":
                out[:] = np.nan
            elif fault == "dawdle":
                self.pause = 0.2
        time.sleep(getattr(self, "pause", 0))
        return 1.0
"""
FAULTY = "faulty.py:Faulty"

# Logs its arguments, and keeps the last compose file, which the script removes.
STAND_IN = """#!{python} -IS
import json, os, shutil, sys
arguments = sys.argv[1:]
with open(sys.argv[0] + ".log", "a") as log:
    print(json.dumps([arguments, dict(os.environ)]), file=log)
for flag, value in zip(arguments, arguments[1:]):
    if flag == "--file" and "run" in arguments:
        shutil.copy(value, sys.argv[0] + ".yaml")
print(os.environ.get("STAND_IN_SAYS", ""))
sys.exit(int(os.environ.get("STAND_IN_STATUS", 0)) if "run" in arguments else 0)
"""


class Site:
    """A user's folder, with stand-ins for scontrol and docker first on the PATH."""

    def __init__(self, root):
        self.folder, self.bin = root.resolve() / "it's $here", root / "bin"
        self.folder.mkdir()
        self.bin.mkdir()
        (self.folder / "faulty.py").write_text(PROBLEM)
        (self.folder / "hosts").write_text("localhost:2\n")
        for name in ("scontrol", "docker"):
            (self.bin / name).write_text(STAND_IN.format(python=sys.executable))
            (self.bin / name).chmod(0o755)
        self.environment = {k: v for k, v in for_own_ranks().items() if not k.startswith(("PSGD_", "SLURM_", "SUDO_"))}
        self.environment["PATH"] = os.pathsep.join([str(self.bin), sysconfig.get_path("scripts"), os.environ["PATH"]])

    def run(self, script, *arguments, fault=None, send=None, **variables):
        """`send` is a signal for the script, once the fault has struck."""
        note = self.folder / "fault"
        if fault:
            note.write_text(fault)
        with subprocess.Popen(
            [CHECKOUT / script, *arguments], cwd=self.folder, env=self.environment | variables, text=True,
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True,
        ) as process:  # fmt: skip
            try:
                if send:
                    deadline = time.monotonic() + TIMEOUT
                    while note.exists() and process.poll() is None and time.monotonic() < deadline:
                        time.sleep(0.01)
                    process.send_signal(send)
                output = process.communicate(timeout=TIMEOUT)[0]
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        return process.returncode, output

    def batch(self, *arguments, **settings):
        # With no node list, mpiexec does not take this for an allocation.
        return self.run(SLURM, FAULTY, *arguments, SLURM_JOB_ID="7", SLURM_NTASKS="2", **settings)

    def read(self, path):
        return json.loads((self.folder / path).read_text())

    def calls(self, program, word):
        """The arguments and the environment of each call that had this word among its arguments."""
        log = self.bin / f"{program}.log"
        calls = map(json.loads, log.read_text().splitlines() if log.exists() else [])
        return [call for call in calls if word in call[0]]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_mpiexec_takes_every_slot_and_restarts_a_killed_job(site):
    (site.folder / "hosts").write_text("# either library's syntax\n\nlocalhost slots=2  # and a comment")
    arguments = ["hosts", FAULTY, "--restarts=1", "--out=~/a 'run'"]
    status, output = site.run(MPIEXEC, *arguments, fault="kill", HOME=str(site.folder))
    assert (status, output.count("resuming from the last checkpoint")) == (0, 1), output
    config = site.read("a 'run'/config.json")
    assert len(config["ranks"]) == 2
    assert 0 < config["earlier_stages"][0]["until_version"] < 30
    assert site.read("a 'run'/summary.json")["updates"] == 100


def test_mpiexec_does_not_restart_unasked_nor_for_a_summary_left_by_an_earlier_kill(site):
    status, output = site.run(MPIEXEC, "hosts", FAULTY, "--out", "run", fault="kill")
    assert status not in (0, 2)
    assert "resuming from" not in output
    status, output = site.run(MPIEXEC, "hosts", FAULTY, "--out", "run", "--restarts", "2", "--no-such-option")
    assert (status, output.count("unknown option")) == (2, 1), output


@pytest.mark.parametrize(("fault", "ending"), [("raise", "failed"), ("diverge", "diverged")])
def test_mpiexec_does_not_restart_a_run_that_ended_badly(site, fault, ending):
    status, output = site.run(MPIEXEC, "hosts", FAULTY, "--restarts", "2", fault=fault)
    (summary,) = site.folder.glob("runs/*/summary.json")
    assert (status, site.read(summary)["status"]) == (1, ending), output


def test_mpiexec_stays_stopped_after_a_signal(site):
    status, output = site.run(MPIEXEC, "hosts", FAULTY, "--restarts", "2", fault="dawdle", send=signal.SIGTERM)
    assert status == 130
    assert "resuming from" not in output


@pytest.mark.parametrize(
    ("hosts", "arguments", "complaint"),
    [
        ("localhost", [], "at least 2 slots"),
        ("localhost:two", [], "not 'localhost:two'"),
        ("localhost\nlocalhost:2", ["--workers", "3"], "need 4 slots, but hosts has 3"),
        ("localhost:2", ["--restarts", "-1"], "--restarts must be a whole number"),
        ("localhost:2", ["--resume"], "--resume needs --out"),
    ],
)
def test_mpiexec_refuses(site, hosts, arguments, complaint):
    (site.folder / "hosts").write_text(hosts)
    status, output = site.run(MPIEXEC, "hosts", FAULTY, *arguments)
    assert status == 2
    assert complaint in output


def test_slurm_saves_and_requeues_before_the_time_limit_and_then_resumes(site):
    site.batch(fault="dawdle", send=signal.SIGUSR1)
    saved = site.read("runs/slurm-7/summary.json")
    assert saved["status"] == "interrupted"
    status, output = site.batch(SLURM_RESTART_COUNT="1")
    assert (status, site.read("runs/slurm-7/summary.json")["updates"]) == (0, 100), output
    assert site.read("runs/slurm-7/config.json")["earlier_stages"][0]["until_version"] == saved["updates"]
    assert [arguments for arguments, _ in site.calls("scontrol", "requeue")] == [["requeue", "7"]]


@pytest.mark.parametrize(
    ("status", "preempted", "so_far", "requeued"),
    [
        (130, "2030-01-01T00:00:00", 0, True),
        (0, "2030-01-01T00:00:00", 0, True),
        (130, "2030-01-01T00:00:00", 50, False),
        (130, "None", 0, False),
        (1, "None", 0, False),
        (2, "None", 0, False),
    ],
    ids=["preempted", "preempted under Open MPI", "too often", "cancelled", "failed", "refused"],
)
def test_slurm_requeues_only_what_is_worth_resuming(site, status, preempted, so_far, requeued):
    (site.folder / "launcher").write_text(f"exit {status}")
    ended, _ = site.batch(
        PSGD_MPIEXEC="sh launcher", STAND_IN_SAYS=f"JobId=7 PreemptTime={preempted}", SLURM_RESTART_COUNT=str(so_far)
    )
    assert (ended, len(site.calls("scontrol", "requeue"))) == (status, requeued)


def test_slurm_does_not_resume_into_the_fresh_folder_of_a_new_job(site):
    assert site.batch("--resume") == (2, "slurm.sbatch: --resume needs --out, the folder of the run\n")
    assert site.batch("--resume", "--out=a", PSGD_MPIEXEC="true")[0] == 0


def test_delay_sweep_hands_its_number_of_processes_to_the_sweep(site):
    status, output = site.run("launch/delay-sweep.sh", "quadratic", "--out", "a", "--processes", "0")
    assert status == 2
    assert "--processes" in output


def test_docker_takes_the_home_folder_for_the_callers(site):
    assert site.run(DOCKER, "digits", "--out=~/run", PSGD_IMAGE="given", HOME=str(site.bin))[0] == 0
    assert site.calls("docker", "run")[0][0][-1] == f"--out={site.bin}/run"
    assert f"source: '{site.bin}/run'" in (site.bin / "docker.yaml").read_text()


def test_docker_passes_the_arguments_on_and_mounts_what_they_name(site):
    above = site.folder.parent
    (above / "code").mkdir()
    (above / "da ta.csv").touch()
    arguments = ["--workers=3", "--data", "../da ta.csv", "--rule-arg", "note=\"a b\" 'c' $d *", "--out", "o/u t"]
    status, output = site.run(DOCKER, "../code/own.py:problem", *arguments, PSGD_IMAGE="given")
    assert status == 0, output
    ((given, environment),) = site.calls("docker", "run")
    assert given[given.index("server") + 1 :] == ["../code/own.py:problem", "--out", "o/u t", *arguments]
    assert environment["PSGD_WORKERS"] == "3"
    assert environment["PSGD_USER"] == (f"{os.getuid()}:{os.getgid()}" if os.getuid() else "65534:65534")
    assert not site.calls("docker", "build")

    worker, server = (
        {
            path.replace("''", "'").replace("$$", "$"): read_only
            for path, read_only in re.findall(r"source: '(.*)', target: '\1', read_only: (\w+)", part)
        }
        for part in (site.bin / "docker.yaml").read_text().split("  server:")
    )
    assert worker == dict.fromkeys(map(str, [site.folder, above / "code", above / "da ta.csv"]), "true")
    assert server == worker | {str(site.folder / "o/u t"): "false"}


def test_docker_returns_the_status_and_removes_a_cluster_of_its_own(site):
    for expected in (2, 1):
        assert site.run(DOCKER, "digits", STAND_IN_SAYS="sha256:0", STAND_IN_STATUS=str(expected))[0] == expected
    started, removed = (
        [arguments[arguments.index("--project-name") + 1] for arguments, _ in site.calls("docker", word)]
        for word in ("run", "down")
    )
    assert started == removed
    assert len(set(started)) == 2
    assert site.calls("docker", "run")[0][1]["PSGD_IMAGE"] == "sha256:0"
    assert not (site.folder / "runs").exists()


@pytest.mark.parametrize(
    "arguments", [[], ["--workers", "2"], ["digits", "--workers", "0"], ["digits", "--restarts", "1"]], ids=str
)
def test_docker_refuses_before_it_starts_anything(site, arguments):
    status, output = site.run(DOCKER, *arguments)
    assert (status, len(output.splitlines())) == (2, 1)
    assert not (site.bin / "docker.log").exists()


def test_the_cluster_is_closed_and_unprivileged():
    compose = re.sub(r" *#.*", "", (CHECKOUT / "docker/compose.yaml").read_text())
    assert not re.search(r"ports:|network_mode:|privileged:|cap_add:|container_name:|docker\.sock", compose)
    node, services = compose.split("\nservices:")
    for line in ("user: ${PSGD_USER:-65534:65534}", "cap_drop: [ALL]", "read_only: true", "networks: [mpi]"):
        assert f"\n  {line}\n" in node
    assert re.search(r"\nnetworks:\s+mpi:\s+internal: true\n", services)
    assert re.findall(r"\n  (\w+):\n    <<: \*node", services) == ["server", "worker"]
    image = (CHECKOUT / "docker/Dockerfile").read_text()
    assert re.findall(r"^USER (.*)", image, re.MULTILINE) == ["65534:65534"]
    assert not re.search(r"EXPOSE|ssh", image)
