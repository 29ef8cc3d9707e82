"""Show that a slow link delays only its own worker, and count the bytes that --wire saves.

python benchmarks/slow_link.py

The server and each worker get a network namespace, joined by a bridge in one more. It needs root, iproute2
and MPICH.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psgd

WORKERS = 4
WORKER_TIME = 0.05  # seconds
SWITCH = f"psgd-{os.getpid()}"
HOSTS = [f"{SWITCH}-{rank}" for rank in range(WORKERS + 1)]
# MPI would notice that the namespaces share a machine, and go round the links.
ONLY_TCP = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"}


def run(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True, timeout=30).stdout


@contextmanager
def network(slow_rate: str | None) -> Iterator[None]:
    """The last worker's link carries `slow_rate` each way."""
    with ExitStack() as cleanup:
        for name in (SWITCH, *HOSTS):
            run(f"ip netns add {name}")
            cleanup.callback(run, f"ip netns delete {name}")
        run(f"ip -n {SWITCH} link add name bridge0 up type bridge")
        for rank, host in enumerate(HOSTS):
            run(f"ip -n {SWITCH} link add name port{rank} type veth peer name eth0 netns {host}")
            run(f"ip -n {SWITCH} link set port{rank} master bridge0 up")
            run(f"ip -n {host} address add 192.0.2.{rank + 1}/24 dev eth0")
            run(f"ip -n {host} link set eth0 up")
            run(f"ip -n {host} link set lo up")
        if slow_rate:
            for name, device in ((SWITCH, f"port{WORKERS}"), (HOSTS[-1], "eth0")):
                run(f"tc -n {name} qdisc add dev {device} root tbf rate {slow_rate} burst 16k latency 2s")
        yield


def bytes_on_link(host: str) -> int:
    counters = json.loads(run(f"ip -n {host} -json -statistics link show eth0"))[0]["stats64"]
    return counters["rx"]["bytes"] + counters["tx"]["bytes"]


def train(seconds: float, wire: str) -> dict:
    """mpiexec and its control traffic stay outside the namespaces. Without a bound, nobody waits for anybody."""
    with tempfile.TemporaryDirectory() as folder:
        command = [str(Path(sysconfig.get_path("scripts"), "mpiexec"))]
        for host in HOSTS:
            command += ["-n", "1", "ip", "netns", "exec", host, sys.executable, "-m", "psgd", "train", "synthetic-mlp"]
            command += f"--samples 4096 --seconds {seconds} --worker-time {WORKER_TIME} --wire {wire}".split()
            command += ["--max-delay", "none", "--transport", "messages", "--eval-every", "never", "--quiet"]
            command += ["--out", folder, ":"]
        subprocess.run(command[:-1], check=True, env=os.environ | ONLY_TCP, timeout=seconds + 120)
        return psgd.load_run(folder).summary


def main() -> None:
    parser = argparse.ArgumentParser(description="Train with one slow link, with and without --wire bfloat16.")
    parser.add_argument("--seconds", type=float, default=10, help="of each of the four runs (default: 10)")
    parser.add_argument("--rate", default="4mbit", help="of the slow link, as tc writes it (default: 4mbit)")
    arguments = parser.parse_args()
    if os.geteuid():
        parser.error("making network namespaces needs root")

    print(f"gradients a second of each worker, at most {1 / WORKER_TIME:.0f}; bytes on a fast link, both ways")
    print(f"{'last link':10}{'wire':10}{'the others':>12}{'the last':>10}{'bytes a gradient':>18}")
    for rate in (None, arguments.rate):
        for wire in ("exact", "bfloat16"):
            with network(rate):
                summary = train(arguments.seconds, wire)
                carried = sum(map(bytes_on_link, HOSTS[1:-1]))
            *others, last = (worker["gradients"] for worker in summary["workers"])
            # By the time for which jobs were handed out: the run then waits for the slow worker's last one.
            print(
                f"{rate or 'fast':10}{wire:10}{sum(others) / len(others) / arguments.seconds:12.1f}"
                f"{last / arguments.seconds:10.1f}{carried / sum(others):18,.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
