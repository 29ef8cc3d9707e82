"""`psgd sweep`."""

import functools
import sys
import tomllib
from pathlib import Path
from typing import Any

from psgd.console import say
from psgd.errors import InputError, RunFailed
from psgd.options.parsing import literal


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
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
    parser.set_defaults(command=run)


def run(file: str, assignments: tuple[str, ...] = (), report: bool = False, **arguments: Any) -> None:
    from psgd.analysis.sweeps.running import sweep

    ended = sweep(Path(file), **_overrides(assignments) | arguments)
    tell = functools.partial(say, stream=None if arguments.get("quiet") else sys.stdout)
    tell(f"{len(ended)} cell{'s' * (len(ended) > 1)}: {ended.tally}\nresults in {ended.folder.results}")
    if report:
        from psgd.analysis.reports.reporting import report as write_report

        tell(f"report in {write_report(ended)}")
    if ended.target and len(table := ended.speedups()):  # last, since a target that nothing measures is refused
        from psgd.analysis.speedups import for_reading

        tell(f"to reach {ended.target}:\n{for_reading(table).to_string(index=False)}")
    if failed := [cell for cell in ended.cells if cell.status == "failed"]:
        first = failed[0]
        raise RunFailed(f"{len(failed)} of {len(ended)} cells failed; {first.folder}: {first.summary.get('reason')}")


def _overrides(assignments: tuple[str, ...]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, word = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set must be KEY=VALUE, not {assignment!r}")
        if key in ("out", "processes"):
            raise InputError(f"--set {key} is no key of a sweep file; give --{key}")
        try:
            value = tomllib.loads(f"value = {word}")["value"] if word.startswith(tuple("[{\"'")) else literal(word)
        except tomllib.TOMLDecodeError:
            raise InputError(f'--set {assignment}: write the value as in TOML, such as [1, 2] or ["rr"]') from None
        table, dot, inner = key.partition(".")
        if dot and not isinstance(overrides.setdefault(table, {}), dict):
            raise InputError(f"--set {assignment}: {table} already has a value")
        overrides[table] = overrides[table] | {inner: value} if dot else value
    return overrides
