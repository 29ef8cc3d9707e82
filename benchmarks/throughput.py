"""Gradients applied per second by psgd and by its peers, with 2 workers.

    python benchmarks/throughput.py [CASE ...] [--seconds 4] [--rounds 3] [--compile on] [--against ddp hogwild]
    python benchmarks/throughput.py --device cuda [--workers 2]

psgd's figure includes its warm-up, but not compiling, and the peers' include neither. On GPUs, DDP is the only peer.
"""

import argparse
import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

from peers import Trial, gradients_per_second
from timing import medians, print_table, rate_of, seconds
from workloads import build

import psgd

RIVALS = ("rpc", "ddp", "hogwild", "ceiling")
LAST = " channels-last"


class Case(NamedTuple):
    workload: str
    against: tuple[str, ...]  # peers, or other cases
    options: dict[str, Any] = {}  # noqa: RUF012


_TABLES = {"optimizer": "adagrad"}
CASES = {
    "mlp": Case("mlp", RIVALS),
    "own-loss": Case("own_loss", RIVALS),
    "skips": Case("skips", RIVALS),
    "vae": Case("vae", RIVALS),
    "separable": Case("separable", (*RIVALS, "hogwild" + LAST)),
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
        CASES[_plain] = Case(_workload, (), _options | {"lr": 0.001, "algorithm": "con"})
        CASES[f"auto-{_workload}-{_name}"] = Case(_workload, (_plain,), CASES[_plain].options | {"algorithm": "auto"})


ON_GPUS = ("transformer", "lstm", "wide", "resnet")


def ours(name: str, **given: Any) -> float:
    case = CASES[name]
    options = {"lr": 0.01} | given | case.options
    if name == "synthetic-mlp":
        return rate_of(name, samples=50_000, **options)
    model, loss, data, batch_size, _ = build(case.workload)
    return rate_of(psgd.TorchProblem(model, loss, data), batch_size=batch_size, **options)


def seconds_to_compile(name: str, **given: Any) -> list[float]:
    """What `--compile on` adds to a run of one update: with an empty cache, and then with a full one."""
    given |= {"seconds": None, "updates": 1}
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache):
        plain, *compiling = (seconds(ours, name, **given | {"compile": way}) for way in ("off", "on", "on"))
    return [each - plain for each in compiling]


def rival(name: str, other: str, given: argparse.Namespace) -> Trial | str:
    if other in CASES:
        return other
    case = CASES[name]
    return Trial(
        other.removesuffix(LAST), case.workload, given.seconds, given.workers, channels_last=other.endswith(LAST),
        adam=case.options.get("optimizer") == "adam", device=given.device,
    )  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--compile", choices=("on", "off"), default="on")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--pipeline", choices=("auto", "on"), default="auto")
    parser.add_argument("--against", nargs="+", metavar="PEER", help="only these")
    parser.add_argument("--compile-times", action="store_true", help="measure those, and no rates")
    given = parser.parse_args()
    on_gpus = given.device == "cuda"
    names, wanted = given.cases or list(ON_GPUS if on_gpus else CASES), ["ddp"] if on_gpus else given.against
    options = {key: getattr(given, key) for key in ("seconds", "workers", "compile", "device", "pipeline")}
    if given.compile_times:
        times = [(name, *(f"{each:.1f}" for each in seconds_to_compile(name, **options))) for name in names]
        return print_table(("case", "seconds to compile", "from the cache"), times)
    rivals = {
        name: {other: rival(name, other, given) for other in CASES[name].against if not wanted or other in wanted}
        for name in names
    }
    measures: dict[Trial | str, Callable[[], float]] = {
        key: functools.partial(ours, key, **options)
        if isinstance(key, str)
        else functools.partial(gradients_per_second, key)
        for name in names
        for key in (name, *rivals[name].values())
    }
    rates = medians(measures, given.rounds)
    rows = [
        (name, f"{rates[name]:,.1f}", other, f"{rates[key]:,.1f}", f"{rates[name] / rates[key]:.2f}")
        for name in names
        for other, key in rivals[name].items()
    ]
    print_table(("case", "psgd", "against", "its rate", "ratio"), rows)


if __name__ == "__main__":
    main()
