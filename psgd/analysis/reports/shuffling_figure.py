"""Reshuffling, shuffling once and file order on log-log axes, with the powers of the epoch that they follow."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes

from psgd.analysis.reports.curves import Curve, band, caption_of, curves_of, in_pages
from psgd.analysis.reports.figure import COLOURS, FAR, MOST_PANELS, Picture, logarithmic, panels, shown
from psgd.analysis.sweeps.cell_results import metrics_of
from psgd.analysis.sweeps.settings import Setting, grouped
from psgd.analysis.theory.measured import fit_rate
from psgd.core.coordinator import DIVERGED

_ORDERS = ("rr", "so", "ig")
_QUANTITIES = {"grad_norm": "least |∇F|² so far", "distance": "distance to the minimiser"}


def shuffling_pictures(settings: Sequence[Setting]) -> Iterator[Picture]:
    """Where the sweep compares orders of the rows."""
    settings = [setting for setting in settings if setting.options["sampling"] in _ORDERS]
    if len({setting.options["sampling"] for setting in settings}) < 2:
        return
    curves = curves_of(settings)
    alike = list(grouped(curves, _all_but_order).values())
    pages = alike[:MOST_PANELS] if all(1 < len(page) <= len(COLOURS) for page in alike) else in_pages(curves)
    columns = [column for column in _QUANTITIES if column in metrics_of(curves[0].trial.cells[0])]
    figure, all_axes = panels(len(columns) * len(pages), height=3.4)
    for place, axes in enumerate(all_axes):
        (title, page), column = _titled(pages[place // len(columns)]), columns[place % len(columns)]
        drawn = [_draw(axes, curve, colour, column) for curve, colour in zip(page, COLOURS, strict=False)]
        axes.set(xlabel="epochs", ylabel=_QUANTITIES[column], title=title)
        if any(drawn):
            logarithmic(axes, "x")
            logarithmic(axes, "y")
        axes.legend(loc="lower left")
    caption = "A dashed line is a power fitted to the last nine tenths of the epochs; the legend has its slope. "
    yield Picture("shuffling", "Orders of the rows", caption + caption_of(settings, curves, pages), figure)


def _all_but_order(curve: Curve) -> str:
    given = curve.trial.cells[0].given
    return repr([(key, given[key]) for key in sorted(given) if key not in ("sampling", "seed", "lr")])


def _titled(page: list[Curve]) -> tuple[str, list[Curve]]:
    """What all the labels say moves into a title, so that the legend leaves room for the curves."""
    parts = [curve.label.split(", ") for curve in page]
    common = [part for part in parts[0] if all(part in own and len(own) > 1 for own in parts)] * (len(page) > 1)
    labels = [shown(", ".join(part for part in own if part not in common)) for own in parts]
    return ", ".join(common), [curve._replace(label=label) for curve, label in zip(page, labels, strict=True)]


def _draw(axes: Axes, curve: Curve, colour: str, column: str) -> bool:
    """Returns whether the curve has a point to show. If not, it is still in the legend."""
    seeds, diverged = [], []
    for cell in curve.trial.cells:
        rows = metrics_of(cell)
        if column in rows and len(rows := rows[rows.epoch > 0]):
            values = rows[column].cummin() ** 2 if column == "grad_norm" else rows[column]
            seeds.append((rows.epoch.to_numpy(float), values.to_numpy(float)))
            diverged.append(cell.status == DIVERGED)
    x, spread = band(seeds, diverged) if seeds else (np.empty(0), np.empty((3, 0)))
    sound = (spread[1] > 0) & (spread[1] < FAR / 10)
    x, (low, median, high) = x[sound], spread[:, sound]
    axes.fill_between(x, low, np.where(high < FAR / 10, high, median), color=colour, alpha=0.18, linewidth=0)
    late = x >= x.max(initial=0) / 10  # the rates are asymptotic
    slope = fit_rate(x[late], median[late])
    axes.plot(x, median, color=colour, label=curve.label + f": {slope:.2f}" * bool(np.isfinite(slope)))
    if np.isfinite(slope):
        power = (x[late] / x[-1]) ** slope
        axes.plot(x[late], power * np.exp(np.log(median[late] / power).mean()), "--", color="black", linewidth=0.8)
    return bool(len(x))
