"""A run's options as command-line flags."""

import argparse
from collections.abc import Iterable
from typing import Any

from psgd.options.declared import FIELDS, flag_name
from psgd.problems import BUILT_IN

PROBLEM_HELP = f"{', '.join(BUILT_IN)}, or your own as FILE.py:NAME or module:NAME"


def add_options(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Values stay text: `psgd.options.declared` reads them, just as it reads Python's."""
    groups: dict[str, Any] = {}
    for name in names:
        field = FIELDS[name]
        group, about = field.metadata["group"], field.metadata["about"]
        if group == "python":
            continue
        if group not in groups:
            groups[group] = parser.add_argument_group(group)
        if field.default is False:
            groups[group].add_argument(flag_name(name), action="store_true", help=about)
            continue
        groups[group].add_argument(
            flag_name(name),
            action="append" if name == "rule_arg" else "store",
            metavar=field.metadata["metavar"],
            help=about + ("" if field.default is None else f" (default: {field.default})"),
        )
