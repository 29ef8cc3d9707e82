"""The schedules that a theorem chooses, from the options to a replay and a resume."""

import math
import os

import pytest
from pytest import approx

import psgd
from tests.support import Line, simulate

# L = 1, Δ = 3/4, σ² = 2 and c = 2; M = 6.
QUADRATIC = {"dimension": 2, "noise": 1.0, "batch_size": 3, "aggregate": 2, "max_delay": 1}
COORDINATES = {"algorithm": "incon", "write": "coordinate"}
SMG = {"algorithm": "smg", "beta": 0.2}
CASES = {
    "corollary2": ({}, {"updates": 20}),
    "corollary4": (COORDINATES, {"updates": 20}),
    "theorem4": (SMG, {"epochs": 3}),
    "theorem6:c=0.2": (SMG, {"epochs": 3}),
}


class Asked(Line):
    """Fails if its constants are wanted a second time, or in another process."""

    def __init__(self):
        super().__init__(samples=8, dimension=2)
        self._home = os.getpid()

    def constants(self, x):
        assert self._home == os.getpid()
        self._home = None
        return {}


@pytest.mark.parametrize(
    ("problem", "options", "lr"),
    [
        ("quadratic", {"lr_schedule": "corollary2", "updates": 100, **QUADRATIC}, 6 * math.sqrt(0.75 / 1200)),
        ("quadratic", {"lr_schedule": "corollary2", "updates": 50, **QUADRATIC}, 1 / 6),
        ("quadratic", {"lr_schedule": "corollary4", "updates": 200, **QUADRATIC, **COORDINATES}, 6 / math.sqrt(800)),
        ("least-squares", {"lr_schedule": "theorem4:0.06", "samples": 8, "batch_size": 1, "epochs": 27, **SMG}, 0.005),
        ("least-squares", {"lr_schedule": "theorem4:0.06", "samples": 32, "batch_size": 4, "epochs": 27, **SMG}, 0.005),
    ],
)
def test_the_step_is_the_theorems(problem, options, lr):
    run = simulate(problem, **options)
    assert run.config["options"]["lr"] == approx(lr)
    assert run.metrics.lr.to_numpy() == approx(lr)
    assert psgd.replay(run).identical


def test_theorem6_is_the_smaller_of_the_cap_and_its_own_step():
    run = simulate("kl-square", lr_schedule="theorem6", epochs=400, eval_every=50, **SMG)
    cap = 1 / (2 * math.sqrt(9 * 1.2 / 0.8))
    assert run.metrics.lr.tolist() == approx([min(cap, 40 / (done + 1)) for done in range(0, 401, 50)])
    assert psgd.replay(run).identical


@pytest.mark.parametrize("spec", CASES)
def test_a_resume_and_a_replay_keep_the_step_without_estimating_again(spec):
    problem, (options, length) = Asked(), CASES[spec]
    command = {"lr_schedule": spec, "batch_size": 1, "out": "run", "resume": True, **options, **length}
    first = simulate(problem, **command)
    assert simulate(problem, **command).summary == first.summary
    for factor, again in ((2, command), (3, {"out": "run", "resume": True})):
        longer = simulate(problem, **again | {name: factor * value for name, value in length.items()})
        assert longer.summary["updates"] == factor * first.summary["updates"]
        assert longer.config["options"]["lr"] == first.config["options"]["lr"]
    assert psgd.replay(longer, problem).identical
    with pytest.raises(psgd.InputError, match="leave --lr out"):
        simulate(problem, out="run", resume=True, lr=0.1)


def test_launched_ranks_take_the_step_that_was_settled():
    problem = Asked()
    run = psgd.train(problem, workers=1, lr_schedule="corollary2", updates=10, quiet=True)
    assert run.config["options"]["lr_schedule"] == f"corollary2:lr={run.metrics.lr[0]}"
    assert psgd.replay(run, problem).identical


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("corollary2", {"lr": 0.1}, "leave --lr out"),
        ("corollary2", {"algorithm": "smg"}, "about --algorithm con or sync"),
        ("corollary4", {"algorithm": "incon"}, "--write coordinate"),
        ("theorem4", {"algorithm": "local-smg"}, "about --algorithm smg"),
        ("corollary2", {"momentum": 0.9}, "plain SGD"),
        ("corollary2", {"max_delay": None}, "bound on the delay"),
        ("corollary2", {"seconds": 1}, "needs the run's length"),
        ("theorem4", {"seconds": 1, **SMG}, "needs the run's length"),
        ("theorem4:0", SMG, "positive"),
        ("corollary2:3", {}, "write it as corollary2$"),
        ("theorem6", SMG, "give it as theorem6:C"),
    ],
)
def test_a_schedule_that_does_not_fit_is_refused(spec, options, message):
    with pytest.raises(psgd.InputError, match=message):
        simulate("kl-softplus", lr_schedule=spec, **options)
