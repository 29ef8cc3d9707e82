"""`psgd train`."""

from typing import Any

from psgd.cli.options import PROBLEM_HELP, add_options
from psgd.options.declared import FIELDS


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train one problem",
        usage="psgd train PROBLEM [options]",
        description="Under mpiexec or srun, use the ranks given; otherwise start them. "
        "A problem may bring its own defaults, and most bring a batch size, a step size and a length.",
    )
    parser.add_argument("problem", metavar="PROBLEM", help=PROBLEM_HELP)
    add_options(parser, FIELDS)
    parser.set_defaults(command=run)


def run(**arguments: Any) -> None:
    from psgd.training.train import train

    train(**arguments)
