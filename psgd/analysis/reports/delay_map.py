"""The map of delay against step size: where a method learns, and where it blows up."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from psgd.analysis.reports.figure import ALARM, MOST_PANELS, Picture, logarithmic, panels, plain_number, shown
from psgd.analysis.sweeps.cell_results import mean_imposed_delay
from psgd.analysis.sweeps.settings import Setting, Trial, grouped
from psgd.analysis.theory.assumptions import of_update
from psgd.analysis.theory.guides import Rebuilder, exact_curvature
from psgd.options.declared import Options
from psgd.options.resolution import imposed_delay
from psgd.theorems.asynchronous import stability_limit

_SOURCES_OF_DELAY = {"delay": "imposed delay", "max_delay": "delay bound", "workers": "workers"}
_SQUARE_WIDTH, _SQUARE_HEIGHT = 0.68, 0.32  # the inches that a square's number needs
_GREY = (0.88, 0.88, 0.88, 1.0)


def delay_map_pictures(settings: Sequence[Setting], rebuilder: Rebuilder) -> Iterator[Picture]:
    """Where the sweep crosses step sizes with something that causes delay."""
    tuned = [setting for setting in settings if len(setting.trials) > 1]
    key = next((key for key in _SOURCES_OF_DELAY if any(key in setting.values for setting in tuned)), None)
    if key is None:
        return
    maps = grouped((setting for setting in tuned if key in setting.values), lambda setting: setting.label([key]))
    losses = [t.final_loss for own in maps.values() for s in own for t in s.trials if not _blew_up(t)] or [1.0]
    norm = (LogNorm if 0 < 10 * min(losses) < max(losses) else Normalize)(min(losses), max(losses))
    colours = ScalarMappable(norm, "viridis_r")
    figure, all_axes = _panels_for(list(maps.values())[:MOST_PANELS])
    has_limit = False
    for axes, (title, own) in zip(all_axes, maps.items(), strict=False):
        columns = sorted(own, key=lambda setting: _rank(setting, key))
        limits = _stability_limits(columns, rebuilder)
        _draw(axes, columns, key, colours, limits)
        has_limit |= bool(limits)
        axes.set_title(shown(title), pad=18 if limits else 6)  # above the legend
    bar = figure.colorbar(colours, ax=all_axes, label="final loss")
    if isinstance(norm, LogNorm):
        logarithmic(bar.ax, "y")
    caption = (
        "Each number is the median final loss over seeds. A grey square diverged (×) or ended above its first "
        "loss (↑); a star means that only some seeds diverged or worsened."
    )
    if has_limit:
        caption += " The line is the largest stable step for a fixed delay; other delays count by their mean."
    if len(maps) > MOST_PANELS:
        caption += f" {len(maps) - MOST_PANELS} more maps did not fit."
    yield Picture("delay-map", "Delay against step size", caption, figure)


def _panels_for(maps: list[list[Setting]]) -> tuple[Figure, list[Axes]]:
    """The figure grows with the grid, so that the numbers keep their size."""
    width = 1.0 + _SQUARE_WIDTH * max(map(len, maps))
    height = 1.4 + _SQUARE_HEIGHT * max(len(_steps_of(columns)) for columns in maps)
    figure, all_axes = panels(len(maps), across=2 if width < 4.2 else 1, height=max(height, 3.6))
    figure.set_figwidth(max(figure.get_figwidth(), 1.25 * width))  # the colour bar takes up to a fifth
    return figure, all_axes


def _steps_of(columns: list[Setting]) -> list[float]:
    return sorted({trial.lr for setting in columns for trial in setting.trials})


def _inscription(trial: Trial) -> str:
    if not math.isfinite(trial.final_loss):
        return "×"
    number = re.sub(r"e\+?(-?)0*", r"e\1", f"{trial.final_loss:.3g}")
    return f"↑{number}" if _blew_up(trial) else number + "*" * bool(trial.setbacks)


def _blew_up(trial: Trial) -> bool:
    return not trial.final_loss <= trial.first_loss


def _rank(setting: Setting, key: str) -> tuple[float, ...]:
    value = setting.options[key]
    if key == "delay":
        return imposed_delay(value)[::-1] if value else (math.inf,)
    return (math.inf if value is None else value,)


def _draw(axes: Axes, columns: list[Setting], key: str, colours: ScalarMappable, limits: list[float]) -> None:
    steps = _steps_of(columns)
    squares = np.ones((len(steps), len(columns), 4))
    for column, setting in enumerate(columns):
        for trial in setting.trials:
            row = steps.index(trial.lr)
            squares[row, column] = colour = _GREY if _blew_up(trial) else colours.to_rgba(np.array(trial.final_loss))
            is_light = np.dot(colour[:3], (0.3, 0.59, 0.11)) > 0.45
            axes.text(
                column, row, _inscription(trial), ha="center", va="center", size=8, in_layout=False,
                color="black" if is_light else "white", bbox={"fc": colour, "lw": 0, "pad": 1},  # over the limit's line
            )  # fmt: skip
    edges = np.arange(len(columns) + 1) - 0.5, np.arange(len(steps) + 1) - 0.5
    axes.pcolormesh(*edges, squares, edgecolors="white", linewidth=0.5)
    names = ["none" if setting.options[key] is None else str(setting.options[key]) for setting in columns]
    for axis, labels in ((axes.xaxis, names), (axes.yaxis, [plain_number(step) for step in steps])):
        axis.set_ticks(range(len(labels)), labels)
    if max(map(len, names)) * len(names) > 80 * axes.get_position().width:
        axes.tick_params(axis="x", labelrotation=45)
    axes.set(xlabel=_SOURCES_OF_DELAY[key], ylabel="step size", ylim=edges[1][[0, -1]], xlim=edges[0][[0, -1]])
    axes.grid(False)
    if limits:
        # The rows are evenly spaced whatever their steps, so a limit lies between two by its logarithm.
        scale = np.log([steps[0] ** 2 / steps[1], *steps, steps[-1] ** 2 / steps[-2]])
        heights = np.interp(np.log(limits), scale, np.arange(-1, len(steps) + 1))
        axes.stairs(heights, edges[0], baseline=None, color=ALARM, linewidth=2, label="stability limit")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)


def _stability_limits(columns: list[Setting], rebuilder: Rebuilder) -> list[float]:
    """For each column, or none at all: the limit is known for plain SGD on a problem of known curvature."""
    # A run that diverged at once has no update on record, and cannot be rebuilt.
    runs = (cell.run for setting in columns for trial in setting.trials for cell in trial.cells)
    run = next((run for run in runs if run and run.summary.get("updates")), None)
    if run is None:
        return []
    options = Options(**run.config["options"])
    plain = options.plain_sgd and options.lr_schedule == "constant" and options.write == "all"
    if not plain or any(of_update(options)) or options.shuffling_momentum:
        return []
    curvature = exact_curvature(run, rebuilder)
    return [stability_limit(curvature, _delay_of(setting)) for setting in columns] if curvature else []


def _delay_of(setting: Setting) -> int:
    """A run's first jobs have small delays, so the largest mean is that of a run which did not end early."""
    if setting.options["delay"]:
        return round(mean_imposed_delay(setting.options["delay"]))
    return round(max(cell.summary["mean_delay"] for trial in setting.trials for cell in trial.cells))
