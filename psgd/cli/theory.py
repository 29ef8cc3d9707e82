"""`psgd theory`."""

import json
from typing import Any

from psgd.cli.options import PROBLEM_HELP, add_options
from psgd.options.declared import FIELDS


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "theory",
        help="constants, admissible step sizes and bounds, for a problem or a run",
        usage="psgd theory PROBLEM [options] [--json]\n       psgd theory RUN [--json]",
        description="A problem takes the options of `psgd train`, and nothing is trained. "
        "A run brings its own, and also gets its measured quantities and fitted rates.",
    )
    parser.add_argument("subject", metavar="PROBLEM|RUN", help=f"a run folder, or {PROBLEM_HELP}")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON instead of text")
    parser.add_argument(
        "--problem", metavar="PROBLEM", help="a run's problem, unless it is built in; this runs its code"
    )
    add_options(parser, FIELDS)
    parser.set_defaults(command=run)


def run(subject: str, as_json: bool = False, **options: Any) -> None:
    from psgd.analysis.theory import theory
    from psgd.analysis.theory.text import theory_text

    findings = theory(subject, **options)
    print(json.dumps(findings, indent=2, allow_nan=False) if as_json else theory_text(findings))
