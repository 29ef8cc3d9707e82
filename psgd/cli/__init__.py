"""The `psgd` command: parse, run a subcommand, and turn its error into one message and an exit status."""

import argparse
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from psgd.cli import commands
from psgd.console import say
from psgd.errors import InputError, PsgdError, unknown
from psgd.host.launch_environment import launched_rank
from psgd.options.declared import FIELDS, flag_name
from psgd.problems import BUILT_IN
from psgd.version import VERSION

_PROBLEM_HELP = f"{', '.join(BUILT_IN)}, or your own as FILE.py:NAME or module:NAME"
_SECONDS_FOR_RANK_0 = 1.5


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
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for add in (_add_train, _add_status, _add_replay, _add_sweep, _add_report, _add_theory):
        add(subparsers)
    return parser


def _add_train(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "train",
        help="train one problem",
        usage="psgd train PROBLEM [options]",
        description="Under mpiexec or srun, use the ranks given; otherwise start them. "
        "A problem may bring its own defaults, and most bring a batch size, a step size and a length.",
    )
    parser.add_argument("problem", metavar="PROBLEM", help=_PROBLEM_HELP)
    _add_options(parser, FIELDS)
    parser.set_defaults(command=commands.train)


def _add_status(subparsers: Any) -> None:
    parser = subparsers.add_parser("status", help="a run's progress, and each worker's rate and silence, as it goes")
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON instead of text")
    parser.set_defaults(command=commands.status)


def _add_replay(subparsers: Any) -> None:
    parser = subparsers.add_parser("replay", help="recompute a run from its ledger, and compare the weights")
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--rtol", metavar="X", help="accept this relative difference (default: equal bits)")
    parser.add_argument("--problem", metavar="PROBLEM", help="the problem, if its file has moved or it had no name")
    parser.add_argument("--rule", metavar="FILE.py:NAME", help="the rule, likewise")
    _add_options(parser, ("data", "test_data"))
    parser.set_defaults(command=commands.replay)


def _add_sweep(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "sweep",
        help="run a grid of runs, with one row each in results.csv",
        description="Run again, it skips the cells that have a result, unless their options, code or data changed.",
    )
    parser.add_argument("file", metavar="FILE.toml", help="train's options, a [grid], and any [[variant]] tables")
    parser.add_argument("--out", metavar="DIR", required=True, help="the sweep's folder")
    parser.add_argument(
        "--set", metavar="KEY=VALUE", action="append", dest="assignments",
        help="replace a key of the file, as in data=mnist, 'grid.seed=[0,1]' or speedup.loss=0.1; may be repeated",
    )  # fmt: skip
    parser.add_argument("--processes", metavar="n", help="simulated cells at once (default: one for each core)")
    parser.add_argument("--report", action="store_true", help="then write DIR/report.html")
    parser.add_argument("--quiet", action="store_true", help="no progress bar and no closing summary")
    parser.set_defaults(command=commands.sweep)


def _add_report(subparsers: Any) -> None:
    parser = subparsers.add_parser("report", help="write report.html and its figures into a run's or a sweep's folder")
    parser.add_argument("subject", metavar="RUN_OR_SWEEP", help="the folder")
    parser.add_argument("--target", metavar="METRIC=X", help="what a sweep's speedups race to, such as loss=0.1")
    parser.add_argument(
        "--problem", metavar="PROBLEM",
        help="the problem that was trained, for bounds and stability limits, unless it is built in; this runs its code",
    )  # fmt: skip
    parser.set_defaults(command=commands.report)


def _add_theory(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "theory",
        help="constants, admissible step sizes and bounds, for a problem or a run",
        usage="psgd theory PROBLEM [options] [--json]\n       psgd theory RUN [--json]",
        description="A problem takes the options of `psgd train`, and nothing is trained. "
        "A run brings its own, and also gets its measured quantities and fitted rates.",
    )
    parser.add_argument("subject", metavar="PROBLEM|RUN", help=f"a run folder, or {_PROBLEM_HELP}")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON instead of text")
    parser.add_argument(
        "--problem", metavar="PROBLEM", help="a run's problem, unless it is built in; this runs its code"
    )
    _add_options(parser, FIELDS)
    parser.set_defaults(command=commands.theory)


def _add_options(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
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
