"""The `psgd` command. Each subcommand imports what it needs when it runs, so that --help is quick."""

import argparse
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from psgd.config import FIELDS, flag_name
from psgd.errors import InputError, PsgdError, unknown
from psgd.problems import BUILT_IN
from psgd.runtimes.launch_environment import launched_rank
from psgd.version import VERSION

_SECONDS_FOR_RANK_0 = 1.5
_PROBLEM_HELP = f"{', '.join(BUILT_IN)}, or your own as FILE.py:NAME or module:NAME"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def _add_options(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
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
        default = "" if field.default is None else f" (default: {field.default})"
        action = "append" if name == "rule_arg" else "store"
        groups[group].add_argument(
            flag_name(name), action=action, metavar=field.metadata["metavar"], help=about + default
        )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="psgd", description="Asynchronous SGD on MPI, under a guaranteed delay bound.")
    parser.add_argument("--version", action="version", version=f"psgd {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser(
        "train",
        help="train one problem",
        usage="psgd train PROBLEM [options]",
        description="Under mpiexec or srun, use the ranks given; otherwise start them. "
        "A problem may bring its own defaults, and most bring a batch size, a step size and a length.",
    )
    train.add_argument("problem", metavar="PROBLEM", help=_PROBLEM_HELP)
    _add_options(train, FIELDS)
    train.set_defaults(command=_train)

    replay = commands.add_parser("replay", help="recompute a run from its ledger, and compare the weights")
    replay.add_argument("run", metavar="RUN", help="a run folder")
    replay.add_argument("--rtol", metavar="X", help="accept this relative difference (default: equal bits)")
    replay.add_argument("--problem", metavar="PROBLEM", help="the problem, if its file has moved or it had no name")
    replay.add_argument("--rule", metavar="FILE.py:NAME", help="the rule, likewise")
    _add_options(replay, ("data", "test_data"))
    replay.set_defaults(command=_replay)
    return parser


def _train(**arguments: Any) -> None:
    from psgd.training import train

    train(**arguments)


def _replay(**arguments: Any) -> None:
    from psgd.replaying import replay

    replayed = replay(**arguments)
    verdict = "bit for bit" if replayed.identical else f"to a relative difference of {replayed.difference:.3g}"
    print(f"replayed {replayed.updates:,} updates: the weights match {verdict}")


def _parse(words: Sequence[str] | None) -> dict[str, Any]:
    arguments, rest = _parser().parse_known_args(words)
    if rest and rest[0].startswith("--") and arguments.command is _train:
        flags = [flag for flag in map(flag_name, FIELDS) if flag.startswith("--")]
        raise unknown("option", rest[0].partition("=")[0], flags)
    if rest:
        raise InputError(f"unexpected argument {rest[0]!r}")
    return vars(arguments)


def main(words: Sequence[str] | None = None) -> int:
    """Exit status: 0 for success, 2 for bad input, 130 when interrupted, and 1 for any other bad end."""
    try:
        arguments = _parse(words)
        arguments.pop("command")(**arguments)
    except (PsgdError, KeyboardInterrupt) as error:
        status = 2 if isinstance(error, InputError) else 1 if isinstance(error, PsgdError) else 130
        if launched_rank() == 0:
            print(f"psgd: {str(error) or 'interrupted'}", file=sys.stderr, flush=True)
        elif not getattr(error, "on_every_rank", False):
            time.sleep(_SECONDS_FOR_RANK_0)  # a launcher may kill all ranks when the first one exits
        if process := sys.modules.get("psgd.runtimes.mpi.process"):
            process.PROCESS.exit_status = status
        return status
    return 0
