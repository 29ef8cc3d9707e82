"""`psgd replay`."""

from typing import Any

from psgd.cli.options import add_options


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("replay", help="recompute a run from its ledger, and compare the weights")
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--rtol", metavar="X", help="accept this relative difference (default: equal bits)")
    parser.add_argument("--problem", metavar="PROBLEM", help="the problem, if its file has moved or it had no name")
    parser.add_argument("--rule", metavar="FILE.py:NAME", help="the rule, likewise")
    add_options(parser, ("data", "test_data"))
    parser.set_defaults(command=run)


def run(**arguments: Any) -> None:
    from psgd.training.replaying import replay

    replayed = replay(**arguments)
    verdict = "bit for bit" if replayed.identical else f"to a relative difference of {replayed.difference:.3g}"
    print(f"replayed {replayed.updates:,} updates: the weights match {verdict}")
