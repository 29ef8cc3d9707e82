"""The simulator against closed forms, and the end of a run in each way that it can end."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import psgd
from tests.support import GOLDEN, Line, Ones, applied, audit, simulate

QUIET = {"eval_every": "never", "checkpoint_every": "never"}


@pytest.mark.parametrize("row", GOLDEN["delayed_quadratic"]["rows"], ids=lambda row: f"delay {row['tau']}")
def test_stability_limit(row):
    def distance(factor):
        lr = factor * row["stable_iff_a_below"]
        run = simulate("quadratic", dimension=1, noise=0, delay=f"fixed:{row['tau']}", lr=lr, updates=3000, **QUIET)
        return abs(run.weights["x"][0])

    assert distance(0.97) < 0.05 and distance(1.03) > 20


class Noisy:
    """Independent copies of x ← x − lr (x + noise)."""

    samples = 1

    def initial(self, rng):
        return np.zeros(20_000)

    def gradient(self, x, rows, rng, out):
        out[:] = x + 10 * rng.standard_normal(len(x))
        return 0.0


@pytest.mark.parametrize("row", GOLDEN["delayed_quadratic"]["rows"], ids=lambda row: f"delay {row['tau']}")
def test_stationary_variance(row):
    run = simulate(Noisy(), delay=f"fixed:{row['tau']}", lr=0.1, updates=200, **QUIET)
    assert run.weights["x"].var() == pytest.approx(row["stationary_variance_at_a_0_1"], rel=0.03)


def test_equal_speeds_give_a_delay_of_one_less_than_the_workers():
    assert simulate(Ones(1), workers=5, updates=50, **QUIET).ledger.delay.tolist() == [0, 1, 2, 3] + [4] * 46


def test_exponential_times_give_a_geometric_law_whose_delays_add_up_exactly():
    ledger = simulate(Ones(1), workers=8, worker_time="exponential:1", max_delay="none", updates=30_000, **QUIET).ledger
    before = ledger[ledger.version < 29_000]
    running = ledger[(ledger.version >= 29_000) & (ledger.read_version <= 29_000)]
    assert before.delay.sum() + (29_000 - running.read_version).sum() == 29_000 * 7
    assert before.delay.var() == pytest.approx(8 * 7, rel=0.08)
    assert (before.delay == 0).mean() == pytest.approx(1 / 8, rel=0.05)


@pytest.mark.parametrize(
    "spec", ["0.5", "constant:0.5", "0.2,0.8", "exponential:0.5", "lognormal:0.5,1", "pareto:0.5,3"]
)
def test_each_law_has_the_mean_that_it_is_given(spec):
    ledger = simulate(Ones(1), workers=2, worker_time=spec, max_delay=None, updates=6000, **QUIET).ledger
    assert (ledger.arrived - ledger.started).groupby(ledger.worker).mean().mean() == pytest.approx(0.5, rel=0.06)


def test_a_ledger_supplies_the_times():
    first = simulate(Ones(1), workers=3, worker_time="lognormal:1", updates=500, **QUIET)
    second = simulate(Ones(1), workers=3, worker_time=f"ledger:{first.path}", updates=500, seed=1, **QUIET)
    assert second.ledger.delay.tolist() == first.ledger.delay.tolist()


@pytest.mark.parametrize("on_stale", ["wait", "drop"])
@pytest.mark.parametrize("max_delay", [0, 8])
@pytest.mark.parametrize("more", [{}, {"algorithm": "incon", "aggregate": 2}, {"partition": "iid"}])
def test_a_straggler_never_breaks_the_bound(on_stale, max_delay, more):
    run = simulate(Line(), worker_time=[1, 1, 1, 20], max_delay=max_delay, on_stale=on_stale, updates=40, **more)
    audit(run, jobs=40 * more.get("aggregate", 1))
    assert (run.summary["gradients_dropped"] > 0) == (on_stale == "drop")
    assert on_stale == "drop" or applied(run).worker.nunique() == 4
    assert psgd.replay(run, Line()).identical


def test_sync_equals_one_worker_with_a_larger_batch():
    together = simulate(Line(), algorithm="sync", workers=4, batch_size=4, epochs=5, worker_time="exponential:1")
    alone = simulate(Line(), workers=1, batch_size=16, epochs=5)
    np.testing.assert_allclose(together.weights["x"], alone.weights["x"], atol=1e-12)


@pytest.mark.parametrize("timing", [{"worker_time": "exponential:1"}, {"delay": "uniform:5"}])
def test_only_incon_reads_points_that_never_existed(timing):
    assert simulate(Ones(), lr=1, updates=100, **timing).ledger.loss.max() == 0
    run = simulate(Ones(), algorithm="incon", lr=1, updates=100, **timing)
    versions = np.array([row.split() for row in run.ledger.block_versions], int)
    assert (versions.min(1) == run.ledger.read_version).all() and (versions.max(1) <= run.ledger.version).all()
    assert (np.ptp(versions, axis=1) == run.ledger.loss).all() and run.ledger.loss.max() > 1


def test_the_same_seed_gives_the_same_bytes():
    def files(seed):
        run = simulate(Line(), worker_time="pareto:1", on_stale="drop", algorithm="incon", epochs=50, seed=seed)
        return {path.name: path.read_bytes() for path in run.path.iterdir() if path.name != "config.json"}

    assert files(1) == files(1) != files(2)


def test_ten_thousand_workers():
    run = simulate(Ones(1), workers=10_000, worker_time="exponential:1", updates=12_000, **QUIET)
    audit(run, jobs=12_000)
    assert run.summary["mean_delay"] > 3000


@pytest.mark.parametrize(
    ("options", "copies"), [({"algorithm": "sync", "workers": 200, "updates": 3}, 12), ({"updates": 100}, 15)]
)
def test_memory_follows_the_versions_that_are_being_read(options, copies):
    simulate(Ones(1), updates=1)
    tracemalloc.start()
    simulate(Ones(250_000), **options, **QUIET)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < copies * 1e6


@pytest.mark.parametrize(
    ("limits", "updates"),
    [
        ({"updates": 7, "epochs": 9}, 7),
        ({"epochs": 1.1}, 11),
        ({"seconds": 2.5}, 12),
        ({"epochs": 1, "aggregate": 4}, 3),
    ],
)
def test_a_run_stops_at_the_first_limit(limits, updates):
    assert simulate(Ones(1), batch_size=10, **limits).summary["updates"] == updates


@pytest.mark.parametrize(
    ("span", "versions"),
    [
        (None, [0, 10, 20, 25]),
        (8, [0, 8, 16, 24, 25]),
        ("2epochs", [0, 20, 25]),
        ("3s", [0, 9, 21, 25]),
        ("never", [0, 25]),
    ],
)
def test_evaluations_fall_due(span, versions):
    assert simulate(Ones(1), batch_size=10, updates=25, eval_every=span).metrics.version.tolist() == versions


def test_a_callback_sees_each_evaluation_and_stops_the_run():
    rows = []
    run = simulate(Line(), epochs=1000, callback=lambda row: rows.append(row) or row["loss"] < 1)
    assert run.status == "stopped" and run.summary["epochs"] < 500
    assert [row["loss"] for row in rows] == run.metrics.loss.tolist()
    audit(run)


class LateFault(Line):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.calls = fault, 0

    def gradient(self, x, rows, rng, out):
        loss = super().gradient(x, rows, rng, out)
        self.calls += 1
        if self.calls == 58:
            out[0] = self.fault()
        return loss


def test_a_nan_gradient_is_never_applied_and_the_last_checkpoint_stays():
    with pytest.raises(psgd.Diverged, match="job 55") as caught:
        simulate(LateFault(lambda: np.nan), updates=100, aggregate=3, eval_every="never", checkpoint_every=5, out="run")
    assert caught.value.run.status == psgd.load_run("run").status == "diverged"
    assert np.isfinite(caught.value.run.weights["x"]).all()
    assert psgd.replay("run", Line()).identical
    audit(simulate(Line(), out="run", resume=True), jobs=300)


def test_a_step_that_is_too_large_diverges():
    with pytest.raises(psgd.Diverged):
        simulate(Line(), lr=10, updates=10_000, out="run")
    assert "NaN" not in Path("run/summary.json").read_text() and "Infinity" not in Path("run/summary.json").read_text()


def test_an_exception_is_raised_as_it_is_and_the_folder_says_failed():
    with pytest.raises(ZeroDivisionError):
        simulate(LateFault(lambda: 1 / 0), updates=100, out="run")
    assert psgd.load_run("run").status == "failed"


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"evaluate": lambda x: 0.5}, "must return a dict"),
        ({"evaluate": lambda x: {"weights": x}}, "'weights' must be one number"),
        ({"samples": None}, "samples must be a whole number"),
        ({"defaults": ["lr"]}, "defaults must be a dict"),
    ],
)
def test_a_problem_that_breaks_the_protocol_is_told_how(attributes, message):
    vars(problem := Line()).update(attributes)
    with pytest.raises(psgd.InputError, match=message):
        simulate(problem)


def test_a_run_whose_loss_rose_says_so(capsys):
    run = simulate("quadratic", workers=1, lr=2.2, updates=20, quiet=False)
    assert run.summary["worsened"] and "finished, but the loss rose from" in capsys.readouterr().out
    assert "worsened" not in simulate("quadratic", updates=20).summary
