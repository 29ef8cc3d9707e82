"""`psgd report`."""

from typing import Any


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("report", help="write report.html and its figures into a run's or a sweep's folder")
    parser.add_argument("subject", metavar="RUN_OR_SWEEP", help="the folder")
    parser.add_argument("--target", metavar="METRIC=X", help="what a sweep's speedups race to, such as loss=0.1")
    parser.add_argument(
        "--problem", metavar="PROBLEM",
        help="the problem that was trained, for bounds and stability limits, unless it is built in; this runs its code",
    )  # fmt: skip
    parser.set_defaults(command=run)


def run(**arguments: Any) -> None:
    from psgd.analysis.reports.reporting import report

    print(f"report in {report(**arguments)}")
