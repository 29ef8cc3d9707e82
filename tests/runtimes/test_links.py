"""Pipelines, coded vectors and simulated links."""

import random
import signal
import time

import numpy as np
import pytest

import psgd
from psgd import cli
from psgd.options.declared import Options
from psgd.runs.time_use import time_use
from tests.support import Line, Ones, applied, audit, simulate

MEGABYTE = 250_000  # float32 values
TENTH = "88.048mbit"  # carries those in 0.1 s


def linked(dimension=MEGABYTE, **options):
    usual = {"algorithm": "auto", "link": TENTH, "workers": 2, "worker_time": 1, "updates": 60, "eval_every": "never"}
    return simulate(Ones(dimension), **usual | {"checkpoint_every": "never"} | options)


def advice(run):
    return time_use(run.summary, Options(**run.config["options"])).advice


@pytest.mark.parametrize("seed", range(12))
def test_any_combination_keeps_the_bound_resumes_and_replays(seed):
    rng = random.Random(seed)
    choices = {
        "wire": ["exact", "bfloat16", "int8", "int4", "int4"], "pipeline": ["auto", "on", "off"],
        "local_steps": [1, 1, 3], "link": [None, "40kbit", "1mbit,300ms"], "on_stale": ["wait", "drop"],
        "algorithm": ["auto", "con"], "max_delay": [0, 2, 6, 30], "aggregate": [1, 1, 3], "workers": [1, 3, 5],
    }  # fmt: skip
    options = {name: rng.choice(values) for name, values in choices.items()}
    options["partition"] = rng.choice(["shared", "iid"]) if options["on_stale"] == "wait" else "shared"
    problem = Line(dimension=300)
    simulate(problem, **options, worker_time="lognormal:1,1", lr=2e-4, batch_size=4, updates=17, out="run")
    run = simulate(problem, out="run", resume=True, updates=40)
    audit(run, jobs=40 * options["aggregate"])
    assert run.metrics.loss.iloc[-1] < run.metrics.loss.iloc[0] and psgd.replay(run, problem).identical


def test_a_run_that_was_interrupted_with_coded_reads_under_way_resumes_and_replays():
    class Interrupting(Line):
        calls = 0

        def gradient(self, *arguments):
            if (calls := self.calls + 1) == 30:
                signal.raise_signal(signal.SIGINT)
                time.sleep(0.06)
            self.calls = calls
            return super().gradient(*arguments)

    options = {"wire": "int4", "pipeline": "on", "updates": 80, "eval_every": "never", "out": "run"}
    with pytest.raises(KeyboardInterrupt):
        simulate(Interrupting(), **options)
    run = simulate(Line(), resume=True, **options)
    assert run.summary["gradients_lost"] > 4 and psgd.replay(run, Line()).identical


@pytest.mark.parametrize("wire", ["int8", "int4"])
def test_few_bits_reach_the_loss_of_all(wire):
    exact, coded = (
        simulate(Line(), wire=each, updates=600, lr=0.02, eval_every="never", eval_samples=64).summary
        for each in ("exact", wire)
    )
    assert coded["loss"] != exact["loss"] and coded["loss"] == pytest.approx(exact["loss"], rel=0.02)


def test_a_job_takes_its_transfers_and_the_summary_counts_them():
    run = linked(workers=1, link=f"{TENTH},50ms", updates=10)
    summary = run.summary
    assert summary["train_seconds"] == pytest.approx(10 * (1 + 2 * (0.1 + 3 * 0.05)), rel=1e-3)
    assert summary["bytes_sent"] == summary["bytes_received"] == 10 * 4 * MEGABYTE
    seconds = [summary[f"{use}_seconds"] for use in ("computing", "link", "server", "bound")]
    assert seconds == pytest.approx([10, 5, 0, 0], abs=0.01) and advice(run) == "--pipeline on"
    assert linked(updates=10, wire="int4").summary["bytes_received"] == pytest.approx(10 * MEGABYTE * 132 / 256, 1e-2)


def test_a_pipeline_hides_the_transfers_and_auto_adds_only_the_delay_that_this_needs():
    runs = [linked(pipeline=each, workers=4, updates=160) for each in ("off", "auto", "on")]
    off, auto, on = (run.summary for run in runs)
    assert off["gradients_per_second"] < 3.35 and min(run["gradients_per_second"] for run in (auto, on)) > 3.9
    ages = [(run.ledger.arrived - run.ledger.started).median() for run in runs]
    assert ages == pytest.approx([1.2, 1.25, 2], abs=0.02)
    assert off["jobs_pipelined"] == 0 and auto["link_seconds"] < 0.1 * off["link_seconds"]


@pytest.mark.parametrize(
    "options", [{"dimension": 10}, {"worker_time": 99}, {"algorithm": "con"}, {"max_delay": 2}, {"workers": 1}]
)
def test_auto_keeps_to_one_job_where_a_second_would_not_help_or_was_not_asked_for(options):
    assert linked(**{"dimension": 50_000} | options).summary["jobs_pipelined"] <= 2 * ("worker_time" in options)


def test_a_full_link_is_kept_busy_with_as_few_jobs_as_that_takes():
    run = linked(workers=16, worker_time=0.1, updates=200)
    assert run.summary["gradients_per_second"] > 9.5 and run.summary["mean_delay"] < 5
    assert applied(run).worker.nunique() == 16 and advice(run) == "--wire int4 --local-steps 4"


def test_a_slow_worker_is_named_as_the_bounds_cost_and_a_resume_adds_to_the_count(capsys):
    first = simulate(Line(), worker_time=[1, 9], workers=2, max_delay=1, updates=40, out="run").summary
    assert cli.main(["report", "run"]) == 0
    assert "try a larger --max-delay" in (psgd.load_run("run").path / "report.html").read_text()
    second = simulate(Line(), out="run", resume=True, updates=80, quiet=False).summary
    assert second["bound_seconds"] == pytest.approx(2 * first["bound_seconds"], rel=0.15)
    assert "workers' time: computing 6" in capsys.readouterr().out


def test_recorded_times_leave_out_the_wait_behind_another_job():
    run = simulate(Line(), workers=2, worker_time=[1, 3], pipeline="on", local_steps=2, updates=20)
    assert [set(np.round(each, 6)) for each in run.gradient_seconds()] == [{1}, {3}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"link": "fast"}, "a rate in kbit, mbit or gbit"),
        ({"link": "0mbit"}, "a rate in"),
        ({"link": "1gbit,5"}, "a rate in"),
        ({"link": "1gbit", "simulate": False}, "--link needs --simulate"),
        ({"wire": "int4", "algorithm": "incon"}, "needs consistent reads"),
        ({"pipeline": "on", "delay": "fixed:2"}, "--delay imposes"),
        ({"pipeline": "on", "algorithm": "sync"}, "leave --pipeline out"),
        ({"local_steps": 2, "algorithm": "async-smg"}, "--local-steps needs"),
    ],
)
def test_what_does_not_combine_is_refused_before_a_folder_is_made(options, message, tmp_path):
    with pytest.raises(psgd.InputError, match=message):
        simulate(Line(), **options)
    assert not list(tmp_path.iterdir())
