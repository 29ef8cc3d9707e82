"""Sweeps of imposed delays: their script, their clock and their map."""

import shutil
import sys
from itertools import combinations
from pathlib import Path

import pandas as pd
import pytest

import psgd
from psgd.analysis.reports.delay_map import delay_map_pictures
from psgd.analysis.reports.figure import styled
from psgd.analysis.sweeps.settings import settings_of
from psgd.analysis.theory.guides import Rebuilder
from tests.support import ROOT, run_command

pytestmark = pytest.mark.usefixtures("without_pool")
QUADRATIC = {"problem": "quadratic", "dimension": 2, "noise": 0, "simulate": True, "updates": 400, "eval_every": 10}


def swept(out="out", **settings):
    return psgd.sweep(QUADRATIC, out, quiet=True, **settings)


def test_the_script_finds_the_checkouts_psgd_and_crosses_delays_with_step_sizes():
    shutil.copytree(ROOT / "launch", "a checkout/launch")
    Path("bin").mkdir()
    for program in ("bash", "dirname", "date"):
        Path("bin", program).symlink_to(shutil.which(program))
    words = ["a checkout/launch/delay-sweep.sh", "kl-square", "--out", "out", "--updates", "40", "--processes", "1"]
    words += ["--delays", "0,2", "--lrs=0.01,0.02", "--seeds", "0"]
    absent = run_command(words, PATH=str(Path("bin").absolute()))
    assert absent.status == 2 and "there is no psgd" in absent.stderr
    Path("a checkout/.venv").symlink_to(sys.prefix)
    command = run_command(words, PATH=str(Path("bin").absolute()))
    assert command.status == 0, command.stderr
    serial = pd.read_csv("out/speedups.csv").iloc[0]
    assert (serial.setting, serial.workers, serial.time_speedup) == ("delay=fixed:0", 1, 1)
    assert serial.seconds == pytest.approx(serial.updates)
    results = pd.read_csv("out/results.csv")
    assert results[["delay", "lr"]].values.tolist() == [[f"fixed:{n}", lr] for n in (0, 2) for lr in (0.01, 0.02)]
    assert results.train_seconds.tolist() == pytest.approx([40, 40, 40 / 3, 40 / 3])
    assert Path("out/figures/delay-map.pdf").exists()


@pytest.mark.parametrize(("delay", "aggregate", "workers"), [("fixed:4", 1, 5), ("uniform:8", 1, 5), ("fixed:2", 3, 7)])
def test_an_imposed_delay_has_the_speedup_of_the_workers_that_cause_it(delay, aggregate, workers):
    common = {"lr": 0.005, "aggregate": aggregate}
    imposed = swept("imposed", grid={"delay": ["fixed:0", delay]}, workers=3, **common).speedups(loss=0.05)
    caused = swept("caused", grid={"workers": [1, workers]}, **common).speedups(loss=0.05)
    assert imposed.workers.tolist() == [1, workers]
    for column in ("seconds", "time_speedup", "iteration_speedup"):
        assert imposed[column].tolist() == pytest.approx(caused[column].tolist(), rel=0.03)


def test_a_bound_of_0_stands_in_for_a_missing_serial_run():
    alone = swept(lr=0.01, grid={"max_delay": [0, 8]}).speedups(loss=0.05)
    beside = swept(lr=0.01, grid={"workers": [4, 1], "max_delay": [0, 8]}).speedups(loss=0.05)
    assert alone.time_speedup.tolist() == pytest.approx(beside.time_speedup[:2].tolist())
    assert alone.time_speedup.tolist() == pytest.approx([1, 4], rel=0.05)


@pytest.mark.parametrize(("local_steps", "is_drawn"), [(1, True), (4, False)])
def test_the_map_has_a_stability_limit_only_for_the_plain_update(local_steps, is_drawn):
    grid = {"workers": [1, 2], "lr": [0.1, 0.2]}
    sweep = swept(algorithm="con", local_steps=local_steps, updates=5, grid=grid)
    (picture,) = delay_map_pictures(settings_of(sweep.cells), Rebuilder())
    assert ("largest stable step" in picture.caption) == is_drawn


def test_each_square_of_the_map_shows_its_loss_and_no_numbers_overlap():
    sweep = swept(updates=40, grid={"delay": [f"fixed:{n}" for n in range(20)], "lr": [0.3, 2.5, 1e30]})
    with styled():
        (picture,) = delay_map_pictures(settings_of(sweep.cells), Rebuilder())
        picture.figure.draw_without_rendering()
        texts = picture.figure.axes[0].texts
        assert not any(a.overlaps(b) for a, b in combinations([text.get_window_extent() for text in texts], 2))
    for text, cell in zip(texts, sweep.cells, strict=True):
        if cell.status == "diverged":
            assert text.get_text() == "×"
        else:
            assert float(text.get_text().lstrip("↑")) == pytest.approx(cell.summary["loss"], rel=0.005)
            assert text.get_text().startswith("↑") == (cell.summary["loss"] > cell.run.metrics.loss[0])
