"""The scripts of launch/ on real ranks of this host, and docker/train.sh against a stand-in for docker."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

import psgd
from psgd.host.launch_environment import for_own_ranks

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
        callers = ("PSGD_", "SLURM_", "SUDO_", "PYTHONHASHSEED")
        self.environment = {k: v for k, v in for_own_ranks().items() if not k.startswith(callers)}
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

    def stand_in(self, name: str, script: str) -> None:
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def jobs_end_as(self, status: str, exit_status: int, out: str) -> None:
        """An mpiexec that starts no rank, and leaves such a summary."""
        (self.folder / out).mkdir()
        summary = json.dumps({"status": status}, indent=2)
        job = f"sleep 0.02; echo '{summary}' >'{out}/summary.json'; exit {exit_status}"  # files' times are coarse
        self.stand_in("mpiexec", f'[ "$1" = --version ] && exit\n{job}')

    def as_root(self) -> None:
        """Whoever runs the tests, the script takes them for root, and its chown only logs."""
        self.stand_in("id", "echo 0")
        shutil.copy(self.bin / "docker", self.bin / "chown")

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
    (site.folder / "hosts").write_text("# either library's syntax\n\nlocalhost slots=3  # and a comment")
    arguments = ["hosts", FAULTY, "--out=~/a 'run'", "--servers", "2"]
    status, output = site.run(MPIEXEC, *arguments, fault="kill", HOME=str(site.folder))
    assert (status, output.count("resuming from the last checkpoint")) == (0, 1), output
    config = site.read("a 'run'/config.json")
    assert (len(config["ranks"]), config["options"]["servers"], config["options"]["workers"]) == (3, 2, 1)
    assert 0 < config["earlier_stages"][0]["until_version"] < 30
    assert site.read("a 'run'/summary.json")["updates"] == 100


@pytest.mark.parametrize(
    ("library", "placement"), [("HYDRA", "-hosts a:1,b:1,a:2,b:1 -n 5"), ("Open MPI", "a:3,b:2 --map-by node -n 5")]
)
def test_the_scripts_put_a_server_on_each_host(site, library, placement):
    (site.folder / "hosts").write_text("a:3\nb:2\n")
    site.stand_in("mpiexec", f'[ "$1" = --version ] && echo {library} || echo "$@"')
    output = site.run(MPIEXEC, "hosts", FAULTY, "--servers=per-host")[1]
    assert placement in output and "--servers=2" in output
    size = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "6", "SLURM_JOB_NUM_NODES": "3"}
    output = site.run(SLURM, FAULTY, "--servers", "per-host", **size)[1]
    assert output.startswith("-ppn 1" if library == "HYDRA" else "--map-by node") and output.count("--servers 3") == 2


@pytest.mark.parametrize(("servers", "containers"), [("3", "6"), ("per-host", "3")])
def test_docker_starts_containers_for_the_servers(site, servers, containers):
    assert site.run(DOCKER, "digits", "--servers", servers)[0] == 0
    assert site.calls("docker", "run")[0][1]["PSGD_WORKERS"] == containers


def test_mpiexec_gives_up_after_three_restarts_and_says_how_to_go_on(site: Site) -> None:
    site.jobs_end_as("running", 137, "a run")
    status, output = site.run(MPIEXEC, "hosts", FAULTY, "--out", "a run")
    assert (status, output.count("resuming from the last checkpoint")) == (137, 3), output
    assert output.endswith("repeat the command with --out a\\ run --resume\n")


def test_mpiexec_does_not_restart_when_told_not_to_nor_for_a_summary_left_by_an_earlier_kill(site):
    site.jobs_end_as("running", 137, "run")
    status, output = site.run(MPIEXEC, "hosts", FAULTY, "--out", "run", "--restarts", "0")
    assert status == 137
    assert "resuming from" not in output
    assert "a rank was killed" in output
    assert "--out run --resume" in output
    site.stand_in("mpiexec", "echo refused; exit 2")
    assert site.run(MPIEXEC, "hosts", FAULTY, "--out", "run") == (2, "refused\n")


def test_mpiexec_does_not_restart_a_run_that_failed(site):
    status, output = site.run(MPIEXEC, "hosts", FAULTY, fault="raise")
    (summary,) = site.folder.glob("runs/*/summary.json")
    assert (status, site.read(summary)["status"]) == (1, "failed"), output
    assert "cut short" not in output


def test_mpiexec_does_not_restart_a_run_that_diverged(site):
    site.jobs_end_as("diverged", 1, "run")
    assert site.run(MPIEXEC, "hosts", FAULTY, "--out", "run") == (1, "")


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


@pytest.mark.parametrize(("given", "expected"), [({}, "0"), ({"PYTHONHASHSEED": "7"}, "7")])
def test_every_rank_gets_one_hash_seed(site: Site, given: dict[str, str], expected: str) -> None:
    site.stand_in("psgd", 'echo "seed $PYTHONHASHSEED"')
    assert site.run(MPIEXEC, "hosts", FAULTY, **given) == (0, f"seed {expected}\n" * 2)
    assert site.batch(**given)[1].count(f"seed {expected}\n") == 2


def test_open_mpi_is_told_to_take_the_hash_seed_to_other_hosts(site: Site) -> None:
    site.stand_in("mpiexec", 'echo "Open MPI $*"')
    assert " -x PYTHONHASHSEED " in site.run(MPIEXEC, "hosts", FAULTY)[1]


def test_slurm_leaves_the_size_of_the_job_to_the_user() -> None:
    directives = re.findall(r"^#SBATCH +([-\w]+)", (CHECKOUT / SLURM).read_text(), re.MULTILINE)
    assert "--job-name" in directives
    assert not [name for name in directives if name.startswith(("--ntasks", "--nodes", "-n", "-N"))]


@pytest.mark.parametrize(
    ("size", "tasks"),
    [
        ({"SLURM_NTASKS": "3", "SLURM_TASKS_PER_NODE": "8"}, 3),
        ({"SLURM_TASKS_PER_NODE": "6"}, 6),
        ({"SLURM_TASKS_PER_NODE": "1(x2)"}, 2),
        ({"SLURM_TASKS_PER_NODE": "4(x10),3,2(x2)"}, 47),
    ],
)
def test_slurm_uses_every_task(site: Site, size: dict[str, str], tasks: int) -> None:
    status, output = site.run(SLURM, "digits", SLURM_JOB_ID="7", PSGD_MPIEXEC="echo launch", **size)
    assert (status, re.findall(r" -n (\d+) ", output)) == (0, ["1", str(tasks - 1)])


@pytest.mark.parametrize("name", ["SLURM_NTASKS", "SLURM_TASKS_PER_NODE"])
def test_slurm_refuses_a_single_task(site: Site, name: str) -> None:
    status, output = site.run(SLURM, "digits", SLURM_JOB_ID="7", **{name: "1"})
    assert status == 2
    assert "at least 2 tasks, for the server and a worker, but has 1; give sbatch --ntasks" in output


def test_slurm_says_how_to_go_on_after_a_killed_rank(site: Site) -> None:
    site.jobs_end_as("running", 137, f"{site.bin}/run")
    status, output = site.batch("--out=~/run", HOME=str(site.bin))
    assert status == 137
    assert output.endswith(f"submit again with --out {site.bin}/run --resume\n")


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


def test_docker_resumes_with_the_workers_and_the_data_of_the_run(site: Site) -> None:
    data = site.folder.parent / 'd\u00e4 "t\\a",.csv'
    data.write_text("a,label\n" + "1,0\n2,1\n" * 20)
    run = psgd.train("logistic", data=data, workers=7, updates=5, simulate=True, quiet=True, out=site.folder / "run")

    def resume(*arguments: str) -> str:
        assert site.run(DOCKER, "logistic", "--out", "run", "--resume", *arguments, PSGD_IMAGE="given")[0] == 0
        return site.calls("docker", "run")[-1][1]["PSGD_WORKERS"]

    assert resume() == "1"  # simulated workers need no containers
    run.folder.config.write_text(run.folder.config.read_text().replace('"simulate": true', '"simulate": false'))
    assert resume() == "7"
    assert (site.bin / "docker.yaml").read_text().count(f"source: '{data}'") == 2
    assert resume("--workers", "2", "--data", "hosts") == "2"
    assert str(data) not in (site.bin / "docker.yaml").read_text()


@pytest.mark.parametrize("out", ["old", "new/../old", "empty"])
def test_docker_gives_away_nothing_that_was_there(site: Site, out: str) -> None:
    site.as_root()
    (site.folder / "empty").mkdir()
    (site.folder / "old").mkdir()
    (site.folder / "old/ledger.csv").touch()
    assert site.run(DOCKER, "digits", "--out", out, "--resume", PSGD_IMAGE="given")[0] == 0
    assert not (site.bin / "chown.log").exists()
    assert "user: '0:0'" in (site.bin / "docker.yaml").read_text().split("  server:")[1]


def test_docker_gives_the_caller_of_sudo_only_the_folders_that_it_made(site: Site) -> None:
    site.as_root()
    assert site.run(DOCKER, "digits", "--out", "a/b", PSGD_IMAGE="given", SUDO_UID="12", SUDO_GID="34")[0] == 0
    given = [arguments for arguments, _ in site.calls("chown", "12:34")]
    assert given == [["-h", "12:34", str(site.folder / path)] for path in ("a/b", "a")]
    assert "user:" not in (site.bin / "docker.yaml").read_text()


def test_docker_says_how_to_go_on_after_a_killed_server(site: Site) -> None:
    (site.folder / "run").mkdir()
    (site.folder / "run/summary.json").write_text(json.dumps({"status": "running"}, indent=2))
    status, output = site.run(DOCKER, "digits", "--out", "run", PSGD_IMAGE="given", STAND_IN_STATUS="137")
    assert status == 137
    assert "the server's container was killed" in output
    assert "/run --resume\n" in output


@pytest.mark.parametrize(
    "arguments", [[], ["--workers", "2"], ["digits", "--workers", "0"], ["digits", "--restarts", "1"]], ids=str
)
def test_docker_refuses_before_it_starts_anything(site, arguments):
    status, output = site.run(DOCKER, *arguments)
    assert (status, len(output.splitlines())) == (2, 1)
    assert not (site.bin / "docker.log").exists()


def test_the_cluster_is_closed_and_unprivileged():
    compose = re.sub(r" *#.*", "", (CHECKOUT / "docker/compose.yaml").read_text())
    assert not re.search(r"ports:|network_mode:|privileged:|container_name:|docker\.sock", compose)
    node, services = compose.split("\nservices:")
    for line in ("user: ${PSGD_USER:-65534:65534}", "cap_drop: [ALL]", "read_only: true", "networks: [mpi]"):
        assert f"\n  {line}\n" in node
    assert re.search(r"\nnetworks:\s+mpi:\s+internal: true\n", services)
    assert re.findall(r"\n  (\w+):\n    <<: \*node", services) == ["server", "worker"]
    # Only what the server needs to become the owner of its folder.
    assert re.findall(r"cap_add: (.*)", compose) == ["[SETUID, SETGID, KILL]"]
    assert not re.search("cap_add:|user:", services.split("\n  worker:")[1])
    image = (CHECKOUT / "docker/Dockerfile").read_text()
    assert re.findall(r"^USER (.*)", image, re.MULTILINE) == ["65534:65534"]
    assert not re.search(r"EXPOSE|ssh", image)


def test_plain_compose_keeps_its_runs_in_a_folder_of_the_checkout_and_fixes_the_hash_seed() -> None:
    compose = (CHECKOUT / "docker/compose.yaml").read_text()
    (folder,) = re.findall(r'type: bind, source: "\$\{PSGD_RUNS:-(.*?)\}", target: /psgd/runs,', compose)
    assert (CHECKOUT / "docker" / folder / ".gitignore").is_file()
    assert "\n    PYTHONHASHSEED: ${PYTHONHASHSEED:-0}\n" in compose.split("\nservices:")[0]
