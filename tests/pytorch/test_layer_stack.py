import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import psgd
from psgd.pytorch.layer_stack import LayerStack
from tests.support import simulate

torch.manual_seed(0)
INPUTS, LABELS, TARGETS = torch.randn(70, 24), torch.arange(70) % 5, torch.rand(70, 5)


def stack(*middle, bias=True):
    return nn.Sequential(nn.Linear(24, 16, bias), *middle, nn.Linear(16, 5))


def tied():
    shared = nn.Linear(16, 16)
    return stack(shared, nn.Tanh(), shared)


def hooked():
    model = stack(nn.ReLU())
    model[1].register_forward_hook(lambda module, inputs, output: 2 * output)
    return model


class Wrapped(nn.Sequential):
    """Not torch's own class, so it is left to autograd."""


@pytest.mark.parametrize(
    ("model", "loss", "data", "is_direct"),
    [
        (stack(nn.Tanh()), nn.MSELoss(), (INPUTS, TARGETS), True),
        (stack(nn.ReLU(inplace=True), bias=False), nn.CrossEntropyLoss(TARGETS[0]), (INPUTS, LABELS), True),
        (stack(nn.Sequential(nn.SiLU(), nn.Linear(16, 16)), nn.Sigmoid()), functional.l1_loss, (INPUTS, TARGETS), True),
        (nn.Sequential(stack(), nn.Sigmoid()), nn.BCELoss(), (INPUTS, TARGETS), True),
        (nn.Sequential(nn.Flatten(), stack()), nn.MSELoss(reduction="sum"), (INPUTS.view(70, 4, 6), TARGETS), True),
        (nn.Linear(24, 5).double(), nn.MSELoss(), (INPUTS.double(), TARGETS.double()), True),
        (stack(), nn.MSELoss(), (INPUTS[:, None], TARGETS[:, None]), False),
        (stack(nn.Dropout()), nn.MSELoss(), (INPUTS, TARGETS), False),
        (stack(nn.Linear(16, 16).requires_grad_(False)), nn.MSELoss(), (INPUTS, TARGETS), False),
        (stack(), lambda output, target: output.square().mean(), (INPUTS, TARGETS), False),
        (stack().bfloat16(), nn.MSELoss(), (INPUTS.bfloat16(), TARGETS.bfloat16()), False),
        (tied(), nn.MSELoss(), (INPUTS, TARGETS), False),
        (hooked(), nn.MSELoss(), (INPUTS, TARGETS), False),
    ],
)
def test_a_stack_of_stock_layers_gets_autograds_gradient_without_autograd(model, loss, data, is_direct, monkeypatch):
    calls, gradient = [], LayerStack.gradient
    monkeypatch.setattr(LayerStack, "gradient", lambda *arguments: calls.append(1) or gradient(*arguments))
    reference = Wrapped(copy.deepcopy(model))
    simulate(psgd.TorchProblem(reference, loss, data), epochs=4, momentum=0.5)
    assert not calls
    simulate(psgd.TorchProblem(model, loss, data), epochs=4, momentum=0.5)
    assert bool(calls) == is_direct
    torch.testing.assert_close(model.state_dict(), reference[0].state_dict(), rtol=0, atol=0)
