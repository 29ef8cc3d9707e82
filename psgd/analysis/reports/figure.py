"""What all figures share: their look, their axes, and their two saved forms."""

import base64
import io
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from psgd.runs.files import replacing
from psgd.runs.run import Run

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#8C564B", "#7A5CC6", "#A6A600", "#333333", "#17A2A2")
ALARM, GUIDE = "#D1362F", "#777777"
MOST_POINTS, MOST_PANELS = 400, 6
FAR = 1e30  # beyond any axis
_LONGEST_LABEL = 60
_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # a dollar sign in a user's name is a dollar sign
    "font.size": 9, "axes.titlesize": 10, "legend.fontsize": 8, "legend.frameon": False, "lines.linewidth": 1.5,
    "axes.spines.top": False, "axes.spines.right": False, "axes.axisbelow": True,
    "axes.grid": True, "grid.color": "#E8E8E8", "pdf.fonttype": 42, "svg.fonttype": "none",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
}  # fmt: skip


class Picture(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure

    def save(self, folder: Path) -> str:
        """Write NAME.pdf into the folder, and return the figure as an address that holds it."""
        with replacing(folder / f"{self.name}.pdf") as partial:
            self.figure.savefig(partial, format="pdf")
        self.figure.set_layout_engine("none")  # the layout is done, and costs as much as drawing
        self.figure.savefig(svg := io.BytesIO(), format="svg")
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


@contextmanager
def styled() -> Iterator[None]:
    """Figures are made and saved within this. The user's own settings of matplotlib stay as they are."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text with its own fonts
        yield


def panels(count: int, across: int = 2, height: float = 3.2) -> tuple[Figure, list[Axes]]:
    across = min(count, across)
    down = math.ceil(count / across)
    figure = Figure(figsize=(9.6, height * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, place + 1) for place in range(count)]


def legend_beside(axes: Axes, source: Axes | None = None) -> None:
    handles, labels = (source or axes).get_legend_handles_labels()
    if handles:
        axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.01, 1))


def shown(label: str) -> str:
    """A user's text, fit for a figure. matplotlib hides a label that starts with an underscore."""
    text = "".join(character if character.isprintable() else " " for character in label)
    if len(text) > _LONGEST_LABEL:
        text = f"{text[: _LONGEST_LABEL // 2]}…{text[-_LONGEST_LABEL // 2 :]}"
    return f" {text}" if text.startswith("_") else text


def plain_number(value: float, place: Any = None) -> str:
    return f"{value:g}"


def logarithmic(axes: Axes, which: str) -> None:
    """Call it after plotting. Its ticks are plain text, as matplotlib's own need mathtext."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    decades = math.log10(high / low)
    axis.set_major_locator(LogLocator(subs=(1,) if decades > 2.5 else (1, 2, 5) if decades > 0.8 else "all"))
    axis.set_major_formatter(FuncFormatter(plain_number))
    axis.set_minor_formatter(NullFormatter())


def fit_losses(axes: Axes, curves: list[np.ndarray], headroom: float = 2) -> None:
    """Scale the y axis to the curves' useful part: one that rises by `headroom` times its start leaves by the top."""
    sound = [curve for curve in curves if len(curve) and curve[0] < FAR]  # not one that diverged at its start
    finite = [values for curve in sound if len(values := curve[np.isfinite(curve)])]
    if not finite:
        return
    low, high = min(values.min() for values in finite), max(values.max() for values in finite)
    first = max(values[0] for values in finite)
    high = min(high, first + headroom * max(abs(first), first - low) or high, 1e26)
    if low > 0 and high / low > 4:
        axes.set_ylim(low / (high / low) ** 0.04, high * (high / low) ** 0.04)
        logarithmic(axes, "y")
    elif high > low:
        axes.set_ylim(low - 0.04 * (high - low), high + 0.04 * (high - low))


def drawable(values: Any) -> np.ndarray:
    """Infinite and huge values become merely far off the axes, so that a line is seen to leave them."""
    return np.clip(np.asarray(values, float), -FAR, FAR)


def mark_divergence(axes: Axes, where: Any, colour: str) -> None:
    """A cross on the top edge."""
    axes.plot(where, np.ones(len(where)), "x", color=colour, mew=2, transform=axes.get_xaxis_transform(), clip_on=False)


def thinned(count: int) -> np.ndarray:
    """At most `MOST_POINTS` of so many places, with the first and the last."""
    return np.unique(np.linspace(0, count - 1, min(count, MOST_POINTS)).astype(int))


def kind_of(run: Run) -> str:
    """Every figure of time must say which kind it shows."""
    options = run.config["options"]
    return "simulated" if options["simulate"] else "emulated" if options["worker_time"] else "real"


def clock_of(runs: Iterable[Run]) -> str:
    """The label of an axis of time."""
    return f"seconds ({' and '.join(sorted(set(map(kind_of, runs))))})"
