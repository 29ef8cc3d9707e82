"""Gradients applied per second by psgd and by its peers, with 2 workers.

    python benchmarks/throughput.py [CASE ...] [--seconds 4] [--rounds 3]

psgd's figure includes its warm-up, and the peers' do not.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from peers import Trial, gradients_per_second
from timing import medians, print_table, rate_of
from workloads import build

import psgd

RIVALS = ("rpc", "ddp", "hogwild", "ceiling")
LAST = " channels-last"


class Case(NamedTuple):
    workload: str
    against: tuple[str, ...]  # peers, or other cases
    options: dict[str, Any] = {}  # noqa: RUF012


_TABLES = {"algorithm": "auto", "optimizer": "adagrad"}
CASES = {
    "mlp": Case("mlp", RIVALS),
    "own-class": Case("own_class", RIVALS),
    "own-loss": Case("own_loss", RIVALS),
    "synthetic-mlp": Case("mlp", RIVALS[:3]),
    "lenet": Case("lenet", (*RIVALS[:3], *(peer + LAST for peer in RIVALS[1:]))),
    "transformer": Case("transformer", RIVALS),
    "lstm": Case("lstm", RIVALS),
    "resnet": Case("resnet", (*RIVALS[:3], *(peer + LAST for peer in RIVALS[1:]))),
    "wide": Case("wide", RIVALS),
    "ratings-1m": Case("ratings-1m", ("serial", "ddp", "hogwild"), _TABLES),
    "ratings-10k": Case("ratings-10k", (), _TABLES),
    "ratings-10m": Case("ratings-10m", ("ratings-10k",), _TABLES),
    "clicks": Case("clicks", ("serial", "ddp", "hogwild"), _TABLES),
    "messages": Case("mlp", ("rpc",), {"transport": "messages"}),
    "adam": Case("mlp", ("ddp",), {"optimizer": "adam", "lr": 0.001}),
    "dataset": Case("dataset", ("ddp",)),
    "4-workers": Case("mlp", ("mlp",), {"workers": 4}),
    "incon": Case("mlp", ("mlp",), {"algorithm": "incon"}),
    "hogwild-mode": Case("mlp", ("mlp",), {"algorithm": "hogwild"}),
}
_OPTIMIZERS: dict[str, dict[str, Any]] = {"sgd": {}, "momentum": {"momentum": 0.9}, "adam": {"optimizer": "adam"}}
for _workload in ("mlp", "wide"):
    for _name, _options in _OPTIMIZERS.items():
        _plain = f"con-{_workload}-{_name}"
        CASES[_plain] = Case(_workload, (), _options | {"lr": 0.001})
        CASES[f"auto-{_workload}-{_name}"] = Case(_workload, (_plain,), CASES[_plain].options | {"algorithm": "auto"})


def ours(name: str, seconds: float) -> float:
    case = CASES[name]
    options = {"algorithm": "con", "workers": 2, "seconds": seconds, "lr": 0.01} | case.options
    if name == "synthetic-mlp":
        return rate_of(name, samples=50_000, **options)
    model, loss, data, batch_size, _ = build(case.workload)
    return rate_of(psgd.TorchProblem(model, loss, data), batch_size=batch_size, **options)


def rival(name: str, other: str, seconds: float) -> Trial | str:
    if other in CASES:
        return other
    case = CASES[name]
    trial = Trial(other.removesuffix(LAST), case.workload, seconds, channels_last=other.endswith(LAST))
    return dataclasses.replace(trial, adam=case.options.get("optimizer") == "adam")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    names, seconds = arguments.cases or list(CASES), arguments.seconds
    rivals = {name: {other: rival(name, other, seconds) for other in CASES[name].against} for name in names}
    measures: dict[Trial | str, Callable[[], float]] = {
        key: functools.partial(ours, key, seconds)
        if isinstance(key, str)
        else functools.partial(gradients_per_second, key)
        for name in names
        for key in (name, *rivals[name].values())
    }
    rates = medians(measures, arguments.rounds)
    rows = [
        (name, f"{rates[name]:,.1f}", other, f"{rates[key]:,.1f}", f"{rates[name] / rates[key]:.2f}")
        for name in names
        for other, key in rivals[name].items()
    ]
    print_table(("case", "psgd", "against", "its rate", "ratio"), rows)


if __name__ == "__main__":
    main()
