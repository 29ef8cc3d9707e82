"""Speedups on curves whose crossings are known by construction."""

import math
from types import SimpleNamespace

import pandas as pd
import pytest

import psgd
from psgd.analysis.reports.curves import loss_picture
from psgd.analysis.sweeps.settings import settings_of
from psgd.analysis.sweeps.speedups import common_target, speedup_table
from psgd.analysis.sweeps.targets import Target
from psgd.options.declared import Options

HALF = Target("loss", 0.5)


def cell(workers, lr, crossing, seed=0, status="finished", variant="", **more):
    """The loss falls in a line from 1, and is 1/2 after `crossing` updates of 1,000. A gradient takes 2 s."""
    versions = pd.Series(range(0, 1001, 100))
    metrics = {"version": versions, "epoch": versions / 50, "seconds": 2 * versions / workers}
    given = {"problem": "line", "workers": workers, "lr": lr, "seed": seed, **more}
    return SimpleNamespace(
        variant=variant, given=given, options=Options().record() | given, status=status, outcome=status,
        summary={"max_delay_seen": workers - 1, "epochs": 20},
        run=SimpleNamespace(metrics=pd.DataFrame(metrics | {"loss": 1 - versions / crossing / 2})),
    )  # fmt: skip


def row(table, workers, tuning):
    (found,) = table[(table.workers == workers) & (table.tuning == tuning)].itertuples()
    return found


def test_the_papers_definitions_at_the_serial_step_and_at_each_own():
    serial = [cell(1, 0.1, 800), cell(1, 0.2, 420), cell(1, 0.4, 600)]
    table = speedup_table([*serial, cell(4, 0.1, 560), cell(4, 0.2, 840), cell(4, 0.4, 5000)], HALF)
    same, own = row(table, 4, "serial"), row(table, 4, "own")
    assert (same.lr, same.note) == (0.2, "")
    assert (same.updates, same.iteration_speedup, same.time_speedup) == pytest.approx((840, 2, 2))
    assert (own.lr, own.note) == (0.1, "best lr is at the grid's edge")
    assert own.iteration_speedup == pytest.approx(3)


def test_the_median_seed_decides_and_the_others_give_the_band():
    seeds = [cell(2, 0.1, crossing, seed) for seed, crossing in enumerate([200, 400, 5000])]
    found = row(speedup_table([cell(1, 0.1, 400), *seeds], HALF), 2, "serial")
    assert (found.seeds, found.reached) == (3, 2)
    assert (found.iteration_low, found.iteration_speedup, found.iteration_high) == pytest.approx((0, 2, 4))


def test_a_seed_races_the_serial_run_of_the_same_seed():
    cells = [cell(workers, 0.1, crossing, seed) for workers in (1, 2) for seed, crossing in enumerate([200, 800])]
    found = row(speedup_table(cells, HALF), 2, "serial")
    assert (found.iteration_low, found.iteration_high) == pytest.approx((2, 2))


@pytest.mark.parametrize(
    ("cells", "target", "note"),
    [
        ([cell(1, 0.1, 400), cell(2, 0.1, 5000)], HALF, "not reached"),
        ([cell(1, 0.1, 400), cell(2, 0.1, 100, status="diverged")], HALF, "not reached; 1 diverged"),
        ([cell(1, 0.1, 5000), cell(2, 0.1, 400)], HALF, "not reached by the serial run"),
        ([cell(1, 0.1, 400), cell(2, 0.1, 400)], Target("loss", 2), "reached before the first update"),
        ([cell(1, 0.1, 400, status="failed"), cell(2, 0.1, 400)], HALF, "no serial run to compare with"),
        ([cell(1, 0.1, 400, simulate=True), cell(2, 0.1, 400)], HALF, "no serial run to compare with"),
    ],
)
def test_a_missing_speedup_says_why(cells, target, note):
    table = speedup_table(cells, target)
    (found,) = table[table.workers == 2].itertuples()
    assert found.note == note and math.isnan(found.iteration_speedup)


def test_each_setting_races_the_serial_run_most_like_it():
    cells = [cell(n, 0.1, crossing, batch_size=size) for size, crossing in ((8, 200), (64, 600)) for n in (1, 2)]
    assert speedup_table(cells, HALF).iteration_speedup.tolist() == pytest.approx([1, 2, 1, 2])


def test_files_of_one_name_in_two_folders_stay_two_series():
    cells = [cell(n, 0.1, 400, data=f"/home/me/{year}/rows.csv") for year in (2023, 2024) for n in (1, 2)]
    assert set(speedup_table(cells, HALF).series) == {"data=2023/rows.csv", "data=2024/rows.csv"}


def test_accuracy_is_reached_from_below():
    metrics = pd.DataFrame({"version": [0, 10], "epoch": [0, 1], "seconds": [0, 4], "test_accuracy": [0.1, 0.9]})
    assert Target("test_accuracy", 0.7).cost(metrics.assign(work=[0, 8])) == pytest.approx((6, 0.75, 7.5, 3))


@pytest.mark.usefixtures("without_pool")
def test_the_work_on_a_stream_is_its_rows_even_within_the_first_pass():
    import torch

    def endless(shard, shards):
        while True:
            yield torch.ones(1), torch.full([1], 5.0)

    problem = psgd.TorchProblem(torch.nn.Linear(1, 1), torch.nn.MSELoss(), endless)
    options = {"algorithm": "sync", "batch_size": 2, "updates": 20, "eval_every": 5, "eval_samples": 4, "lr": 0.05}
    sweep = psgd.sweep(problem, "out", grid={"workers": [1, 2]}, simulate=True, quiet=True, **options)
    # All rows are alike, so a second worker doubles the work and gains nothing.
    assert sweep.speedups(loss=1).iteration_speedup.tolist() == pytest.approx([1, 1])
    axes = loss_picture(settings_of(sweep.cells)).figure.axes[0]
    assert (axes.get_xlabel(), [line.get_xdata()[-1] for line in axes.lines]) == ("rows", [40, 80])


def test_a_figure_that_no_cell_has_is_no_target():
    with pytest.raises(psgd.InputError, match="no cell of this sweep measures test_accuracy"):
        speedup_table([cell(1, 0.1, 400)], Target("test_accuracy", 0.9))


def test_the_default_target_is_the_best_loss_of_the_worst_setting():
    assert common_target([cell(1, 0.1, 500), cell(2, 0.1, 1000), cell(2, 0.2, 2000)]) == HALF
