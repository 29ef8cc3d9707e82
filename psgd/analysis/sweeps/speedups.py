"""Speedups to a target, as Lian, Huang, Li and Liu (2015) define them:

    iteration speedup(N) = N × serial work / work of N workers
    time speedup(N)      = serial time / time of N workers

Work is counted in epochs, or for streams in rows. That is the paper's count of updates where an update is one
minibatch, and it stays fair to methods whose updates take several.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from psgd.analysis.sweeps.cell_results import CellResult, metrics_of, timed_workers, work_until
from psgd.analysis.sweeps.settings import SETBACKS, Setting, Trial, settings_of
from psgd.analysis.sweeps.targets import METRICS, Cost, Target
from psgd.errors import InputError
from psgd.options.declared import PROBLEM_OPTIONS

SERIAL, OWN = "serial", "own"  # whose best step size a row uses
COLUMNS = [
    "setting", "series", "workers", "tuning", "lr", "seeds", "reached", "updates", "epochs", "seconds",
    "iteration_speedup", "iteration_low", "iteration_high", "time_speedup", "time_low", "time_high", "note",
]  # fmt: skip


class Unmeasured(InputError):
    """A target that can only be refused once cells have run."""


class _Race(NamedTuple):
    trial: Trial
    costs: np.ndarray  # a row for each seed
    median: Cost

    @property
    def reached(self) -> bool:
        return math.isfinite(self.median.work)


def speedup_table(cells: Sequence[CellResult], target: Target) -> pd.DataFrame:
    """A row for each setting at the serial run's best step size, and another at its own where it has a choice."""
    settings = settings_of(cells)
    measured = {name for s in settings for trial in s.trials for cell in trial.cells for name in metrics_of(cell)}
    if settings and target.metric not in measured:
        choices = ", ".join(metric for metric in METRICS if metric in measured)
        raise Unmeasured(f"no cell of this sweep measures {target.metric}; choose a target from {choices}")
    races = {id(setting): [_race(trial, target) for trial in setting.trials] for setting in settings}
    serials = [setting for setting in settings if _is_serial(setting)]
    stand_ins = [setting for setting in settings if _takes_turns(setting)]
    rows = []
    for setting in settings:
        serial = _serial_for(setting, serials) or _serial_for(setting, stand_ins)
        baseline, own = _best(races[id(serial)]) if serial else None, races[id(setting)]
        same_step = [race for race in own if baseline and np.isclose(race.trial.lr, baseline.trial.lr, 0, 0, True)]
        if serial and baseline and same_step:
            rows.append(_row(setting, SERIAL, same_step[0], baseline, serial.at_edge(baseline.trial)))
        if len(own) > 1 or not same_step:
            rows.append(_row(setting, OWN, _best(own), baseline, setting.at_edge(_best(own).trial)))
    return pd.DataFrame(rows, columns=COLUMNS).sort_values("tuning", ascending=False, kind="stable", ignore_index=True)


def common_target(cells: Sequence[CellResult]) -> Target | None:
    """The lowest loss that every setting which learns at all reaches, at its best step size."""
    lowest = []
    for setting in settings_of(cells):
        sound = [trial for trial in setting.trials if trial.final_loss < trial.first_loss and not trial.setbacks]
        if sound:
            lowest.append(min(max(metrics_of(cell).loss.min() for cell in trial.cells) for trial in sound))
    return Target("loss", float(max(lowest))) if lowest else None


def for_reading(table: pd.DataFrame) -> pd.DataFrame:
    """The main columns, as text."""
    seconds = ",.0f" if table.seconds.min() >= 100 else ",.2f" if table.seconds.min() >= 0.1 else ".3g"
    forms = {"updates": ",.0f", "seconds": seconds, "iteration_speedup": ".2f", "time_speedup": ".2f"}
    text = table[["setting", "tuning"]].assign(lr=[f"{lr:g}" for lr in table.lr])
    text["reached"] = [f"{reached}/{seeds}" for reached, seeds in zip(table.reached, table.seeds, strict=True)]
    for name, form in forms.items():
        if table[name].notna().any() and ("speedup" not in name or table.workers.max() > 1):
            text[name.replace("_", " ")] = ["" if math.isnan(value) else format(value, form) for value in table[name]]
    return text.assign(note=table.note)


