"""Gradients a second over TCP links of a set speed: psgd, what its simulator predicts, and DDP with its hooks.

python benchmarks/links.py [SETTING ...]

Compute is emulated: a gradient is a real pass, padded by sleep. It uses the MPI of the Python that runs it, and needs
what hosts.py needs.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from ddp import HOOKS, wrapped
from hosts import ONLY_TCP, cluster
from timing import keywords_of, medians, print_table, summary_of
from torch import nn

import psgd

DDP = ("DDP", "DDP, fp16 hook", "DDP, PowerSGD")
PER_HOST = "per-host"  # a server on each worker's host, and so DDP's hardware
_DEPTH = 8


class Setting(NamedTuple):
    rate: str
    contenders: tuple[str, ...]  # DDP's names, and psgd's options
    workers: int = 8
    parameters: int = 431_080
    gradient_seconds: float = 0.1
    latency_ms: int = 0
    last_rate: str | None = None  # of the last worker's link


SETTINGS = {
    "200mbit": Setting("200mbit", (*DDP, "--pipeline off", "", "--wire int8", "--wire int4")),
    "servers": Setting("200mbit", (DDP[0], "", *(f"--servers {count}" for count in (2, 4, 8, PER_HOST)))),
    "20mbit": Setting("20mbit", (*DDP, "--wire int4", "--wire int4 --local-steps 16")),
    "large": Setting("1gbit", (*DDP, "--pipeline off", ""), 2, 11_000_000, 1.0),
    "medium": Setting("500mbit", (*DDP, "", "--wire int8", "--local-steps 4"), 5, 2_600_000, 0.25),
    "latency": Setting("100mbit", (*DDP, "--wire int4", "--wire int4 --local-steps 16"), 4, latency_ms=20),
    "one-slow-link": Setting("1gbit", (DDP[0], "--max-delay none"), 4, last_rate="20mbit"),
}


class Padded(nn.Sequential):
    """Each layer sleeps in both passes, twice as long backwards, so that DDP can send its buckets meanwhile."""

    def __init__(self, setting: Setting) -> None:
        torch.manual_seed(0)
        self.width, self.nap = round((setting.parameters / _DEPTH) ** 0.5), setting.gradient_seconds / _DEPTH / 3
        super().__init__(*(nn.Linear(self.width, self.width, bias=False) for _ in range(_DEPTH)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self:
            time.sleep(self.nap)
            x = layer(x).tanh()
            if x.requires_grad:
                x.register_hook(lambda _: time.sleep(2 * self.nap))
        return x


def problem(setting: Setting | None = None) -> psgd.TorchProblem:
    model = Padded(setting or SETTINGS[os.environ["SETTING"]])
    rows = torch.randn(2, 1024, model.width).unbind()
    return psgd.TorchProblem(model, nn.MSELoss(), rows, defaults={"batch_size": 2, "eval_samples": 2})


def measured(name: str, contender: str, seconds: float) -> float:
    setting, here = SETTINGS[name], os.path.abspath(__file__)
    servers = "0" if contender in DDP else keywords_of(contender).get("servers", "1")
    count = setting.workers + (0 if servers == PER_HOST else int(servers))
    rates = [setting.rate] * (count - 1) + [setting.last_rate or setting.rate]
    environment = os.environ | ONLY_TCP | {"SETTING": name, "PYTHONPATH": os.path.dirname(here)}
    with cluster(rates, setting.latency_ms) as hosts, tempfile.TemporaryDirectory() as out:
        if contender in DDP:
            line = f"{sys.executable} {here} --seconds {seconds} --ddp {DDP.index(contender)}"
            commands = [hosts.command_on(rank, f"exec {line} {rank}") for rank in range(setting.workers)]
            ranks = [subprocess.Popen(words, env=environment, stdout=subprocess.PIPE) for words in commands]
            try:
                return min(float(rank.communicate(timeout=seconds + 240)[0]) for rank in ranks)
            finally:
                for rank in ranks:
                    rank.kill()
        line = f"{sys.executable} -m psgd train {here}:problem --out {out} --seconds {seconds} --eval-every never"
        options = contender.replace(PER_HOST, str(count))
        command = hosts.mpiexec(f"{line} --threads 1 --quiet {options}", rounds=1 + (servers == PER_HOST))
        subprocess.run(command, check=True, env=environment, timeout=seconds + 240)
        return _rate(psgd.load_run(out).summary, contender)


def predicted(setting: Setting, contender: str, seconds: float) -> float:
    link = f"{setting.rate},{setting.latency_ms}ms"
    return _rate(
        summary_of(
            problem(setting._replace(gradient_seconds=0)), simulate=True, link=link, workers=setting.workers,
            worker_time=setting.gradient_seconds, seconds=seconds, **keywords_of(contender),
        ),
        contender,
    )  # fmt: skip


def _rate(summary: dict[str, Any], contender: str) -> float:
    return summary["gradients_per_second"] * int(keywords_of(contender).get("local_steps", 1))


def ddp_rank(hook: int, rank: int, seconds: float) -> None:
    """Prints the rate of all ranks together, after a warm-up."""
    setting, given = SETTINGS[os.environ["SETTING"]], problem()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", "tcp://192.0.2.1:29500", rank=rank, world_size=setting.workers)
    model = wrapped(given.model, HOOKS[hook])
    optimizer, (inputs, targets) = torch.optim.SGD(model.parameters(), 0.01), given.train_data
    steps = torch.tensor(3)
    for _ in range(2):
        began = time.perf_counter()
        for _ in range(int(steps)):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs[:2]), targets[:2]).backward()
            optimizer.step()
        rate = int(steps) / (time.perf_counter() - began)
        dist.broadcast(steps := torch.tensor(max(3, round(rate * seconds))), 0)
    print(rate * setting.workers, flush=True)
    dist.barrier()
    os._exit(0)  # gloo may abort in its own teardown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("settings", nargs="*", metavar="SETTING", help=f"of {', '.join(SETTINGS)} (default: all)")
    parser.add_argument("--seconds", type=float, default=20, help="of each run (default: 20)")
    parser.add_argument("--rounds", type=int, default=3, help="over which the median is taken (default: 3)")
    parser.add_argument("--without-ddp", action="store_true", help="for a second MPI, which DDP does not use")
    parser.add_argument("--ddp", nargs=2, type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.ddp:
        ddp_rank(given.ddp[0], given.ddp[1], given.seconds)
    if os.geteuid():
        parser.error("making network namespaces needs root")
    for name in given.settings or SETTINGS:
        setting = SETTINGS[name]
        contenders = [each for each in setting.contenders if not (given.without_ddp and each in DDP)]
        rates = medians(
            {each: functools.partial(measured, name, each, given.seconds) for each in contenders}, given.rounds
        )
        rows = []
        for each, rate in rates.items():
            can_simulate = not (each in DDP or PER_HOST in each or setting.last_rate)
            simulated = f"{predicted(setting, each, given.seconds):.3g}" if can_simulate else ""
            rows.append((each if each in DDP else f"psgd {each}", f"{rate:.3g}", simulated))
        print_table((f"{name}: at most {setting.workers / setting.gradient_seconds:g}", "measured", "simulated"), rows)


if __name__ == "__main__":
    main()
