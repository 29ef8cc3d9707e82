import copy
import itertools
import random

import cloudpickle
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import psgd
from psgd.pytorch.stacks.stack import LayerStack
from tests.pytorch.models import gradient_of
from tests.support import simulate

torch.manual_seed(0)
INPUTS, LABELS, TARGETS = torch.randn(70, 24), torch.arange(70) % 5, torch.rand(70, 5)
IMAGES, WIDTH = INPUTS.view(70, 1, 4, 6), 24
CALLS, COUNTER = [], itertools.count()


def stack(*middle, bias=True):
    return nn.Sequential(nn.Linear(24, 16, bias), *middle, nn.Linear(16, 5))


def tied():
    shared = nn.Linear(16, 16)
    return stack(shared, nn.Tanh(), shared)


def with_one_bias_for_all_outputs():
    model = stack()
    model[0].bias.data = torch.tensor(0.1)
    return model


def hooked():
    model = stack(nn.ReLU())
    model[1].register_forward_hook(lambda module, inputs, output: 2 * output)
    return model


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(24, 16), nn.Linear(16, 5)
        self.activation, self.share, self.calls, self.seen = torch.tanh, 0.25, 0, []

    def features(self, x):
        return self.activation(self.first(x))

    def counted(self, x):
        self.calls += 1
        return x

    @property
    def coin(self):
        return random.random() < 0.5


def net(forward, **members):
    return type("Own", (Net,), {"forward": forward} | members)()


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(24, 9), nn.Linear(9, 8), nn.Linear(8, 5)])

    def forward(self, x):
        for place, layer in enumerate(self.layers):
            x = F.gelu(layer(x)) if place < len(self.layers) - 1 else layer(x)
        return x


def only_for_full_batches(self, x):
    x = self.first(x)
    return self.last(x.relu() if len(x) == 32 else x.sigmoid())


def with_skip(self, x):
    x = self.first(x)
    return self.last(x + x.relu())


def ignoring_a_result(self, x):
    x = self.first(x)
    x.relu()
    return self.last(x)


def returning_an_earlier_result(self, x):
    x = self.last(self.first(x))
    x.relu()
    return x


def by_the_data(self, x):
    return self.last(self.first(x).relu() if x[0, 0] > 0 else self.first(x))


@pytest.fixture
def direct_jobs(monkeypatch):
    jobs, gradient = [], LayerStack.gradient
    monkeypatch.setattr(LayerStack, "gradient", lambda *arguments: jobs.append(1) or gradient(*arguments))
    return jobs


def trained_both_ways(model, loss, data, direct_jobs):
    """Returns the model that autograd trained."""
    reference = copy.deepcopy(model)
    by_hand = psgd.TorchProblem(reference, train_data=data, compute_loss=lambda m, batch: loss(m(batch[0]), batch[1]))
    options = {"epochs": 4, "momentum": 0.5, "memory_format": "contiguous"}
    simulate(by_hand, **options)
    assert not direct_jobs
    simulate(psgd.TorchProblem(model, loss, data), **options)
    return reference


