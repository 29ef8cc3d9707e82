"""A cluster on one machine: a network namespace for each host, on one switch, with TCP links of a set speed.

It needs root, iproute2 and, for latency, vde's wirefilter and vde_plug. Such a cable now and then stops for good,
and the run then ends at its timeout.
"""

import dataclasses
import os
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

# The libraries would notice that the hosts share a machine, and go round the links.
ONLY_TCP = {
    "UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self",
    "GLOO_SOCKET_IFNAME": "eth0",
}  # fmt: skip

# What mpiexec takes for ssh. Each host gets a name of its own, and a folder for what MPI keeps by that name.
_LOGIN = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
address=$1; shift
exec ip netns exec {switch}-"${{address##*.}}" unshare --uts sh -c "hostname host${{address##*.}}; $*"
"""


@dataclasses.dataclass(frozen=True)
class Cluster:
    addresses: list[str]
    login: str

    def command_on(self, host: int, line: str) -> list[str]:
        return [self.login, self.addresses[host], line]

    def mpiexec(self, line: str, rounds: int = 1) -> list[str]:
        """The command that goes so many times round the hosts with a rank for each, under this Python's MPI."""
        launcher, hosts = str(Path(sysconfig.get_path("scripts"), "mpiexec")), ",".join(self.addresses)
        if "Open MPI" in _run(f"{launcher} --version"):
            hosts = ",".join(f"{address}:{rounds}" for address in self.addresses)
            flags = (
                f"--allow-run-as-root --bind-to none --prtemca plm_ssh_agent {self.login} --map-by node --host {hosts}"
            )
        else:
            flags = f"-launcher ssh -launcher-exec {self.login} -iface eth0 -hosts {hosts}"
        return self.command_on(0, f"exec {launcher} {flags} -n {rounds * len(self.addresses)} {line}")


@contextmanager
def cluster(rates: Sequence[str], latency_ms: float = 0) -> Iterator[Cluster]:
    """Each host's link carries its rate, as tc writes it, each way. A frame between two hosts takes the latency."""
    switch, burst = f"psgd-{os.getpid()}", "16k" if latency_ms else "128k"  # wirefilter loses frames in a long burst
    with ExitStack() as cleanup:
        for name in (switch, *(f"{switch}-{number}" for number in range(1, len(rates) + 1))):
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {switch} link add name bridge0 up type bridge")
        for number, rate in enumerate(rates, 1):
            host, port = f"{switch}-{number}", f"port{number}"
            if latency_ms:
                cleanup.enter_context(_delaying_cable(switch, port, host, latency_ms / 2))
            else:
                _run(f"ip -n {switch} link add name {port} type veth peer name eth0 netns {host}")
            _run(f"ip -n {switch} link set {port} master bridge0 up")
            _run(f"ip -n {host} address add 192.0.2.{number}/24 dev eth0")
            for device in ("eth0", "lo"):
                _run(f"ip -n {host} link set {device} up")
            for name, device in ((switch, port), (host, "eth0")):
                _run(f"tc -n {name} qdisc add dev {device} root tbf rate {rate} burst {burst} latency 500ms")
        login = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "ssh")
        login.write_text(_LOGIN.format(switch=switch))
        login.chmod(0o700)
        yield Cluster([f"192.0.2.{number}" for number in range(1, len(rates) + 1)], str(login))


@contextmanager
def _delaying_cable(switch: str, port: str, host: str, milliseconds: float) -> Iterator[None]:
    words = f"ip netns exec {switch} dpipe vde_plug tap://{port} = wirefilter -d {milliseconds} = vde_plug tap://eth0"
    with subprocess.Popen(words.split(), process_group=0, stderr=subprocess.DEVNULL) as cable:
        try:
            for _ in range(100):
                if all(f" {name}:" in _run(f"ip -n {switch} link") for name in (port, "eth0")):
                    break
                time.sleep(0.05)
            _run(f"ip -n {switch} link set eth0 netns {host}")
            yield
        finally:
            os.killpg(cable.pid, 9)


def _run(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True, timeout=30).stdout
