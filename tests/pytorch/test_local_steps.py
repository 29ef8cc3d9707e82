import numpy as np
import pytest
import torch
from torch import nn, optim

import psgd
from tests.pytorch.models import blobs, small_cnn
from tests.support import Counting, Line, Ones, applied, audit, simulate


class Counted(optim.SGD):
    """Not torch's own, and with state outside `state`."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        self.steps = 0

    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data -= group["lr"] / self.steps * parameter.grad


OPTIMIZERS = {
    "momentum": lambda parameters: optim.SGD(parameters, 0.05, 0.9, weight_decay=0.01),
    "adamw": lambda parameters: optim.AdamW([{"params": parameters[:1], "lr": 0.03}, {"params": parameters[1:]}]),
    "adagrad": lambda parameters: optim.Adagrad(parameters, 0.1, initial_accumulator_value=0.5),
    "own": Counted,
}


def regression():
    torch.manual_seed(0)
    return psgd.TorchProblem(nn.Linear(3, 2).double(), nn.MSELoss(), tuple(torch.randn(20, n).double() for n in (3, 2)))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_worker_equals_a_loop_that_restarts_its_optimizer_and_steps_its_scheduler_once_a_job(name):
    def cycle(optimizer):
        return optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 7, cycle_momentum=name != "adagrad")

    problem, model = regression(), regression().model
    options = {"optimizer": OPTIMIZERS[name], "lr_scheduler": cycle, "lr_scheduler_interval": "update"}
    run = simulate(
        problem, workers=1, local_steps=3, updates=6, batch_size=5, sampling="ig", clip_grad_norm=1, **options
    )

    scheduler = cycle(scheduled := OPTIMIZERS[name](list(model.parameters())))
    for job in range(6):
        optimizer = OPTIMIZERS[name](list(model.parameters()))
        for group, settings in zip(optimizer.param_groups, scheduled.param_groups, strict=True):
            group.update(settings)
        for turn in range(3 * job, 3 * job + 3):
            inputs, targets = (part[turn % 4 * 5 :][:5] for part in problem.train_data)
            model.zero_grad()
            problem.loss_fn(model(inputs), targets).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        scheduled._opt_called = True
        scheduler.step()
    torch.testing.assert_close(problem.model.state_dict(), model.state_dict(), rtol=1e-5, atol=1e-6)
    assert run.ledger.samples.tolist() == [15] * 6 and run.summary["epochs"] == 4.5
    assert psgd.replay(run, regression(), optimizer=Counted if name == "own" else None).identical


@pytest.mark.parametrize(("optimizer", "options"), [("rmsprop", {}), ("adagrad", {}), ("sgd", {"momentum": 0.9})])
def test_auto_makes_up_for_the_restarts_so_that_a_late_job_moves_about_as_far_as_a_plain_loop(optimizer, options):
    def moved(before, after, **more):
        first, last = (
            simulate(Ones(3), optimizer=optimizer, lr=0.01, updates=updates, **options, **more).weights["x"][0]
            for updates in (before, after)
        )
        return last - first

    serial = moved(160, 176, workers=1)
    assert moved(10, 11, workers=2, max_delay=0, local_steps=16) == pytest.approx(serial, rel=0.2)
    assert moved(10, 11, workers=1, local_steps=16) != pytest.approx(serial, rel=0.4)


def test_jobs_run_on_across_epochs_and_take_the_time_of_their_gradients():
    run = simulate(
        Counting(10), algorithm="con", workers=2, batch_size=1, local_steps=4, epochs=2, lr=1, worker_time=0.5
    )
    assert run.weights["x"].tolist() == [2] * 10 and run.summary["updates"] == 5
    assert set(run.ledger.arrived - run.ledger.started) == {2}


def test_a_named_schedule_counts_jobs_and_the_default_is_auto():
    run = simulate(Counting(1), workers=1, local_steps=2, updates=3, lr=1, lr_schedule="exp:0.5")
    assert run.weights["x"].tolist() == [2 + 1 + 0.5] and run.metrics.lr.iloc[-1] == 0.125
    assert run.config["options"]["rule"] == "overlap"


@pytest.mark.parametrize("algorithm", ["auto", "sync", "incon"])
def test_a_cnn_learns_keeps_its_statistics_and_replays_across_a_resume_under_a_plateau_scheduler(algorithm):
    def problem():
        return psgd.TorchProblem(small_cnn(), nn.CrossEntropyLoss(), blobs(96), blobs(30, seed=1))

    def plateau(optimizer):
        return optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.9)

    options = {"optimizer": "adam", "lr": 0.01, "lr_scheduler": plateau, "batch_size": 8, "eval_every": 2, "out": "run"}
    simulate(problem(), algorithm=algorithm, workers=3, local_steps=4, updates=6, **options)
    run = simulate(trained := problem(), resume=True, updates=12, **options)
    audit(run)
    assert run.summary["loss"] < 0.9 * run.metrics.loss[0] and run.metrics.lr.iloc[-1] < 0.007
    assert trained.model[0].num_batches_tracked == 4 * len(applied(run))
    assert psgd.replay(run, problem()).identical


def test_a_job_that_overflows_is_never_applied():
    with pytest.raises(psgd.Diverged) as caught:
        simulate(Line(), local_steps=400, lr=50, updates=9)
    assert np.isfinite(caught.value.run.weights["x"]).all()


def test_an_optimizer_with_hooks_and_a_scheduler_of_other_settings_are_refused():
    problem = regression()
    hooked = optim.Adam(problem.model.parameters())
    hooked.register_step_post_hook(lambda *_: None)
    with pytest.raises(psgd.InputError, match="this Adam has hooks"):
        simulate(problem, local_steps=2, optimizer=hooked)

    class OfEps(optim.lr_scheduler.ConstantLR):
        def step(self):
            self.optimizer.param_groups[0]["eps"] *= 2

    with pytest.raises(psgd.InputError, match="but not eps"):
        simulate(regression(), local_steps=2, optimizer="adam", lr_scheduler=OfEps, lr_scheduler_interval="update")
