"""The findings of `psgd.theory` as plain text."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from psgd.options.declared import Options
from psgd.theorems.constants import MEANINGS

_LIMITS = {
    "async_theorem1": "asynchronous Theorem 1, at this delay",
    "async_theorem3": "asynchronous Theorem 3, at this delay, for one-coordinate writes",
    "stability": "a fixed delay of this size diverges from here on, at curvature L",
    "smg_cap": "SMG's cap, at batch size 1",
    "smg_theorem4": "SMG Theorem 4, at batch size 1",
}
_BEHIND_THE_LIMITS = ("smoothness", "coordinate_smoothness", "sample_smoothness", "growth_factor")


def theory_text(findings: Mapping[str, Any]) -> str:
    wanted = "smg" if _is_smg(findings["setting"]) else ""
    limits = [(_short(lr), _LIMITS[name]) for name, lr in findings["largest_lr"].items() if lr and wanted in name]
    estimated = any(findings["constants"][name]["estimated"] for name in _BEHIND_THE_LIMITS)
    sections = {
        findings["run"] or findings["problem"] or "The problem": list(_setting(findings["setting"])),
        "Constants": _table([_constant(name, constant) for name, constant in findings["constants"].items()]),
        "Largest admissible lr" + " (estimated)" * estimated: _table(limits),
        "Linear speedup": list(_speedup(findings)),
        "Theorems": list(_theorems(findings["theorems"])),
        "Measured": _table([(name, _short(value, "not finite")) for name, value in findings["measured"].items()]),
        "Rates": _table(_rates(findings)),
        "Notes": findings["notes"],
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def _setting(setting: Mapping[str, Any]) -> Iterator[str]:
    groups = (
        ("algorithm", "sampling", "batch_size", "beta" if _is_smg(setting) else "aggregate"),
        ("samples", "dimension", "updates", "max_delay"),
        ("lr", "lr_schedule"),
    )
    return (", ".join(f"{name} {_short(setting[name], 'none')}" for name in group) for group in groups)


def _constant(name: str, constant: Mapping[str, Any]) -> tuple[str, ...]:
    source = "" if constant["value"] is None else "estimated" if constant["estimated"] else "exact"
    return name, MEANINGS[name].symbol, _short(constant["value"], "unknown"), source, MEANINGS[name].about


def _speedup(findings: Mapping[str, Any]) -> Iterator[str]:
    if speedup := findings["linear_speedup"]:
        verdict, delay = findings["theorems"][speedup["theorem"]], speedup["largest_delay"]
        kept = "does not promise it, even without delay," if delay is None else f"keeps it up to a delay of {delay:,}"
        updates, estimated = findings["setting"]["updates"], " (estimated)" * verdict["estimated"]
        yield f"{verdict['title']} {kept} in {updates:,} updates{estimated}"
        if speedup["lr"] is not None:
            yield f"its lr, capped if need be, is {_short(speedup['lr'])}"


def _theorems(theorems: Mapping[str, Any]) -> Iterator[str]:
    """What fails for all of a paper's theorems is said once."""
    for paper, group in itertools.groupby(theorems.values(), lambda verdict: verdict["title"].split()[0]):
        verdicts = list(group)
        shared = [failure for failure in verdicts[0]["fails"] if all(failure in each["fails"] for each in verdicts)]
        if shared:
            yield f"{paper} theorems: none applies"
            yield from (f"  - {failure}" for failure in shared)
        for verdict in verdicts:
            own = [failure for failure in verdict["fails"] if failure not in shared]
            if own:
                yield f"{verdict['title']}: {'also fails because' if shared else 'does not apply'}"
                yield from (f"  - {failure}" for failure in own)
            elif not shared:
                yield from _holding(verdict)


def _holding(verdict: Mapping[str, Any]) -> Iterator[str]:
    yield f"{verdict['title']}: applies{' by estimated constants' * verdict['estimated']}; {verdict['says']}"
    if values := [f"{key} {_short(verdict[key])}" for key in ("bound", "measured") if verdict[key] is not None]:
        yield f"  {verdict['quantity']}: {', '.join(values)}"


def _rates(findings: Mapping[str, Any]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for quantity, rate in findings["rates"].items():
        slopes = ("-" if rate[key] is None else f"{rate[key]:.2f}" for key in ("fitted", "predicted"))
        rows.append((quantity, *slopes, findings["theorems"][rate["theorem"]]["title"] if rate["theorem"] else ""))
    return [("", "fitted", "predicted", ""), *rows] if rows else []


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _short(value: Any, absent: str = "") -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
    return absent if value is None else value


def _is_smg(setting: Mapping[str, Any]) -> bool:
    return Options(algorithm=setting["algorithm"]).shuffling_momentum
