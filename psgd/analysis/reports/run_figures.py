"""The figures of one run. Their size does not grow with the ledger's."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.ticker import MaxNLocator

from psgd.analysis.reports.figure import (
    ALARM,
    COLOURS,
    GUIDE,
    MOST_POINTS,
    Picture,
    clock_of,
    drawable,
    fit_losses,
    logarithmic,
    mark_divergence,
    panels,
    thinned,
)
from psgd.analysis.theory.guides import BoundCurve, Rebuilder, bound_curve
from psgd.core.coordinator import DIVERGED
from psgd.core.job import APPLIED
from psgd.options.declared import Options
from psgd.runs.ledger import SHARE
from psgd.runs.run import Run
from psgd.runs.time_use import TimeUse, time_use

_MOST_BARS, _MOST_WORKERS, _JOBS_PER_WORKER = 120, 32, 12


def run_pictures(run: Run, rebuilder: Rebuilder | None = None) -> Iterator[Picture]:
    applied = run.ledger[run.ledger.outcome == APPLIED]
    if len(run.metrics) or len(applied):
        yield _loss(run, applied)
    if "test_accuracy" in run.metrics:
        yield _accuracy(run)
    if len(applied):
        yield _delays(run, applied)
    if len(applied) and SHARE in applied:
        yield _shares(applied)
    if len(run.ledger):
        yield _timeline(run)
    if use := time_use(run.summary, Options(**run.config["options"])):
        yield _time_use(use)
    if curve := bound_curve(run, rebuilder):
        yield _bound(curve)


def _loss(run: Run, applied: pd.DataFrame) -> Picture:
    figure, both = panels(2)
    metrics = run.metrics.iloc[thinned(len(run.metrics))]
    stretch = max(1, -(-applied.version.nunique() // (MOST_POINTS // 2)))
    batches = applied[["version", "seconds", "loss"]].groupby(applied.version.to_numpy() // stretch).mean()
    lines = [(batches, "loss", "minibatches", "#A9C7DE"), (metrics, "loss", "training", COLOURS[0])]
    lines += [(metrics, "test_loss", "test", COLOURS[1])] * ("test_loss" in metrics)
    for axes, column, label in zip(both, ("version", "seconds"), ("updates", clock_of([run])), strict=True):
        for table, name, legend, colour in lines:
            marker = "." if table is metrics and len(table) <= 30 else ""
            axes.plot(table[column], drawable(table[name]), color=colour, label=legend, marker=marker)
        if run.status == DIVERGED:
            mark_divergence(axes, [max(table[column].max() for table in (metrics, run.ledger) if len(table))], ALARM)
        fit_losses(axes, [table[name].to_numpy(float) for table, name, _, _ in lines], headroom=1e20)
        axes.set(xlabel=label, ylabel="loss")
    both[1].legend()
    span = "each update" if stretch == 1 else f"{stretch:,} updates"
    caption = f"The evaluations, and the workers' own minibatch losses as means over {span}."
    return Picture("loss", "Loss", caption + " The cross marks the divergence." * (run.status == DIVERGED), figure)


def _accuracy(run: Run) -> Picture:
    figure, both = panels(2, height=2.6)
    metrics = run.metrics.iloc[thinned(len(run.metrics))]
    for axes, column, label in zip(both, ("version", "seconds"), ("updates", clock_of([run])), strict=True):
        axes.plot(metrics[column], metrics.test_accuracy, color=COLOURS[1])
        axes.set(xlabel=label, ylabel="test accuracy")
    return Picture("accuracy", "Test accuracy", "At each evaluation.", figure)


def _delays(run: Run, applied: pd.DataFrame) -> Picture:
    figure, (axes,) = panels(1, height=2.8)
    caption = draw_delays(axes, applied.delay.to_numpy(), run.config["options"]["max_delay"])
    return Picture("delays", "Delays", caption, figure)


def _shares(applied: pd.DataFrame) -> Picture:
    figure, both = panels(2, height=2.6)
    for axes, column, label in zip(both, ("version", "delay"), ("updates", "delay"), strict=True):
        stretch = max(1, int(applied[column].max()) // (MOST_POINTS // 8))
        groups = applied[SHARE].groupby(applied[column].to_numpy() // stretch * stretch)
        means = groups.mean()
        axes.fill_between(means.index, groups.quantile(0.1), groups.quantile(0.9), color="#A9C7DE", linewidth=0)
        axes.plot(means.index, means, color=COLOURS[0], marker="." if len(means) <= 30 else "")
        axes.set(xlabel=label, ylabel="share", ylim=(0, 1.05 * max(1, means.max())))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    caption = "The part of its step that each gradient made: the mean, and a band from the 10th to the 90th percentile."
    return Picture("shares", "Shares", caption + " Where it is low, more workers would add little.", figure)


def draw_delays(axes: Axes, delays: np.ndarray, bound: int | None) -> str:
    """The histogram of applied gradients' delays. Returns its caption."""
    largest, mean = int(delays.max()), float(delays.mean())
    width = largest // _MOST_BARS + 1
    counts = np.bincount(delays // width)
    (filled,) = counts.nonzero()
    axes.bar(filled * width + (width - 1) / 2, counts[filled], 0.85 * width, color=COLOURS[0])
    axes.axvline(mean, color=GUIDE, linestyle=":", label=f"mean {mean:.2f}")
    in_view = bound is not None and bound <= 10 * (largest + 5)
    if bound is not None and in_view:
        axes.axvline(bound + 0.5, color=ALARM, label=f"bound {bound}")
    if counts.max() > 30 * counts[filled].min():
        axes.set_ylim(0.6, 2 * int(counts.max()))
        logarithmic(axes, "y")
    axes.set(xlabel="delay, in updates", ylabel="gradients applied")
    axes.set_xlim(-1, max(axes.get_xlim()[1], 2))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
    limit = "there is no bound" if bound is None else f"the bound is {bound:,}" + ", far to the right" * (not in_view)
    return f"The largest delay of an applied gradient is {largest:,}, and {limit}."


def _timeline(run: Run) -> Picture:
    workers = min(run.config["options"]["workers"], _MOST_WORKERS)
    figure, (axes,) = panels(1, height=1.4 + 0.26 * min(workers, 16))
    caption = draw_timeline(axes, run)
    return Picture("timeline", "Workers", caption, figure)


def draw_timeline(axes: Axes, run: Run) -> str:
    """The jobs around the one with the largest delay. Returns the caption."""
    ledger, workers = run.ledger, run.config["options"]["workers"]
    # Of the jobs with that delay, one from the middle: the first is often a worker's warm-up.
    slowest = np.flatnonzero(ledger.delay == ledger.delay.max())
    middle = int(slowest[len(slowest) // 2])
    count = _JOBS_PER_WORKER * max(workers, 6)
    first = max(0, min(middle - count // 2, len(ledger) - count))
    start, end = ledger.seconds.iloc[first - 1] if first else 0.0, ledger.seconds.iloc[: first + count].iloc[-1]
    rows = min(workers, _MOST_WORKERS)
    top = max(0, min(int(ledger.worker.iloc[middle]) - rows // 2, workers - rows))
    jobs = ledger[(ledger.seconds >= start) & (ledger.started <= end) & ledger.worker.between(top, top + rows - 1)]
    jobs = jobs.iloc[: 4 * _JOBS_PER_WORKER * max(rows, 6)]
    applied, wasted = jobs[jobs.outcome == APPLIED], jobs[jobs.outcome != APPLIED]
    held = applied[applied.seconds > applied.arrived]
    for part, since, until, colour, label in (
        (applied, "started", "arrived", COLOURS[0], "under way"),
        (held, "arrived", "seconds", COLOURS[1], "held for the bound"),
        (wasted, "started", "seconds", ALARM, "dropped or lost"),
    ):
        if len(part):
            corners = np.stack([part[[since, since, until, until]], part[["worker"] * 4] + [-0.4, 0.4, 0.4, -0.4]], -1)
            axes.add_collection(PolyCollection(list(corners), fc=colour, ec="white", linewidth=0.6, label=label))
    axes.set(xlim=(start, end if end > start else start + 1), ylim=(top + rows - 0.4, top - 0.6))
    axes.set(xlabel=clock_of([run]), ylabel="worker")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.grid(False)
    if len(jobs):
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0)
    part_of_run = "the whole run" if count >= len(ledger) else "the stretch around the largest delay"
    caption = f"A bar for each job, over {part_of_run}" + f", for {rows} of {workers:,} workers" * (rows < workers)
    return f"{caption}." + " A dropped job's bar ends when the server gave it up." * bool(len(wasted))


def _time_use(use: TimeUse) -> Picture:
    figure, (axes,) = panels(1, height=2.0)
    axes.barh(list(use.shares), [100 * share for share in use.shares.values()], color=COLOURS[0])
    axes.set(xlabel="percent of the workers' time", xlim=(0, 100))
    axes.invert_yaxis()
    return Picture("time", "Where the time went", f"It went to {use.sentence()}.", figure)


def _bound(curve: BoundCurve) -> Picture:
    label, quantity, versions, bounds, measured = curve
    figure, (axes,) = panels(1)
    kept = np.unique(np.geomspace(1, len(versions), MOST_POINTS).round().astype(int) - 1)
    axes.plot(versions[kept], bounds[kept], color=ALARM, label=label, marker="." if len(kept) <= 30 else "")
    axes.plot(versions[kept], measured[kept], color=COLOURS[0], label="this run", marker=".", markersize=3)
    axes.set(xlabel="updates", ylabel=quantity)
    logarithmic(axes, "x")
    logarithmic(axes, "y")
    axes.legend()
    caption = "The bound is on an expectation, so one run may lie above it. The command psgd theory says more."
    return Picture("theory", "The theory's bound", caption, figure)
