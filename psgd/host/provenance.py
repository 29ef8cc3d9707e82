"""What config.json says of the software and the hardware that a run used."""

import functools
import importlib
import platform
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from psgd.host.threads import Threads
from psgd.version import VERSION


def versions(libraries: Iterable[str]) -> dict[str, str]:
    found = {name: str(importlib.import_module(name).__version__) for name in libraries}
    return {"psgd": VERSION, "python": platform.python_version()} | found


def host_name() -> str:
    return socket.gethostname()


def describe_rank(rank: int, count: int, threads: Threads, **more: str) -> dict[str, Any]:
    return {"rank": rank, "host": host_name(), "threads": count, "processor": processor(threads), **more}


def processor(threads: Threads) -> str:
    return f"{processor_model()} ({threads.kernels})"


@functools.cache
def processor_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().partition("\n\n")[0].splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    widest = [flag for flag in ("avx512f", "avx2") if flag in facts.get("flags", "").split()][:1]
    return " ".join([facts.get("model name") or platform.processor() or platform.machine(), *widest])
