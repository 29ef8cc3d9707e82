"""The `psgd` command: parse, run a subcommand, and turn its error into one message and an exit status."""

import argparse
import importlib
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from psgd.console import say
from psgd.errors import InputError, PsgdError, unknown
from psgd.host.launch_environment import launched_rank
from psgd.version import VERSION

COMMANDS = ("train", "replay", "sweep", "report", "theory")
_SECONDS_FOR_RANK_0 = 1.5


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """A subcommand refuses a stray word itself, since only it knows the nearest flag."""
        arguments, rest = super().parse_known_args(args, namespace)
        if rest and rest[0].startswith("--"):
            raise unknown("option", rest[0].partition("=")[0], self._option_string_actions)
        if rest:
            self.error(f"unexpected argument {rest[0]!r}")
        return arguments, rest

    def print_help(self, file: Any = None) -> None:
        if launched_rank() == 0:
            super().print_help(file)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="psgd", description="Asynchronous SGD on MPI, under a guaranteed delay bound.")
    parser.add_argument("--version", action="version", version=f"psgd {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        importlib.import_module(f"psgd.cli.{name}").add_parser(commands)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    """Exit status: 0 for success, 2 for bad input, 130 when interrupted, and 1 for any other bad end."""
    try:
        arguments = vars(_parser().parse_args(words))
        arguments.pop("command")(**arguments)
    except (PsgdError, KeyboardInterrupt) as error:
        status = 2 if isinstance(error, InputError) else 1 if isinstance(error, PsgdError) else 130
        if launched_rank() == 0:
            say(f"psgd: {str(error) or 'interrupted'}", sys.stderr)
        elif not getattr(error, "on_every_rank", False):
            time.sleep(_SECONDS_FOR_RANK_0)  # a launcher may kill all ranks when the first one exits
        if process := sys.modules.get("psgd.runtimes.mpi.process"):
            process.PROCESS.exit_status = status
        return status
    return 0