@pytest.mark.parametrize(
    ("model", "loss", "data"),
    [
        (stack(nn.Tanh()), nn.MSELoss(), (INPUTS, TARGETS)),
        (stack(nn.Tanh()), nn.CrossEntropyLoss(), (INPUTS, LABELS.where(LABELS > 0, -100))),
        (stack(nn.Tanh()), F.cross_entropy, (INPUTS, TARGETS)),
        (stack(nn.ELU(2.0)), nn.CrossEntropyLoss(label_smoothing=0.1), (INPUTS, LABELS)),
        (stack(nn.ReLU(inplace=True), bias=False), nn.CrossEntropyLoss(TARGETS[0]), (INPUTS, LABELS)),
        (stack(nn.Sequential(nn.SiLU(), nn.Linear(16, 16)), nn.Sigmoid()), F.l1_loss, (INPUTS, TARGETS)),
        (nn.Sequential(stack(), nn.Sigmoid()), nn.BCELoss(), (INPUTS, TARGETS)),
        (nn.Sequential(nn.Flatten(), nn.Dropout(), stack()), nn.MSELoss(reduction="sum"), (IMAGES, TARGETS)),
        (
            nn.Sequential(stack(nn.Dropout(0.3), nn.LeakyReLU(0.2, inplace=True)), nn.LogSoftmax(1)),
            nn.NLLLoss(),
            (INPUTS, LABELS),
        ),
        (stack(nn.Dropout(0.0), nn.Dropout().eval()), nn.MSELoss(), (INPUTS, TARGETS)),
        (nn.Linear(24, 5).double(), nn.MSELoss(), (INPUTS.double(), TARGETS.double())),
        (net(lambda self, x: self.last(F.relu(self.first(x.view(-1, WIDTH))))), F.cross_entropy, (IMAGES, LABELS)),
        (net(lambda self, x: self.last(self.features(x.view(x.size(0), -1)))), F.mse_loss, (IMAGES, TARGETS)),
        (net(lambda s, x: s.last(F.dropout(s.first(x), s.share, s.training))), F.mse_loss, (INPUTS, TARGETS)),
        (
            net(lambda s, x: s.last(s.first(x.float().view(int(x.size(0)), s.width))), width=np.prod((4, 6))),
            F.mse_loss,
            (IMAGES, TARGETS),
        ),
        (net(only_for_full_batches), F.mse_loss, (INPUTS, TARGETS)),
        (Layers(), F.cross_entropy, (INPUTS, LABELS)),
    ],
)
def test_a_stack_of_stock_layers_gets_autograds_gradient_without_its_graph(model, loss, data, direct_jobs):
    reference = trained_both_ways(model, loss, data, direct_jobs)
    assert len(direct_jobs) == 12
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "model",
    [
        stack(nn.Linear(16, 16).requires_grad_(False)),
        stack(nn.BatchNorm1d(16)),
        stack(nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))),
        stack(nn.Unflatten(1, (1, 16)), nn.Linear(16, 16), nn.Flatten()),
        tied(),
        hooked(),
        with_one_bias_for_all_outputs(),
        net(with_skip),
        net(ignoring_a_result),
        net(returning_an_earlier_result),
        net(by_the_data),
        net(lambda self, x: self.last(self.first(x / 2))),
        net(lambda self, x: self.last(x[:, :16])),
        net(lambda self, x: self.last(self.counted(self.first(x)))),
        net(lambda self, x: self.seen.append(1) or self.last(self.first(x))),
        net(lambda self, x: CALLS.append(1) or self.last(self.first(x))),
        net(lambda self, x: self.last(self.first(x)) if next(COUNTER) >= 0 else x),
        net(lambda self, x: self.last(self.first(x).relu() if self.coin else self.first(x))),
        net(lambda self, x: self.last(self.first(x).relu() if random.random() < 0.5 else self.first(x))),
        net(lambda self, x: self.last(self.relu(self.first(x))), relu=Net.counted),
        net(lambda s, x: s.last(s.first(x)), __call__=lambda s, x: s.counted(s.forward(x))),
        net(torch.enable_grad()(lambda self, x: self.last(self.first(x)))),
    ],
)
def test_any_other_model_keeps_running_its_own_code(model, direct_jobs):
    reference = trained_both_ways(model, nn.MSELoss(), (INPUTS, TARGETS), direct_jobs)
    assert not direct_jobs
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "loss", "data"),
    [
        (stack(), lambda output, target: output.square().mean(), (INPUTS, TARGETS)),
        (stack().bfloat16(), nn.MSELoss(), (INPUTS.bfloat16(), TARGETS.bfloat16())),
    ],
)
def test_other_losses_and_types_are_left_to_autograd(model, loss, data, direct_jobs):
    simulate(psgd.TorchProblem(model, loss, data), epochs=1)
    assert not direct_jobs


@pytest.mark.parametrize(
    "takes_all_layers", [lambda self, x: self.training, lambda self, x: len(x) == 32], ids=["mode", "shape"]
)
def test_a_layer_that_autograd_found_unused_is_trained_by_the_next_stack(takes_all_layers, direct_jobs):
    def forward(self, x):
        return self.last(self.first(x)) if self.takes_all_layers(x) else self.first(x)

    model = net(forward, takes_all_layers=takes_all_layers)
    reference = trained_both_ways(model, F.cross_entropy, (INPUTS, LABELS), direct_jobs)
    assert direct_jobs
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-5, atol=1e-7)


def test_a_global_named_like_a_layer_does_not_part_a_script_from_its_ranks():
    """The ranks get only the globals that the code uses, and a replay must take the same way as they did."""
    script = {"__name__": "__main__", "first": INPUTS}
    model = net(eval("lambda self, x: self.last(self.first(x))", script))
    sent = cloudpickle.loads(cloudpickle.dumps(model.forward.__func__))
    assert "first" not in sent.__globals__
    for each in model, net(sent):
        _, is_direct = gradient_of(psgd.TorchProblem(each, F.mse_loss, (INPUTS, TARGETS)))
        assert is_direct


def test_dropout_under_another_name_replays(direct_jobs):
    model = net(lambda self, x: self.last(self.activation(self.first(x))))
    model.activation = F.dropout
    problem = psgd.TorchProblem(model, F.mse_loss, (INPUTS, TARGETS))
    run = simulate(problem, epochs=2)
    torch.rand(1)
    assert direct_jobs and psgd.replay(run, problem).identical


def test_a_hook_on_all_modules_keeps_running(direct_jobs):
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: None):
        simulate(psgd.TorchProblem(stack(), F.mse_loss, (INPUTS, TARGETS)), epochs=1)
    assert not direct_jobs


def test_metrics_that_draw_random_numbers_repeat():
    problem = psgd.TorchProblem(stack(), F.mse_loss, (INPUTS, TARGETS), evaluate=lambda model: {"n": random.random()})
    assert simulate(problem, epochs=2).metrics.n.nunique() == 1
