"""The columns that a user's problem or rule adds to metrics.csv."""

from collections.abc import Mapping
from typing import Any

from psgd.errors import InputError

_RESERVED = ("version", "epoch", "seconds", "lr", "loss", "grad_norm", "status", "updates", "workers", "worsened")


def checked_metrics(source: str, metrics: Any) -> dict[str, float]:
    """`metrics` is what the user's method `source` returned."""
    if not isinstance(metrics, Mapping):
        raise InputError(f"{source} must return a dict of numbers by name, not {type(metrics).__name__}")
    checked = {}
    for name, value in metrics.items():
        # A spreadsheet would run a column name that starts with a sign as a formula.
        if not (isinstance(name, str) and name[:1].isalnum()) or name in _RESERVED:
            raise InputError(
                f"a metric cannot be named {name!r}: start with a letter, and avoid {', '.join(_RESERVED)}"
            )
        try:
            checked[name] = float(value)
        except (TypeError, ValueError):
            raise InputError(f"the metric {name!r} must be one number, not {type(value).__name__}") from None
    return checked
