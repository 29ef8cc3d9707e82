"""The few lines that close a run."""

from typing import Any

from psgd.options.declared import Options
from psgd.runs.run import Run
from psgd.runs.time_use import time_use


def summary_text(run: Run) -> str:
    summary, options = run.summary, run.config["options"]
    clock = "virtual s" if options["simulate"] else "s"
    rate = summary["gradients_per_second"]
    fates = [f"{summary[f'gradients_{fate}']:,} {fate}" for fate in ("applied", "dropped", "lost")]
    bound = "no bound" if options["max_delay"] is None else f"bound {options['max_delay']}"
    names = list(summary)
    metrics = [f"{name} {_short(summary[name])}" for name in names[names.index("workers") + 1 :]]
    status = f"{run.status}, but {summary['reason']}" if summary.get("worsened") else run.status
    steps, use = options["local_steps"], time_use(summary, Options(**options))
    jobs = f"jobs of {steps} steps" if steps > 1 else "gradients"
    lines = [
        f"{status}: {_counted(summary['updates'], 'update')}, {_counted(summary['epochs'], 'epoch')}, in "
        f"{summary['train_seconds']:.2f} {clock} on {_counted(options['workers'], 'worker')}",
        f"{jobs}: {', '.join(fate for fate in fates if fate[0] != '0') or 'none'}"
        + (f" ({rate:,.{0 if rate >= 100 else 2}f} a second)" if rate else ""),
        f"delay: mean {summary['mean_delay']:.2f}, max {summary['max_delay_seen']} ({bound})",
        _worth(summary, options["workers"]),
        use and f"workers' time: {use.sentence()}",
        ", ".join(metrics),
        _best(summary, options["keep_best"]),
        f"saved in {run.path}",
    ]
    return "\n  ".join(filter(None, lines))


def _worth(summary: dict[str, Any], workers: int) -> str:
    if "effective_workers" not in summary or workers == 1:
        return ""
    worth, share = summary["effective_workers"], summary["mean_share"]
    advice = "; the gradients mostly repeat each other, so more workers would help little" if share < 0.5 else ""
    return f"progress: {worth:.1f} workers' worth of {workers} (mean share {share:.2f}){advice}"


def _best(summary: dict[str, Any], goal: str | None) -> str:
    if not goal or "best_version" not in summary:
        return ""
    return f"best by {goal}: {_short(summary['best_value'])}, at update {summary['best_version']:,}"


def _counted(count: float, noun: str) -> str:
    return f"{count:,.{0 if count % 1 == 0 else 2}f} {noun}{'s' * (count != 1)}"


def _short(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"
