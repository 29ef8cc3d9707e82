from pathlib import Path

import numpy as np
import pytest

import psgd
from psgd.core.blas import add_scaled
from psgd.core.delay_rules import RULES
from psgd.core.step_sizes import schedule
from psgd.host.threads import Threads
from tests.support import Line, Ones, applied, simulate

RULE_FILE = """
import numpy as np, psgd

class SignMomentum(psgd.Rule):
    def __init__(self, decay=0.5):
        self.decay = decay

    def initial_state(self, x):
        return {"velocity": np.zeros_like(x)}

    def step(self, x, gradient, update):
        self.state["velocity"][:] = self.decay * self.state["velocity"] + np.sign(gradient)
        x -= update.lr * self.state["velocity"]
"""


@pytest.mark.parametrize("aggregate", [1, 3])
@pytest.mark.parametrize(
    ("options", "corrected"),
    [
        ({}, lambda g, delay, moved: g),
        ({"rule": "staleness-aware"}, lambda g, delay, moved: g / max(1, delay)),
        ({"rule": "delay-adaptive"}, lambda g, delay, moved: g * 3 / max(3, delay)),
        ({"rule": "dc-asgd", "rule_arg": {"strength": 0.02}}, lambda g, delay, moved: g + 0.02 * g * g * moved),
    ],
)
def test_rules_follow_their_equations(options, corrected, aggregate):
    problem = Line(samples=40)
    run = simulate(
        problem, workers=3, delay="uniform:6", aggregate=aggregate, sampling="ig", batch_size=4, updates=30, **options
    )
    iterates, gradient = [run.initial_weights["x"]], np.empty(5)
    for _, jobs in run.ledger.groupby("version"):
        total = 0
        for job in jobs.itertuples():
            problem.gradient(iterates[job.read_version], np.arange(4) + job.job % 10 * 4, None, gradient)
            total += corrected(gradient, job.delay, iterates[-1] - iterates[job.read_version])
        iterates.append(iterates[-1] - 0.01 * total / aggregate)
    assert run.ledger.delay.max() == 6
    np.testing.assert_allclose(run.weights["x"], iterates[-1], atol=1e-12)


def test_a_scale_shortens_adams_step_and_is_not_undone_by_it():
    run = simulate(Ones(4), optimizer="adam", lr=0.1, rule="staleness-aware", delay="fixed:4", updates=20)
    np.testing.assert_allclose(run.weights["x"], -0.1 * (1 / run.ledger.delay.clip(lower=1)).sum(), rtol=1e-5)


@pytest.mark.parametrize("rule", [*RULES, "mine.py:SignMomentum"])
def test_each_rule_learns_and_replays(rule):
    Path("mine.py").write_text(RULE_FILE)
    run = simulate(Line(), rule=rule, worker_time="exponential:1", updates=600, batch_size=8, eval_every="never")
    assert run.summary["loss"] < run.metrics.loss[0] / 10
    assert psgd.replay(run, Line()).identical


def test_a_rules_argument_from_a_numpy_grid_replays():
    run = simulate(Line(), rule="dc-asgd", rule_arg={"strength": np.float32(0.1)}, updates=20)
    assert psgd.replay(run, Line()).identical


def test_a_users_rule_sees_the_delay_the_worker_and_the_read():
    seen = []

    class Spy(psgd.Rule):
        needs_read = True

        def correct(self, gradient, arrival):
            seen.append([arrival.job, arrival.worker, arrival.delay, -arrival.read[0], -arrival.x[0]])

    run = simulate(Ones(), rule=Spy, lr=1, worker_time="exponential:1", updates=50)
    assert seen == applied(run)[["job", "worker", "delay", "read_version", "version"]].values.tolist()


def test_rule_arguments_come_from_text():
    Path("mine.py").write_text(RULE_FILE)
    run = simulate(Ones(1), rule="mine.py:SignMomentum", rule_arg=["decay=0.25"], lr=1, updates=2)
    assert run.weights["x"][0] == -(1 + 1.25)


@pytest.mark.parametrize(("write", "changed"), [("all", 40), ("block", 10), ("coordinate", 1)])
def test_what_an_update_writes(write, changed):
    options = {"algorithm": "incon", "write": write, "blocks": 4, "aggregate": 3, "lr": 1, "eval_every": "never"}
    assert np.count_nonzero(simulate(Ones(40), updates=1, **options).weights["x"]) == changed
    x = simulate(Ones(40), updates=1000, **options).weights["x"]
    assert x.sum() == -1000 * changed and x.max() < 0.4 * x.mean()


def test_clipping_limits_an_updates_norm():
    run = simulate(Ones(100), clip_grad_norm=2, aggregate=2, lr=1, updates=3)
    np.testing.assert_allclose(run.weights["x"], -3 * 2 / 10, rtol=1e-6)


@pytest.mark.parametrize(
    ("spec", "factor"),
    [
        ("constant", 1),
        ("step:20,0.5", 0.25),
        ("multistep:10,50,60,gamma=0.5", 0.25),
        ("exp:0.99", 0.99**50),
        ("inv", 1.005**-0.75),
        ("inv:gamma=0.02,power=2", 0.25),
        ("poly:2", 0.75**2),
        ("sigmoid:0.1,40", 1 / (1 + np.e)),
        ("warmup:102", 0.5),
        ("cosine", (1 + 0.5**0.5) / 2),
        ("exponential:0.5", 0.125),
        ("power:0.5", 0.5),
    ],
)
def test_schedules_at_update_50_of_200_after_3_epochs(spec, factor):
    assert schedule(spec, 200)(50, 3) == pytest.approx(factor)


@pytest.mark.parametrize("optimizer", [{}, {"weight_decay": 1e-30}])
def test_a_schedule_reaches_the_step_and_the_metrics(optimizer):
    run = simulate(Ones(1), lr=1, lr_schedule="step:2,0.5", updates=4, eval_every=2, **optimizer)
    assert run.weights["x"][0] == -3
    assert run.metrics.lr.tolist() == [1, 0.5, 0.25]


def test_a_rule_beside_an_optimizer_hears_of_evaluations_and_cannot_overwrite_their_columns():
    class Listening(psgd.Rule):
        name, heard = "heard", 0

        def observe(self, evaluation):
            self.heard += 1

        def figures(self):
            return {self.name: self.heard}

    assert simulate(Line(), rule=Listening, momentum=0.5, updates=3, eval_every=1).summary["heard"] == 2
    Listening.name = "version"
    with pytest.raises(psgd.InputError, match="cannot be named 'version'"):
        simulate(Line(), rule=Listening)


def test_a_modest_update_has_the_same_bits_on_any_number_of_threads():
    def updated(count):
        target, source = np.random.default_rng(0).standard_normal((2, 46_381), np.float32)
        with Threads().restored() as threads:
            threads.use(count)
            add_scaled(target, 0.3, source)
        return target

    target, source = np.random.default_rng(0).standard_normal((2, 46_381), np.float32)
    assert np.array_equal(updated(1), updated(3)) and np.allclose(updated(3), target + 0.3 * source, atol=1e-6)