def _race(trial: Trial, target: Target) -> _Race:
    costs = np.array([_cost(cell, target) for cell in trial.cells])
    return _Race(trial, costs, Cost(*np.median(costs, axis=0).tolist()))


def _cost(cell: CellResult, target: Target) -> Cost:
    """A run that diverges or worsens has not reached the target, though it may have passed it on the way."""
    return Cost() if cell.outcome in SETBACKS else target.cost(metrics_of(cell).assign(work=work_until(cell)[0]))


def _best(races: list[_Race]) -> _Race:
    return min(races, key=lambda race: (race.median.work, race.trial.final_loss))


def _is_serial(setting: Setting) -> bool:
    return timed_workers(setting.options) == 1 and not setting.trials[0].cells[0].summary["max_delay_seen"]


def _takes_turns(setting: Setting) -> bool:
    """Waiting for a bound of 0 keeps one worker busy at a time, which is a serial run in its steps and its clock."""
    return [setting.options[key] for key in ("max_delay", "aggregate", "on_stale")] == [0, 1, "wait"]


def _series(setting: Setting) -> str:
    """The same for settings that differ only in their number of workers, which an imposed delay stands for."""
    if not (delay := setting.options["delay"]):
        return setting.label(without=["workers"])
    return ", ".join(filter(None, [setting.label(without=["delay"]), f"{delay.partition(':')[0]} delays"]))


def _serial_for(setting: Setting, serials: list[Setting]) -> Setting | None:
    """The serial setting most like this one, among those with the same problem and the same kind of clock."""
    ours = setting.trials[0].cells[0].given

    def likeness(serial: Setting) -> tuple[bool, int]:
        theirs = serial.trials[0].cells[0].given
        return serial.variant == setting.variant, sum(theirs.get(key) == ours[key] for key in ours if key != "lr")

    shared = ("problem", "simulate", *PROBLEM_OPTIONS)
    comparable = [serial for serial in serials if all(serial.options[key] == setting.options[key] for key in shared)]
    return max(comparable, key=likeness, default=None)


def _row(setting: Setting, tuning: str, race: _Race, baseline: _Race | None, at_edge: bool) -> dict[str, Any]:
    workers = timed_workers(setting.options)
    row = {
        "setting": setting.label() or "all cells",
        "series": _series(setting),
        "workers": workers,
        "tuning": tuning,
        "lr": race.trial.lr,
        "seeds": len(race.costs),
        "reached": int(np.isfinite(race.costs[:, 0]).sum()),
        **(race.median._asdict() if race.reached else {}),
    }
    obstacle = _obstacle(race, baseline)
    if baseline and not obstacle:
        for name, spent, factor in (("iteration", "work", workers), ("time", "seconds", 1)):
            speedups = factor * _ratios(race, baseline, Cost._fields.index(spent))
            row |= dict(zip((f"{name}_speedup", f"{name}_low", f"{name}_high"), speedups.tolist(), strict=True))
    setbacks = [f"{count} {outcome}" for outcome, count in race.trial.setbacks.items()]
    timing = f"timed as {workers:g} worker{'s' * (workers > 1)}" * bool(setting.options["delay"] and race.reached)
    notes = [obstacle, timing, *setbacks, "best lr is at the grid's edge" * (at_edge and race.reached)]
    return row | {"note": "; ".join(filter(None, notes))}


def _ratios(race: _Race, baseline: _Race, column: int) -> np.ndarray:
    """That of the medians, then the least and the greatest of one seed.

    A seed fixes the first weights and the evaluated rows, so it races the serial run of the same seed.
    """
    by_seed = dict(zip(baseline.trial.seeds, baseline.costs[:, column], strict=True))
    serial = np.array([baseline.median[column], *(by_seed.get(s, baseline.median[column]) for s in race.trial.seeds)])
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = serial / [race.median[column], *race.costs[:, column]]
    known = ratios[np.isfinite(ratios)]
    return np.array([ratios[0], known.min(), known.max()] if len(known) else [math.nan] * 3)


def _obstacle(race: _Race, baseline: _Race | None) -> str:
    """Why there is no speedup to give, if there is none."""
    if not race.reached:
        return "not reached"
    if not race.median.work:
        return "reached before the first update"
    if baseline is None:
        return "no serial run to compare with"
    return "" if baseline.reached else "not reached by the serial run"
