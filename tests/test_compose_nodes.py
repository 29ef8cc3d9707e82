"""docker/node.py without an engine: each container is a process, and its host name is a loopback address."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pytest

from psgd.host.launch_environment import for_own_ranks

TIMEOUT = 60
SHORT = ["quadratic", "--updates", "20"]
LONG = ["quadratic", "--updates", "100000", "--worker-time", "0.01", "--checkpoint-every", "5", "--out", "runs/a"]

# In place of what Docker provides: the mounts, a host name and the name server.
CONTAINER = f"""
import os, pathlib, socket, sys
sys.path.insert(0, {str(Path(__file__).parents[1] / "docker")!r})
import node
host, count, *arguments = sys.argv[1:]
node.MEETING, node.RUNS, node._SECONDS_TO_END = pathlib.Path("socket"), pathlib.Path("runs").resolve(), 1
socket.gethostname = lambda: host
socket.gethostbyname_ex = lambda name: (name, [], ["address"] * int(count))
socket.gethostbyaddr = lambda host: (f"worker-{{host[-1]}}.network", [], [])
if arguments == ["die when called"]:
    node.subprocess.Popen = lambda *_, **__: os._exit(137)
elif arguments:
    node.become_owner_of = lambda folder: None  # it has a test of its own
    sys.exit(node.serve(arguments))
sys.exit(node.work())
"""


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (folder / "runs").mkdir()
        self.containers: list[psutil.Popen] = []
        self.environment = {k: v for k, v in for_own_ranks().items() if not k.startswith("PSGD_")}
        self.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        self.environment |= {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}

    def up(self, arguments: list[str], workers: int, worker_arguments: tuple[str, ...] = ()) -> None:
        self.containers = [
            psutil.Popen(
                [sys.executable, "-B", "-c", CONTAINER, f"127.0.0.{rank + 1}", str(workers), *words],
                cwd=self.folder, env=self.environment, text=True,
                stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            )
            for rank, words in enumerate([arguments, *[worker_arguments] * workers])
        ]  # fmt: skip

    def wait_for_checkpoint(self) -> None:
        deadline = time.monotonic() + TIMEOUT
        while not (self.folder / "runs/a/checkpoint.safetensors").exists():
            assert time.monotonic() < deadline and self.containers[0].poll() is None
            time.sleep(0.02)

    def kill(self, rank: int) -> None:
        """As Docker does, with every process in the container."""
        with suppress(psutil.NoSuchProcess):
            for process in [self.containers[rank], *self.containers[rank].children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def end(self) -> tuple[list[int], str]:
        output = "".join(container.communicate(timeout=TIMEOUT)[0] for container in self.containers)
        return [container.returncode for container in self.containers], output

    def summaries(self) -> list[dict[str, Any]]:
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("runs/*/summary.json"))]


@pytest.fixture
def cluster(tmp_path: Path) -> Iterator[Cluster]:
    yield (cluster := Cluster(tmp_path))
    for rank in range(len(cluster.containers)):
        cluster.kill(rank)


def advised(output: str) -> tuple[list[str], int]:
    """The arguments and the scale of the one command that the output gives for going on."""
    ((arguments, scale),) = re.findall(r"PSGD_ARGS=(.*) docker compose up --scale worker=(\d+)", output)
    return shlex.split(shlex.split(arguments)[0]), int(scale)


def test_each_up_trains_a_new_run_on_the_containers_that_are_there(cluster: Cluster) -> None:
    for servers in ("1", "per-host"):
        cluster.up([*SHORT, "--servers", servers], 1)
        statuses, output = cluster.end()
        assert statuses == [0, 0], output
        assert "--resume" not in output
    assert [(run["status"], len(run["workers"])) for run in cluster.summaries()] == [("finished", 1), ("finished", 2)]


@pytest.mark.parametrize(
    ("rank", "cause"), [(0, "the server's container was killed"), (2, "the container worker-3 (rank 2) was killed")]
)
def test_a_killed_container_is_named_with_the_command_that_resumes(cluster: Cluster, rank: int, cause: str) -> None:
    cluster.up(LONG, 2)
    cluster.wait_for_checkpoint()
    cluster.kill(rank)
    statuses, output = cluster.end()
    assert statuses[0] != 0
    assert (output.count(cause), output.count("was killed")) == (1, 1), output
    assert advised(output) == ([*LONG, "--resume"], 2)


def test_a_worker_that_dies_before_it_joins_does_not_hang_the_server(cluster: Cluster) -> None:
    cluster.up(SHORT, 1, ("die when called",))
    statuses, output = cluster.end()
    assert statuses == [1, 137]
    assert "the container worker-2 (rank 1) was killed" in output


def test_a_stopped_server_saves_the_run_and_its_advice_resumes_it(cluster: Cluster) -> None:
    cluster.up(LONG, 1)
    cluster.wait_for_checkpoint()
    cluster.containers[0].send_signal(signal.SIGTERM)
    statuses, output = cluster.end()
    assert (statuses, cluster.summaries()[0]["status"]) == ([130, 0], "interrupted"), output
    arguments, workers = advised(output)
    cluster.up([*arguments, "--updates", str(cluster.summaries()[0]["updates"] + 5)], workers)
    statuses, output = cluster.end()
    assert statuses == [0, 0], output
    assert json.loads((cluster.folder / "runs/a/config.json").read_text())["earlier_stages"][0]["until_version"] >= 5


@pytest.mark.parametrize(
    ("arguments", "workers", "complaint"),
    [
        (["--out", "runs/../tmp"], 1, "would not be kept"),
        (["--resume"], 1, "--resume needs --out"),
        (["--no-such-option"], 1, "unknown option"),
        ([], 0, "no worker container is running"),
    ],
)
def test_a_refusal_ends_every_container(cluster: Cluster, arguments: list[str], workers: int, complaint: str) -> None:
    cluster.up([*SHORT, *arguments], workers)
    statuses, output = cluster.end()
    assert statuses == [2] + [0] * workers
    assert complaint in output
    assert not list((cluster.folder / "runs").iterdir())


def test_the_server_becomes_the_owner_of_its_folder_and_keeps_no_capability(tmp_path: Path) -> None:
    program = CONTAINER.partition("host, count")[0] + (
        "node.become_owner_of(pathlib.Path('.')); print(open('/proc/self/status').read())"
    )
    for owner in {os.getuid(), os.getuid() or 1234}:  # only root has a choice
        os.chown(tmp_path, owner, -1)
        status = subprocess.check_output([sys.executable, "-Bc", program], cwd=tmp_path, text=True, timeout=TIMEOUT)
        assert re.findall(r"Uid:(.*)", status)[0].split() == [str(owner)] * 4
        assert re.findall(r"Cap(?:Prm|Eff):\s*(\w+)", status) == ["0" * 16] * 2
