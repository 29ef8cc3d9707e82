"""A sweep's curves: each method's median over seeds, with a band from the lowest seed to the highest."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from psgd.analysis.reports.figure import (
    COLOURS,
    MOST_PANELS,
    Picture,
    clock_of,
    drawable,
    fit_losses,
    legend_beside,
    logarithmic,
    mark_divergence,
    panels,
    shown,
    thinned,
)
from psgd.analysis.sweeps.cell_results import CellResult, metrics_of, unit_of_work, work_until
from psgd.analysis.sweeps.cells import label
from psgd.analysis.sweeps.settings import Setting, Trial
from psgd.core.coordinator import DIVERGED


class Curve(NamedTuple):
    label: str
    trial: Trial


def loss_picture(settings: Sequence[Setting]) -> Picture:
    curves = curves_of(settings)
    pages = in_pages(curves)
    figure, all_axes = panels(2 * len(pages))
    clock = clock_of(cell.run for curve in curves for cell in curve.trial.cells if cell.run)
    work = " or ".join(sorted({unit_of_work(curve.trial.cells[0]) for curve in curves}))
    for page, by_work, by_time in zip(pages, all_axes[::2], all_axes[1::2], strict=True):
        for axes, along, name in ((by_work, work_until, work), (by_time, _seconds_until, clock)):
            drawn = [_draw(axes, curve, colour, along) for curve, colour in zip(page, COLOURS, strict=False)]
            early = all(_falls_at_once(x, median) for x, median in drawn)
            fit_losses(axes, [median[int(early) :] for _, median in drawn])
            if early:
                axes.set_xlim(min(x[1] for x, _ in drawn), max(x[-1] for x, _ in drawn))
                logarithmic(axes, "x")
            axes.set(xlabel=name, ylabel="loss")
        legend_beside(by_time)
    return Picture("loss", "Loss", caption_of(settings, curves, pages), figure)


def curves_of(settings: Sequence[Setting]) -> list[Curve]:
    """Each setting at its best step size; or every step size, if there is nothing else to compare."""
    curves = []
    for setting in settings:
        tuned = len(setting.trials) > 1
        for trial in setting.trials if len(settings) == 1 else [min(setting.trials, key=lambda t: t.final_loss)]:
            name = label(setting.variant, setting.values | ({"lr": trial.lr} if tuned else {})) or "all cells"
            edge = " (edge)" * (len(settings) > 1 and setting.at_edge(trial))
            fate = "".join(f" ({count} of {len(trial.cells)} {outcome})" for outcome, count in trial.setbacks.items())
            curves.append(Curve(shown(name) + (fate or edge), trial))
    return curves


def in_pages(curves: list[Curve]) -> list[list[Curve]]:
    pages = -(-len(curves) // len(COLOURS))
    size = -(-len(curves) // pages)
    return [curves[start : start + size] for start in range(0, len(curves), size)][:MOST_PANELS]


def caption_of(settings: Sequence[Setting], curves: list[Curve], pages: list[list[Curve]]) -> str:
    drawn = sum(curve.trial.diverged for curve in curves)
    undrawn = sum(trial.diverged for setting in settings for trial in setting.trials) - drawn
    imposed = any(setting.options["delay"] for setting in settings)
    left_out = len(curves) - sum(map(len, pages))
    tuned = len(settings) > 1 and any(len(setting.trials) > 1 for setting in settings)
    sentences = [
        "Medians over seeds, with a band from the lowest to the highest.",
        tuned and "Each setting has the step size with the lowest final loss; “edge” marks one at the end of the grid.",
        imposed and "An imposed delay is timed as the number of workers that would cause it.",
        drawn and "A cross on the top edge is a run that diverged.",
        undrawn and f"At other step sizes {undrawn} more diverged; the table of cells lists them.",
        left_out and f"{left_out} more curves did not fit; results.csv has their cells.",
    ]
    return " ".join(str(sentence) for sentence in sentences if sentence)


def _seconds_until(cell: CellResult) -> tuple[np.ndarray, float]:
    return metrics_of(cell).seconds.to_numpy(float), cell.summary["train_seconds"]


def _draw(
    axes: Axes, curve: Curve, colour: str, along: Callable[[CellResult], tuple[np.ndarray, float]]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the median's points. A seed counts as infinite from where it diverged."""
    cells = curve.trial.cells
    seeds = [(along(cell)[0], metrics_of(cell).loss.to_numpy(float)) for cell in cells]
    x, (low, median, high) = band(seeds, [cell.status == DIVERGED for cell in cells])
    axes.plot(x, drawable(median), color=colour, label=curve.label)
    axes.fill_between(x, drawable(low), drawable(high), color=colour, alpha=0.18, linewidth=0)
    if ends := [along(cell)[1] for cell in cells if cell.status == DIVERGED]:
        mark_divergence(axes, ends, colour)
    return x, median


def _falls_at_once(x: np.ndarray, losses: np.ndarray) -> bool:
    """Whether a linear axis would show nothing but a corner."""
    return bool(len(x) > 10 and x[1] > 0 and np.ptp(losses[x > x[-1] / 50]) < 0.02 * abs(losses[-1]))


def band(seeds: list[tuple[np.ndarray, np.ndarray]], diverged: list[bool]) -> tuple[np.ndarray, np.ndarray]:
    """The lowest, median and highest value at common places, as far as every sound seed got."""
    sound_ends = [x[-1] for (x, _), lost in zip(seeds, diverged, strict=True) if not lost]
    places = np.unique(np.concatenate([x for x, _ in seeds]))
    places = places[places <= min(sound_ends, default=np.inf)]
    # Half of them spaced for a logarithmic axis.
    early = np.geomspace(1, len(places), 100).astype(int) - 1
    places = places[np.union1d(thinned(len(places))[::2], [*early, len(places) - 1])]
    values = [np.interp(places, x, drawable(np.nan_to_num(y, nan=np.inf)), right=np.inf) for x, y in seeds]
    return places, np.array([np.min(values, 0), np.median(values, 0), np.max(values, 0)])
