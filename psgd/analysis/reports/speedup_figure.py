"""Speedup against workers."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.ticker import MaxNLocator

from psgd.analysis.reports.figure import COLOURS, GUIDE, Picture, legend_beside, panels, shown
from psgd.analysis.sweeps.speedups import SERIAL
from psgd.analysis.sweeps.targets import Target


def speedup_pictures(table: pd.DataFrame, target: Target) -> Iterator[Picture]:
    """Where the sweep has a serial run and a parallel one."""
    if table.workers.nunique() < 2 or table.workers.min() > 1:
        return
    figure, both = panels(2, height=3.6)
    names = list(table.series.unique())
    for axes, kind in zip(both, ("iteration", "time"), strict=True):
        axes.plot([1, table.workers.max()], [1, table.workers.max()], color=GUIDE, linewidth=0.8, label="linear")
        for name, colour in zip(names, COLOURS, strict=False):
            for tuning, rows in table[table.series == name].sort_values("workers").groupby("tuning"):
                serial = tuning == SERIAL
                label = ", ".join(filter(None, [shown(name), "serial lr" if serial else "own lr"]))
                speedups = rows[f"{kind}_speedup"].astype(float)
                style = "o-" if serial else "s--"
                axes.plot(rows.workers, speedups, style, color=colour, markersize=4, label=label)
                band = rows[[f"{kind}_low", f"{kind}_high"]].to_numpy(float)
                axes.fill_between(rows.workers, band[:, 0], band[:, 1], color=colour, alpha=0.15, linewidth=0)
                if len(missed := rows.workers[speedups.isna()]):
                    axes.plot(missed, [0] * len(missed), "x" if serial else "+", color=colour, mew=1.5, clip_on=False)
        axes.set(xlabel="workers", ylabel=f"{kind} speedup", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend_beside(both[1])
    caption = f"To reach {target}; medians over seeds, with a band over single seeds, each against its own serial run."
    if table.iteration_speedup.isna().any():
        caption += " A mark at 0 has no speedup, and the table says why."
    if len(names) > len(COLOURS):
        caption += f" {len(names) - len(COLOURS)} more methods are in the table only."
    yield Picture("speedup", "Speedup", caption, figure)
