"""What each subcommand does. The package's names load on first use, which keeps `psgd --help` quick."""

import functools
import json
import sys
import tomllib
from pathlib import Path
from typing import Any

import psgd
from psgd.console import say
from psgd.errors import InputError, RunFailed
from psgd.options.parsing import literal


def train(**arguments: Any) -> None:
    psgd.train(**arguments)


def replay(**arguments: Any) -> None:
    replayed = psgd.replay(**arguments)
    verdict = "bit for bit" if replayed.identical else f"to a relative difference of {replayed.difference:.3g}"
    print(f"replayed {replayed.updates:,} updates: the weights match {verdict}")


def sweep(file: str, assignments: tuple[str, ...] = (), report: bool = False, **arguments: Any) -> None:
    ended = psgd.sweep(Path(file), **_overrides(assignments) | arguments)
    tell = functools.partial(say, stream=None if arguments.get("quiet") else sys.stdout)
    tell(f"{len(ended)} cell{'s' * (len(ended) > 1)}: {ended.tally}\nresults in {ended.folder.results}")
    if report:
        tell(f"report in {psgd.report(ended)}")
    if ended.target and len(table := ended.speedups()):  # last, since a target that nothing measures is refused
        from psgd.analysis.sweeps.speedups import for_reading

        tell(f"to reach {ended.target}:\n{for_reading(table).to_string(index=False)}")
    if failed := [cell for cell in ended.cells if cell.status == "failed"]:
        first = failed[0]
        raise RunFailed(f"{len(failed)} of {len(ended)} cells failed; {first.folder}: {first.summary.get('reason')}")


def status(run: str, as_json: bool = False) -> None:
    from psgd.runs.status import status, status_text

    print(json.dumps(status(run), indent=2, allow_nan=False) if as_json else status_text(status(run)))


def report(**arguments: Any) -> None:
    print(f"report in {psgd.report(**arguments)}")


def theory(subject: str, as_json: bool = False, **options: Any) -> None:
    from psgd.analysis.theory.text import theory_text

    findings = psgd.theory(subject, **options)
    print(json.dumps(findings, indent=2, allow_nan=False) if as_json else theory_text(findings))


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
