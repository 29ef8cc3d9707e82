"""Where a run's workers spent their time, and which options would win back the largest part that was lost."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from psgd.options.declared import Options

USES = {
    "computing": "computing",
    "evaluating": "evaluating",
    "link": "the link",
    "server": "the server",
    "bound": "the bound",
}
_WORTH_ADVICE = 0.15  # of the time
_SHORTEST_RUN = 1.0  # seconds; a shorter one is mostly warm-up
_BITS = {"exact": 32, "bfloat16": 16, "int8": 8.125, "int4": 4.125}  # for a float32
_LARGE_RESULT = 1 << 14  # bytes; a smaller one's time is latency, which no codec shortens


class TimeUse(NamedTuple):
    shares: dict[str, float]  # by what `USES` calls them
    advice: str  # options, or nothing

    def sentence(self) -> str:
        parts = ", ".join(f"{use} {share:.0%}" for use, share in self.shares.items() if share >= 0.005)
        return parts + f"; try {self.advice}" * bool(self.advice)


def time_use(summary: Mapping[str, Any], options: Options) -> TimeUse | None:
    """None for a run that kept no such count."""
    seconds = {use: summary.get(f"{use}_seconds") or 0.0 for use in USES}
    if not seconds["computing"]:
        return None
    total, worst = sum(seconds.values()), max(USES.keys() - {"computing"}, key=lambda use: (seconds[use], use))
    is_worth_it = seconds[worst] >= _WORTH_ADVICE * total and summary["train_seconds"] >= _SHORTEST_RUN
    advice = _advice(worst, summary, options, 1 + seconds[worst] / seconds["computing"]) if is_worth_it else ""
    return TimeUse({USES[use]: part / total for use, part in seconds.items()}, advice)


def _advice(cause: str, summary: Mapping[str, Any], options: Options, slowdown: float) -> str:
    if cause == "evaluating":
        return "a longer --eval-every, or a smaller --eval-samples"
    if cause == "bound":
        if options.synchronous or options.row.fence == "epoch":
            return "--algorithm auto, which does not wait for the slowest worker"
        return "a larger --max-delay" + ", or --on-stale drop" * (
            options.on_stale == "wait" and options.partition == "shared"
        )
    flags = []
    can_pipeline = options.row.read == "copy" and not options.synchronous and not summary["jobs_pipelined"]
    if cause == "link" and can_pipeline and slowdown < 2:
        return "--pipeline on"
    is_large = summary["bytes_received"] > _LARGE_RESULT * summary["gradients_applied"] and not options.tables
    if cause == "server" and is_large and options.row.read == "copy" and options.row.rule == "optimizer":
        return f"--servers {2 * options.servers}"
    wire = "int4" if options.row.read == "copy" else "bfloat16"
    if cause == "link" and is_large and options.wire != wire and not options.local_epochs:
        flags.append(f"--wire {wire}")
        slowdown *= _BITS[wire] / _BITS[options.wire]
    if (
        slowdown > 1 + _WORTH_ADVICE
        and options.row.rule == "optimizer"
        and options.write == "all"
        and not options.tables
    ):
        flags.append(f"--local-steps {2 ** math.ceil(math.log2(options.local_steps * slowdown))}")
    return " ".join(flags) or "a larger --batch-size"
