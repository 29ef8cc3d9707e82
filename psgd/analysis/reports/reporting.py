"""`psgd.report`: a run or a sweep in, one self-contained page out."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from psgd.analysis.reports.curves import loss_picture
from psgd.analysis.reports.delay_map import delay_map_pictures
from psgd.analysis.reports.figure import Picture, kind_of, styled
from psgd.analysis.reports.run_figures import run_pictures
from psgd.analysis.reports.shuffling_figure import shuffling_pictures
from psgd.analysis.reports.speedup_figure import speedup_pictures
from psgd.analysis.sweeps.cell_results import SETTLED, WORSENED, outcome_of
from psgd.analysis.sweeps.cells import varied_keys
from psgd.analysis.sweeps.folder import SweepFolder, write_table
from psgd.analysis.sweeps.results import Sweep, load_sweep
from psgd.analysis.sweeps.settings import settings_of
from psgd.analysis.sweeps.speedups import Unmeasured, common_target, for_reading, speedup_table
from psgd.analysis.sweeps.targets import Target, read_target
from psgd.analysis.theory.guides import Rebuilder
from psgd.console import say
from psgd.core.coordinator import FAILED, FINISHED
from psgd.errors import InputError
from psgd.problems import BUILT_IN
from psgd.problems.loading import absolute
from psgd.runs.files import replacing
from psgd.runs.folder import RunFolder
from psgd.runs.run import RUNNING, Run, load_run
from psgd.version import VERSION

_MOST_ROWS, _MOST_WARNINGS = 500, 5
_SPEEDUPS = "speedups.csv"
_OCCASIONAL_FIGURES = {"loss", "time", "theory", "delay-map", "shuffling", "speedup"}
_CELL_METRICS = ["updates", "train_seconds", "mean_delay", "max_delay_seen", "loss", "grad_norm", "test_accuracy"]


class Table(NamedTuple):
    title: str
    caption: str
    rows: pd.DataFrame
    folded: bool = False


class Page(NamedTuple):
    title: str
    subtitle: str
    facts: Mapping[str, Any]
    warnings: list[str]
    parts: list[Picture | Table]


def report(
    subject: Run | Sweep | str | os.PathLike[str],
    target: Mapping[str, float] | str | None = None,
    *,
    problem: Any = None,
) -> Path:
    """Write report.html and figures/*.pdf into a run's or a sweep's folder, and return the page's path.

    `target`, such as `{"loss": 0.1}`, is what a sweep's speedups race to, in place of its own.
    No code that the folder names is run. Bounds and stability limits need the `problem`, unless it is built in
    or `subject` is what `psgd.sweep` returned for a problem given by name.
    """
    subject = subject if isinstance(subject, Run | Sweep) else _load(subject)
    if target is not None and isinstance(subject, Run):
        raise InputError(f"--target is for a sweep's speedups, and {subject.path} is a single run")
    chosen = None if target is None else read_target(target)
    rebuilder = Rebuilder(_problems_for(subject, problem), insists=problem is not None)
    try:
        with styled():
            page = (
                _run_page(subject, rebuilder) if isinstance(subject, Run) else _sweep_page(subject, chosen, rebuilder)
            )
            page.warnings.extend(rebuilder.left_out)
            path = _write(page, subject.path)
    except OSError as error:
        raise InputError(f"the report cannot be written into {subject.path}: {error.strerror or error}") from None
    for line in rebuilder.left_out:
        say(line, sys.stderr)
    return path


def _problems_for(subject: Run | Sweep, problem: Any) -> Mapping[Path, Any]:
    """The problems that the caller has named, by run folder."""
    if isinstance(subject, Run):
        return {subject.path: problem}
    if problem is None:
        return subject.problems
    names = {cell.given["problem"] for cell in subject.cells}
    meant = names - BUILT_IN.keys() or names
    if len(meant) > 1:  # two problems may differ in their code alone, which no fingerprint shows
        name = absolute(problem) if isinstance(problem, str) else ""
        moved = {known for known in meant if os.path.basename(known) == os.path.basename(name)}
        meant = {name} & names or moved
        if len(meant) != 1:
            raise InputError(f"the sweep has several problems, and --problem must name one of {sorted(names)}")
    given = {cell.run.path: problem for cell in subject.cells if cell.run and cell.given["problem"] in meant}
    return {**subject.problems, **given}


def _load(path: str | os.PathLike[str]) -> Run | Sweep:
    if SweepFolder(path).index.exists():
        return load_sweep(path)
    if RunFolder(path).holds_run:
        return load_run(path)
    fault = "holds neither a run nor a sweep" if RunFolder(path).path.is_dir() else "is not a folder"
    raise InputError(f"{path} {fault}; give the --out of `psgd train` or `psgd sweep`")


def _run_page(run: Run, rebuilder: Rebuilder) -> Page:
    options, summary = run.config["options"], run.summary
    outcome, warnings = outcome_of(summary), []
    if run.status == RUNNING:
        warnings.append("This run has not ended, or was killed. The figures show what it has written so far.")
    elif outcome != FINISHED:
        status = f"Status {run.status}" + f", but {WORSENED}" * (outcome == WORSENED)
        warnings.append(": ".join(filter(None, [status, summary.get("reason")])))
    hidden = (WORSENED, "reason", "workers", "ledger_checksum")
    facts = {name: value for name, value in summary.items() if name not in hidden and value is not None}
    facts["status"] = outcome
    parts: list[Picture | Table] = [*run_pictures(run, rebuilder)]
    if "workers" in summary:
        parts.append(Table("Each worker", "", pd.DataFrame(summary["workers"]), folded=True))
    parts.append(_options_table(options | run.config["libraries"]))
    workers = f"{options['workers']:,} worker{'s' * (options['workers'] > 1)}"
    subtitle = f"{options['algorithm']} on {workers}, {kind_of(run)}, in {run.path.name}"
    return Page(os.path.basename(run.config["problem"] or "A run"), subtitle, facts, warnings, parts)


def _sweep_page(sweep: Sweep, target: Target | None, rebuilder: Rebuilder) -> Page:
    settings, parts, warnings = settings_of(sweep.cells), list[Picture | Table](), []
    if settings:
        parts += [loss_picture(settings), *delay_map_pictures(settings, rebuilder), *shuffling_pictures(settings)]
        try:
            parts += _speedup_parts(sweep, target or sweep.target)
        except Unmeasured as error:
            if target:
                raise
            warnings.append(f"There are no speedups: {error}.")
    if not any(isinstance(part, Table) for part in parts):
        (sweep.path / _SPEEDUPS).unlink(missing_ok=True)
    varied = varied_keys([cell.given for cell in sweep.cells])
    parts.append(_cells_table(sweep))
    parts.append(_options_table({key: value for key, value in sweep.cells[0].given.items() if key not in varied}))
    absent = [cell for cell in sweep.cells if cell.status not in SETTLED]
    warnings += [f"{len(absent)} of {len(sweep)} cells have no result, and are in no figure."] * bool(absent)
    failures = {cell.short_reason: cell for cell in absent if cell.status == FAILED}
    warnings += [f"{cell.folder} failed: {reason}" for reason, cell in failures.items()][:_MOST_WARNINGS]
    kinds = sorted({kind_of(run) for run in sweep.runs if run})
    problems = dict.fromkeys(os.path.basename(cell.given["problem"]) for cell in sweep.cells)
    subtitle = ", ".join([f"a sweep of {len(sweep):,} cells", *kinds, f"in {sweep.path.name}"])
    return Page(", ".join(problems), subtitle, sweep.outcomes, warnings, parts)


def _speedup_parts(sweep: Sweep, given: Target | None) -> list[Picture | Table]:
    target = given or common_target(sweep.cells)
    if target is None:
        return []
    table = speedup_table(sweep.cells, target)
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    write_table(sweep.path / _SPEEDUPS, rows, list(table))
    caption = "Medians over seeds. Tuning “serial” uses the serial run's best step size, and “own” the setting's best."
    if not given:
        caption += " No target was given, so this is the lowest loss that every setting which learns reaches."
    return [*speedup_pictures(table, target), Table(f"To reach {target}", caption, for_reading(table))]


def _cells_table(sweep: Sweep) -> Table:
    results = sweep.results.assign(status=[cell.outcome for cell in sweep.cells])
    leading = list(results.columns[: results.columns.get_loc("status") + 1])
    rows = results[[name for name in dict.fromkeys([*leading, *_CELL_METRICS, "reason"]) if name in results]]
    rows = rows.loc[:, (rows.notna() & (rows != "")).any()]
    if len(rows) > _MOST_ROWS:  # those that need a look come first
        rows = rows.sort_values("status", key=lambda status: status == FINISHED, kind="stable")
    return Table("Cells", "results.csv has every option and metric.", rows, folded=len(rows) > 24)


def _options_table(options: Mapping[str, Any]) -> Table:
    rows = [(key, str(value)) for key, value in options.items() if value is not None or key == "max_delay"]
    return Table("Options", "", pd.DataFrame(rows, columns=["name", "value"]), folded=True)


def _write(page: Page, folder: Path) -> Path:
    (figures := folder / "figures").mkdir(exist_ok=True)
    images = {part.name: part.save(figures) for part in page.parts if isinstance(part, Picture)}
    for name in _OCCASIONAL_FIGURES - images.keys():  # an earlier report's, of cells that have since changed
        (figures / f"{name}.pdf").unlink(missing_ok=True)
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    environment.filters |= {"number": _number, "records": _records}
    html = environment.get_template("page.html").render(page=page, images=images, most=_MOST_ROWS, version=VERSION)
    with replacing(path := folder / "report.html") as partial:
        partial.write_text(html, encoding="utf-8", errors="replace")
    return path


def _records(rows: pd.DataFrame) -> Iterable[tuple[Any, ...]]:
    return rows.iloc[:_MOST_ROWS].itertuples(index=False, name=None)


def _number(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if pd.isna(value):
        return ""
    return f"{value:,.0f}" if abs(value) < 1e12 and (value % 1 == 0 or abs(value) >= 1000) else f"{value:.4g}"
