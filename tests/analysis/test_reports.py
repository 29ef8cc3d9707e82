import base64
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import psgd
from psgd.analysis.reports.curves import band
from psgd.analysis.reports.figure import FAR, fit_losses, panels, styled
from psgd.analysis.reports.run_figures import draw_delays, run_pictures
from psgd.cli import main
from tests.support import Line, simulate

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning"),
    pytest.mark.usefixtures("without_pool"),
]


def figures_in(path):
    """Each figure's text by its name, once the page is known to need no other file."""
    page = path.read_text(encoding="utf-8")
    assert all(address.startswith("data:") for address in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert "<script" not in page
    figures = {}
    for image, name in re.findall(r'base64,([^"]*)">\n<figcaption>.*figures/(.*)\.pdf', page):
        assert (path.parent / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        figures[name] = "\n".join(ElementTree.fromstring(base64.b64decode(image)).itertext())
    return figures


def test_a_run_shows_its_loss_delays_and_workers():
    run = simulate(Line(), workers=3, worker_time="1,1,9", max_delay=5, updates=200)
    assert main(["report", str(run.path)]) == 0
    figures = figures_in(run.path / "report.html")
    assert "seconds (simulated)" in figures["loss"]
    assert "bound 5" in figures["delays"]
    assert "held for the bound" in figures["timeline"]


def test_the_theorys_bound_is_shown_where_its_assumptions_hold():
    for lr, applies in ((0.01, True), (0.3, False)):
        run = simulate("quadratic", dimension=3, sampling="iid", lr=lr, updates=300, eval_every=10)
        with styled():
            assert ("theory" in [picture.name for picture in run_pictures(run)]) == applies


def test_the_histogram_counts_every_gradient_in_few_bars():
    _, (axes,) = panels(1)
    draw_delays(axes, np.arange(100_000), None)
    assert sum(bar.get_height() for bar in axes.patches) == 100_000
    assert len(axes.patches) <= 120


def test_a_diverged_run_says_so():
    with pytest.raises(psgd.Diverged) as raised:
        simulate(Line(), lr=50, updates=5000)
    path = psgd.report(raised.value.run)
    assert "Status diverged" in path.read_text() and "loss" in figures_in(path)


@pytest.mark.usefixtures("without_drawing")
def test_a_run_that_worsened_is_not_just_called_finished(capsys):
    Path("s.toml").write_text(
        'problem = "kl-square"\nsimulate = true\nworkers = 1\nupdates = 20\ngrid.lr = [0.1, 0.2, 0.3]'
    )
    run = psgd.sweep("s.toml", "out", quiet=True).runs[2]
    reason = "the loss rose from 2.4 to 85"
    run.folder.summary.write_text(json.dumps({"worsened": True, "reason": reason} | run.summary))
    assert main(["sweep", "s.toml", "--out", "out", "--report"]) == 0
    assert "3 cells: 2 finished, 1 worsened" in capsys.readouterr().out
    rows = pd.read_csv("out/results.csv")
    assert rows.worsened.tolist() == [False, False, True] and set(rows.status) == {"finished"}
    assert rows.reason[2] == reason
    page = Path("out/report.html").read_text()
    assert "<dt>worsened</dt><dd>1</dd>" in page and "<td>worsened</td>" in page and reason in page
    assert "[lr=0.3 (1 of 1 worsened)]" in page
    assert f"Status finished, but worsened: {reason}" in psgd.report(run.path).read_text()
    assert f"The run worsened: {reason}." in psgd.theory(run.path)["notes"]
    # It passed the target first, but it is no step size to recommend.
    assert psgd.load_sweep("out").speedups(loss=1e-3).lr.tolist() == [0.2, 0.2]


@pytest.mark.parametrize("rows", [0, 30])
def test_a_run_that_is_still_writing_reports_what_it_has(rows):
    run = simulate(Line(), updates=50)
    run.folder.summary.write_text(json.dumps({"status": "running"}))
    lines = run.folder.ledger.read_text().splitlines(keepends=True)
    run.folder.ledger.write_text("".join(lines[: rows + 1]) + "31,2,")
    run.folder.metrics.write_text("".join(run.folder.metrics.read_text().splitlines(keepends=True)[: 1 + bool(rows)]))
    path = psgd.report(run.path)
    assert "has not ended" in path.read_text()
    assert ("delays" in figures_in(path)) == bool(rows)


def test_a_sweep_shows_speedups_and_keeps_names_and_diverged_curves():
    name = r"_$\bad{$ <i>日本"
    variants = [{"name": name, "grid": {"workers": [1, 4], "lr": [0.01, 0.1, 2000]}}, {"name": "wild", "lr": 1e6}]
    sweep = psgd.sweep("quadratic", "out", simulate=True, updates=300, eval_every=20, variant=variants, quiet=True)
    path = psgd.report("out", target="loss=5")
    figures = figures_in(path)
    assert set(figures) == {"loss", "speedup", "delay-map"}
    assert name in figures["loss"] and "<i>" not in path.read_text()
    assert "wild (1 of 1 diverged)" in figures["loss"]
    assert "stability limit" in figures["delay-map"]
    assert len(Path("out/speedups.csv").read_text().splitlines()) == 1 + len(sweep.speedups(loss=5))


def test_orders_of_the_rows_get_their_slopes():
    grid = {"sampling": ["rr", "so", "ig"]}
    options = {"workers": 1, "batch_size": 8, "lr": 0.6, "lr_schedule": "power:1", "epochs": 200, "simulate": True}
    figures = figures_in(psgd.report(psgd.sweep(Line(), "out", grid=grid, quiet=True, **options)))
    slopes = dict(re.findall(r"sampling=(\w+): (-[\d.]+)", figures["shuffling"]))
    # In a fixed order the error follows the step, so its square falls as 1/t².
    assert set(slopes) == {"rr", "so", "ig"} and float(slopes["ig"]) == pytest.approx(-2, abs=0.4)


def test_a_seed_that_diverged_counts_against_the_median():
    long, short = (np.arange(4.0), np.ones(4)), (np.arange(2.0), np.ones(2))
    _, (low, median, high) = band([long, long, short], [False, False, True])
    assert (low[-1], median[-1], high[-1]) == (1, 1, np.inf)
    assert band([long, short, short], [False, True, True])[1][1, -1] == np.inf


def test_a_curve_that_diverged_at_its_start_does_not_flatten_the_others():
    _, (axes,) = panels(1)
    fit_losses(axes, [np.array([FAR]), np.array([2.0, 1.0])])
    assert axes.get_ylim() == pytest.approx((1, 2), abs=0.1)


def test_the_minibatch_line_has_one_point_for_an_update_of_several_gradients():
    picture = next(run_pictures(simulate(Line(), algorithm="sync", updates=5)))
    assert picture.figure.axes[0].lines[0].get_xdata().tolist() == [0, 1, 2, 3, 4]


def test_a_target_that_nothing_measures_costs_only_the_speedups(capsys):
    Path("s.toml").write_text('problem = "kl-square"\nalgorithm = "smg"\nepochs = 2\n[speedup]\ntest_loss = 1')
    psgd.sweep("s.toml", "out", quiet=True)
    Path("out/figures").mkdir()
    for name in ("speedups.csv", "figures/speedup.pdf", "figures/mine.pdf"):
        Path("out", name).touch()
    assert main(["sweep", "s.toml", "--out", "out", "--report"]) == 2
    printed = capsys.readouterr()
    assert "1 cell: 1 finished" in printed.out and "choose a target from loss, grad_norm" in printed.err
    assert "There are no speedups" in Path("out/report.html").read_text()
    assert {path.name for path in Path("out/figures").iterdir()} == {"loss.pdf", "mine.pdf"}
    assert not Path("out/speedups.csv").exists()


def test_a_sweep_with_a_damaged_index_is_refused():
    Path("sweep.json").write_text('{"psgd_sweep": 1, "speedup": null}')
    with pytest.raises(psgd.InputError, match="it has no 'cells'"):
        psgd.report(".")


def test_a_folder_without_a_run_is_refused(capsys):
    assert main(["report", "."]) == 2
    assert "holds neither a run nor a sweep" in capsys.readouterr().err
