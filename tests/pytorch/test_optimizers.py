import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import psgd
from psgd.assembly.settling import checked_spec
from tests.pytorch.models import blobs, plain_loop, small_cnn
from tests.support import Line, simulate

SERIAL = {"workers": 1, "sampling": "ig", "batch_size": 8, "eval_every": "never"}
DATA = blobs(32, torch.float64)


def problem():
    return psgd.TorchProblem(small_cnn(dropout=0).double(), nn.CrossEntropyLoss(), DATA)


def two_groups(model, kind=optim.Adam):
    return kind([{"params": model[:2].parameters(), "lr": 0.003}, {"params": model[5].parameters()}], lr=0.01)


def assert_same(first, second, atol=1e-9):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("options", "make"),
    [
        ({}, lambda p: optim.SGD(p, 0.01)),
        ({"momentum": 0.9, "weight_decay": 0.1}, lambda p: optim.SGD(p, 0.01, 0.9, weight_decay=0.1)),
        ({"optimizer": "nesterov"}, lambda p: optim.SGD(p, 0.01, 0.9, nesterov=True)),
        ({"optimizer": "adam", "momentum": 0.5}, lambda p: optim.Adam(p, betas=(0.5, 0.999))),
        ({"optimizer": "adamw"}, optim.AdamW),
        ({"optimizer": "adagrad", "lr": 0.1}, lambda p: optim.Adagrad(p, 0.1)),
        ({"optimizer": "rmsprop"}, lambda p: optim.RMSprop(p, 0.001)),
        *(({"optimizer": kind}, kind) for kind in (optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam)),
        *(({"optimizer": kind}, kind) for kind in (optim.Rprop, optim.Adafactor)),
    ],
)
def test_optimizers_equal_a_plain_loop_and_replay(options, make):
    ours, theirs = problem(), problem()
    run = simulate(ours, updates=10, **SERIAL, **options)
    plain_loop(theirs.model, DATA, make(theirs.model.parameters()), 10)
    assert_same(ours, theirs)
    assert psgd.replay(run, problem()).identical


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=30),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "multistep": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [3, 9]),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [2])], [8]
    ),
}


@pytest.mark.parametrize(
    ("name", "interval", "every"), [("step", "epoch", 4), ("one cycle", "update", 1), ("lambda", "update", 1)]
)
def test_schedulers_and_groups_equal_a_plain_loop(name, interval, every):
    ours, theirs = problem(), problem()
    own, optimizer = two_groups(ours.model), two_groups(theirs.model)
    run = simulate(
        ours, optimizer=own, lr_scheduler=SCHEDULERS[name], lr_scheduler_interval=interval, updates=20, **SERIAL
    )
    scheduler = SCHEDULERS[name](optimizer)
    plain_loop(theirs.model, DATA, optimizer, 20, after_step=lambda step: (step + 1) % every or scheduler.step())
    assert_same(ours, theirs)
    torch.testing.assert_close(own.state_dict()["state"], optimizer.state_dict()["state"])
    assert run.metrics.lr.iloc[-1] == own.param_groups[0]["lr"] == scheduler.get_last_lr()[0]
    assert psgd.replay(run, ours).identical


@pytest.mark.parametrize("name", SCHEDULERS)
def test_seven_updates_and_seven_more_equal_fourteen(name):
    def train(updates, **more):
        mine = problem()
        options = {"lr_scheduler": SCHEDULERS[name], "lr_scheduler_interval": "update", "updates": updates}
        return mine, simulate(mine, optimizer=two_groups(mine.model), **SERIAL, **options, **more)

    train(7, out="run")
    resumed, run = train(14, out="run", resume=True)
    assert_same(resumed, train(14)[0], atol=0)
    assert psgd.replay(run, problem()).identical


class Hashing(optim.NAdam):
    """It keeps a number that no float holds, beside NAdam's scalar of single precision."""

    def step(self):
        super().step()
        state = self.state[self.param_groups[0]["params"][0]]
        state["hash"] = state.get("hash", torch.tensor([2**60])) + 1


@pytest.mark.filterwarnings("error::FutureWarning")
def test_state_of_another_dtype_than_its_parameters_survives_a_resume():
    straight = simulate(problem(), optimizer=Hashing, updates=8, **SERIAL)
    for updates in (4, 8):
        own = Hashing((mine := problem()).model.parameters())
        run = simulate(mine, optimizer=own, updates=updates, out="run", resume=True, **SERIAL)
    torch.testing.assert_close(run.weights, straight.weights, rtol=0, atol=0)
    assert own.state[mine.model[0].weight]["hash"].item() == 2**60 + 8


