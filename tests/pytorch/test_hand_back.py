"""What a script finds in its model and its optimizer afterwards, and what a checkpoint keeps of them."""

import argparse
import random

import pytest
import torch
from torch import nn

import psgd
from tests.pytorch.models import blobs, plain_loop, small_cnn
from tests.support import simulate

LOSS, DATA = nn.CrossEntropyLoss(), blobs(32)
SERIAL = {"workers": 1, "sampling": "ig", "batch_size": 8}


def problem_of(model):
    return psgd.TorchProblem(model, LOSS, DATA, DATA)


def test_a_fused_optimizer_goes_on_as_after_a_plain_loop():
    ours, theirs = small_cnn(0), small_cnn(0)
    own, other = (torch.optim.Adam(model.parameters(), fused=True) for model in (ours, theirs))
    assert simulate(problem_of(ours), optimizer=own, **SERIAL).config["options"]["memory_format"] == "channels_last"
    plain_loop(ours, DATA, own, 4)
    plain_loop(theirs, DATA, other, 8)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def test_compiled_parts_leave_no_trace_in_the_names():
    model = small_cnn()
    model[5] = torch.compile(model[5], backend="eager")
    run = simulate(problem_of(torch.compile(model, backend="eager")), updates=2, memory_format="contiguous")
    assert run.weights.keys() == small_cnn().state_dict().keys()
    assert (run.weights["5.bias"] == model[5].bias.detach().numpy()).all()


