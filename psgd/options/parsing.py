"""Readers of one option's value. Each takes a Python value or its command-line text."""

import inspect
import math
import numbers
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from psgd.errors import InputError, unknown

Reader = Callable[[Any], Any]


class Expected(Exception):
    """Says what a value should have been; the caller adds the option's name."""


def checked(flag: str, reader: Reader, value: Any) -> Any:
    """What `reader` makes of the value of the option `flag`, or the error that names it."""
    try:
        return reader(value)
    except Expected as expected:
        raise InputError(f"{flag} must be {expected}, not {value!r}") from None


def _number(value: Any) -> float:
    """`value` as a number, or NaN, which fails every range check."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return math.nan
    if isinstance(value, numbers.Integral) or re.fullmatch(r"-?\d+", str(value)):
        return int(value)  # type: ignore[arg-type]
    try:
        return float(value)
    except ValueError:
        return math.nan


def whole(least: int, most: int = 2**63 - 1) -> Reader:
    def read(value: Any) -> int:
        number = _number(value)
        if number > most:
            raise Expected(f"at most {most:,}")
        if not (number >= least and number == int(number)):
            raise Expected(f"a whole number of at least {least}")
        return int(number)

    return read


def real(wanted: str, allowed: Callable[[float], bool]) -> Reader:
    def read(value: Any) -> float:
        number = _number(value)
        if not (abs(number) <= sys.float_info.max and allowed(number)):  # a whole number can be larger
            raise Expected(wanted)
        return float(number)

    return read


positive = real("a positive number", lambda number: number > 0)
not_negative = real("a number of at least 0", lambda number: number >= 0)
fraction = real("at least 0 and below 1", lambda number: 0 <= number < 1)


def one_of(*choices: str) -> Reader:
    def read(value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise Expected(f"one of {', '.join(choices)}")
        return value

    return read


def word_or(reader: Reader, **words: Any) -> Reader:
    """Reads each of `words` as its meaning, and anything else with `reader`."""

    def read(value: Any) -> Any:
        if isinstance(value, str) and value.lower() in words:
            return words[value.lower()]
        try:
            return reader(value)
        except Expected as expected:
            raise Expected(f"{expected}, or {' or '.join(words)}") from None

    return read


def instance(kinds: Any, wanted: str) -> Reader:
    def read(value: Any) -> Any:
        if not isinstance(value, kinds):
            raise Expected(wanted)
        return value

    return read


flag = instance(bool, "true or false")
text = instance(str, "text")
function = instance(Callable, "a function")


def path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in os.fsdecode(value):
        raise Expected("a path")
    return os.path.abspath(os.path.expanduser(value))


def listed(value: Any) -> str:
    """A spec, a number or a list of numbers, as command-line text."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    return ",".join(str(item) for item in value) if hasattr(value, "__iter__") else str(value)


def literal(word: str) -> Any:
    """A number, `true` or `false` as such, and any other word as itself."""
    number = _number(word)
    return {"true": True, "false": False}.get(word.lower(), word) if math.isnan(number) else number


def keywords(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        # NumPy's scalars, as a grid of values gives them, would be recorded as objects that no replay can rebuild.
        return {key: item.item() if getattr(item, "ndim", None) == 0 else item for key, item in value.items()}
    pairs = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(pair, str) and "=" in pair for pair in pairs):
        raise Expected("KEY=VALUE")
    return {key: literal(word) for key, word in (pair.split("=", 1) for pair in pairs)}


class Span(NamedTuple):
    length: float
    unit: str  # updates, epochs or seconds


def parse_span(spec: str) -> Span:
    if spec == "never":
        return Span(math.inf, "updates")
    units = {"": "updates", "update": "updates", "epoch": "epochs", "s": "seconds", "second": "seconds"}
    match = re.fullmatch(r"([\d.e+-]*\d)?\s*(update|epoch|second|s|)s?", spec)
    if match and any(match.groups()):
        length, unit = _number(match[1] or 1), units[match[2]]
        if length > 0 and (unit != "updates" or length % 1 == 0):
            return Span(length, unit)
    raise Expected("a number of updates (500), of epochs (2epochs) or of seconds (30s), or never")


def span(value: Any) -> str:
    parse_span(str(value))
    return str(value)


class Goal(NamedTuple):
    metric: str
    sign: int  # 1 if less is better, and else -1


_OWN_METRICS = {"loss": "min", "test_loss": "min", "grad_norm": "min", "test_accuracy": "max"}


def parse_goal(spec: str) -> Goal:
    way, _, metric = (f"{_OWN_METRICS[spec]}:{spec}" if spec in _OWN_METRICS else spec).partition(":")
    if way not in ("min", "max") or not metric:
        raise Expected(f"{', '.join(_OWN_METRICS)}, or min:NAME or max:NAME for another metric")
    return Goal(metric, 1 if way == "min" else -1)


def goal(value: Any) -> str:
    parse_goal(text(value))
    return value


class Link(NamedTuple):
    rate: float  # bytes a second, each way
    latency: float  # seconds, one way


def parse_link(spec: str) -> Link:
    """The units are those of tc."""
    number = r"\s*(\d+\.?\d*(?:e-?\d+)?)\s*"
    match = re.fullmatch(rf"{number}([kmgt]?)bit(?:/s)?\s*(?:,{number}([mu]?)s\s*)?", spec.lower())
    if match:
        rate = float(match[1]) * 1000 ** "kmgt".find(match[2] or "-") * 1000 / 8
        latency = float(match[3] or 0) * {"m": 1e-3, "u": 1e-6}.get(match[4], 1)
        if 0 < rate < math.inf and latency < math.inf:
            return Link(rate, latency)
    raise Expected("a rate in kbit, mbit or gbit, with any latency after it, such as 200mbit or 1gbit,5ms")


def link(value: Any) -> str:
    parse_link(spec := listed(value))
    return spec


def build_from_spec[Built](kind: str, spec: str, table: Mapping[str, Callable[..., Built]], *context: Any) -> Built:
    """Call what `table` lists under `NAME:1,KEY=2` as `table[NAME](*context, 1, KEY=2)`."""
    name, _, rest = spec.partition(":")
    if name not in table:
        raise unknown(kind, name, table)
    signature = inspect.signature(table[name])
    words = [word.strip() for word in rest.split(",")] if rest else []
    positional = [literal(word) for word in words if "=" not in word]
    named = keywords([word for word in words if "=" in word])
    try:
        signature.bind(*context, *positional, **named)
        for number in (*positional, *named.values()):
            not_negative(number)
        return table[name](*context, *positional, **named)
    except Expected as expected:
        raise InputError(f"{kind} {spec!r}: expected {expected}") from None
    except TypeError:
        usage = ",".join(key.upper() for key in list(signature.parameters)[len(context) :])
        raise InputError(f"{kind} {spec!r}: write it as {name}{':' * bool(usage)}{usage}") from None