@pytest.mark.filterwarnings("error::FutureWarning")
def test_state_in_half_precision_goes_to_the_server_and_back():
    model, data = nn.Sequential(nn.Flatten(), nn.Linear(32, 3)).bfloat16(), blobs(32, torch.bfloat16)
    plain_loop(model, data, optimizer := optim.Adafactor(model.parameters()), 1)
    simulate(psgd.TorchProblem(model, nn.CrossEntropyLoss(), data), optimizer=optimizer, updates=2, **SERIAL)
    plain_loop(model, data, optimizer, 1)
    assert optimizer.state[model[1].weight]["step"] == 4


def test_trial_updates_on_several_servers_leave_the_users_state_alone(monkeypatch):
    class Own(optim.Adagrad):
        pass

    monkeypatch.setattr("psgd.pytorch.optimizers._LARGE", 1)
    optimizer = Own((mine := problem()).model.parameters())
    checked_spec(mine, {"optimizer": optimizer, "servers": 2, "workers": 2})
    assert not any(state["sum"].any() for state in optimizer.state.values())


def test_an_optimizer_that_has_stepped_before_carries_on():
    ours, theirs = problem(), problem()
    own, optimizer = two_groups(ours.model), two_groups(theirs.model)
    plain_loop(ours.model, DATA, own, 4)
    run = simulate(ours, optimizer=own, updates=8, **SERIAL)
    plain_loop(theirs.model, DATA, optimizer, 12)
    assert_same(ours, theirs)
    assert psgd.replay(run, problem()).identical


def test_a_plateau_lowers_the_step_and_replays():
    run = simulate(
        Line(), lr=0.2, batch_size=4, epochs=30, lr_scheduler_interval="epoch",
        lr_scheduler=lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, factor=0.5),
    )  # fmt: skip
    assert run.metrics.lr.is_monotonic_decreasing and run.metrics.lr.iloc[-1] < 0.2 / 8
    assert psgd.replay(run, Line()).identical


def test_clipping_equals_torchs():
    ours, theirs = problem(), problem()
    simulate(ours, clip_grad_norm=0.1, lr=0.5, updates=8, **SERIAL)
    optimizer = optim.SGD(theirs.model.parameters(), 0.5)
    optimizer.register_step_pre_hook(lambda *_: [nn.utils.clip_grad_norm_(theirs.model.parameters(), 0.1), None][1])
    plain_loop(theirs.model, DATA, optimizer, 8)
    assert_same(ours, theirs, atol=1e-6)


def test_plain_sgd_is_recognised_and_needs_no_torch_on_the_server():
    mine = problem()
    run = simulate(mine, optimizer=optim.SGD(mine.model.parameters(), 0.03), updates=3)
    assert (run.config["options"]["optimizer"], run.config["options"]["lr"]) == ("sgd", 0.03)


class Sign(optim.Optimizer):
    def __init__(self, parameters, size=0.01):
        super().__init__(parameters, {"lr": 1.0})
        self.size = size

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= self.size * parameter.grad.sign()


def test_a_users_own_optimizer_runs_and_replays_when_passed_again():
    run = simulate(problem(), optimizer=Sign, updates=5)
    with pytest.raises(psgd.InputError, match="optimizer="):
        psgd.replay(run, problem())
    assert psgd.replay(run, problem(), optimizer=Sign).identical


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": optim.LBFGS}, "LBFGS evaluates the loss again"),
        ({"optimizer": optim.Adam, "lr": 0.1}, "lr= and optimizer="),
        ({"optimizer": optim.Adam(nn.Linear(1, 1).parameters())}, "not the model's"),
        ({"optimizer": lambda parameters: None}, "not a torch optimizer"),
        ({"lr_scheduler": SCHEDULERS["step"]}, "lr_scheduler_interval"),
        ({"lr_scheduler": lambda optimizer: 3, "lr_scheduler_interval": "epoch"}, "must return a scheduler"),
    ],
)
def test_what_cannot_work_is_refused(options, message, tmp_path):
    with pytest.raises(psgd.InputError, match=message):
        simulate(problem(), **options)
    assert not list(tmp_path.iterdir())