class Interpolating(torch.optim.Optimizer):
    """Schedule-free SGD: it steps z, averages that into x, and takes its gradients between the two."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "steps": 0, "training": False})

    @torch.no_grad()
    def _move(self, training, share):
        group = self.param_groups[0]
        for parameter in self.state if group["training"] != training else ():
            parameter.lerp_(self.state[parameter]["z"], share)
        group["training"] = training

    def train(self):
        self._move(True, 0.1)

    def eval(self):
        self._move(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        assert group["training"]
        group["steps"] += 1
        for parameter in group["params"]:
            z = self.state[parameter].setdefault("z", parameter.clone())
            parameter.lerp_(z, 1 / group["steps"]).add_(
                parameter.grad, alpha=0.1 * (0.9 * (1 - 1 / group["steps"]) - 1)
            )
            z.sub_(parameter.grad, alpha=0.1)


def test_a_schedule_free_optimizers_average_is_evaluated_saved_and_trained_on():
    ours, theirs = small_cnn(0), small_cnn(0)
    own, other = Interpolating(ours.parameters()), Interpolating(theirs.parameters())
    for _ in range(2):
        run = simulate(problem_of(ours), optimizer=own, epochs=3, **SERIAL)
        other.train()
        plain_loop(theirs.train(), DATA, other, 12)
        other.eval()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)
        assert run.summary["test_loss"] == pytest.approx(LOSS(theirs.eval()(DATA[:][0]), DATA[:][1]).item(), rel=1e-4)
        assert psgd.replay(run, problem_of(small_cnn(0)), optimizer=Interpolating).identical


def test_a_tensor_step_size_replays_and_resumes():
    options = {"lr_scheduler": lambda o: torch.optim.lr_scheduler.StepLR(o, 2, 0.7), "lr_scheduler_interval": "update"}
    for updates in (5, 9):
        optimizer = torch.optim.Adam((model := small_cnn()).parameters(), torch.tensor(0.01))
        run = simulate(problem_of(model), optimizer=optimizer, updates=updates, out="run", resume=True, **options)
    assert psgd.replay(run, problem_of(small_cnn())).identical
    assert optimizer.param_groups[0]["lr"].item() == pytest.approx(0.01 * 0.7**4)


def hooked(model):
    optimizer, average = torch.optim.SGD(model.parameters(), 0.1), torch.optim.swa_utils.AveragedModel(model)
    optimizer.register_step_pre_hook(lambda *_: [nn.utils.clip_grad_value_(model.parameters(), 0.01), None][1])
    optimizer.register_step_post_hook(lambda *_: average.update_parameters(model))
    return optimizer, average


def test_hooks_that_close_over_the_model_see_the_servers_weights_and_replay():
    ours, theirs, again = (small_cnn(0) for _ in range(3))
    (own, average), (other, expected) = hooked(ours), hooked(theirs)
    run = simulate(problem_of(ours), optimizer=own, epochs=2, **SERIAL)
    plain_loop(theirs, DATA, other, 8)
    torch.testing.assert_close(list(average.parameters()), list(expected.parameters()))
    with pytest.raises(psgd.InputError, match="with hooks"):
        psgd.replay(run, problem_of(again))
    assert psgd.replay(run, problem_of(again), optimizer=hooked(again)[0]).identical


class Remembers(torch.optim.SGD):
    """Its step depends on state outside `state_dict`, and on a list within it."""

    def __init__(self, parameters, extra=None):
        super().__init__(parameters, 0.1)
        self.steps, self.extra = 0, extra

    def step(self):
        first = self.param_groups[0]["params"][0]
        recent = self.state[first].setdefault("recent", [])
        recent.append(first.grad.norm().item())
        self.steps += 1
        first.grad.mul_(sum(recent) / self.steps)
        if self.extra:
            self.extra(self, first)
        super().step()


def test_all_of_an_optimizers_plain_state_survives_a_resume():
    straight = simulate(problem_of(small_cnn()), optimizer=Remembers, updates=8, **SERIAL)
    for updates in (4, 8):
        own = Remembers((model := small_cnn()).parameters())
        run = simulate(problem_of(model), optimizer=own, updates=updates, out="run", resume=True, **SERIAL)
    torch.testing.assert_close(run.weights, straight.weights, rtol=0, atol=0)
    assert own.steps == 8


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda o, p: o.state[p].update(draws=torch.Generator()), r"cannot hold .*'draws'.*Generator"),
        (lambda o, p: vars(o).setdefault("draws", random.Random(0)).random(), "Remembers.draws changed"),
    ],
)
def test_other_state_is_refused_and_not_dropped(extra, message):
    with pytest.raises(psgd.InputError, match=message):
        for updates in (2, 4):
            simulate(
                problem_of(small_cnn()),
                optimizer=lambda p: Remembers(p, extra),
                updates=updates,
                out="run",
                resume=True,
            )


@pytest.mark.parametrize(("interval", "halvings"), [(None, 7), ("epoch", 1)])
def test_a_plateau_needs_no_interval_and_heeds_one(interval, halvings):
    def halving(optimizer):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)

    own = torch.optim.SGD((model := small_cnn()).parameters(), 0.01)
    options = {"lr_scheduler": halving, "lr_scheduler_interval": interval, "eval_every": 1}
    simulate(problem_of(model), optimizer=own, epochs=2, **options, **SERIAL)
    assert own.param_groups[0]["lr"] == 0.01 / 2**halvings


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.settings, self.then = argparse.Namespace(steps=2), torch.optim.lr_scheduler.StepLR(optimizer, 3)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch > self.settings.steps:
            self.then.step()
        return [group["lr"] for group in self.optimizer.param_groups]


def plateau(optimizer):
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)


@pytest.mark.parametrize("scheduler", [WarmUp, plateau])
def test_a_scheduler_resumes_exactly_and_another_is_refused(scheduler):
    options = SERIAL | {"optimizer": "adam", "lr_scheduler": scheduler, "lr_scheduler_interval": "update"}
    straight = simulate(problem_of(small_cnn()), updates=10, **options)
    for updates in (5, 10):
        run = simulate(problem_of(small_cnn()), updates=updates, out="run", resume=True, **options)
    torch.testing.assert_close(run.weights, straight.weights, rtol=0, atol=0)
    options["lr_scheduler"] = torch.optim.lr_scheduler.ConstantLR
    with pytest.raises(psgd.InputError, match=r"scheduler was \w+ and is ConstantLR"):
        simulate(problem_of(small_cnn()), updates=12, out="run", resume=True, **options)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters)
        self.param_groups = self.inner.param_groups


def with_another_step(parameters):
    optimizer = torch.optim.SGD(parameters)
    optimizer.step = lambda: None
    return optimizer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": Wrapper}, "Wrapper wraps an optimizer"),
        ({"optimizer": with_another_step}, "step was replaced"),
        ({"optimizer": lambda: None}, "take the parameters"),
        ({"device": "cuda"}, "needs a GPU"),
    ],
)
def test_what_psgd_cannot_take_is_named(options, message, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(psgd.InputError, match=message):
        simulate(problem_of(small_cnn()), **options)
    assert not list(tmp_path.iterdir())
