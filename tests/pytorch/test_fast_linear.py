import pytest
import torch
from torch import nn
from torch.nn import functional

import psgd
from psgd.pytorch import fast_linear
from psgd.pytorch.faster_kernels import FasterKernels
from tests.pytorch.models import gradient_of
from tests.support import simulate


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """Takes the detour on any processor and at any size, and counts its products."""
    calls, product = [], fast_linear.times_transposed
    monkeypatch.setattr(fast_linear, "pays_here", lambda: True)
    monkeypatch.setattr(fast_linear, "LEAST_PRODUCTS", 1)
    monkeypatch.setattr(fast_linear, "times_transposed", lambda *operands: calls.append(1) or product(*operands))
    return calls


def with_penalty(model, inputs):
    (slope,) = torch.autograd.grad(model(inputs).square().sum(), inputs, create_graph=True)
    return slope.square().sum()


def under_autocast(model, inputs):
    with torch.autocast("cpu"):
        return model(inputs).float().sum()


@pytest.mark.parametrize(
    ("loss_of", "is_routed"),
    [
        (lambda model, inputs: model(inputs).sum(), True),
        (lambda model, inputs: model(inputs.transpose(0, 1)[::2]).square().mean(), True),
        (lambda model, inputs: model[0](inputs[0, 0]).square().sum(), True),
        (lambda model, inputs: model.attention(inputs, inputs, inputs)[0].square().sum(), True),
        (with_penalty, True),
        (under_autocast, False),
        (lambda model, inputs: torch.func.vmap(model)(inputs).square().sum(), False),
    ],
)
def test_gradients_are_those_of_the_stock_layer(loss_of, is_routed, products):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 9), nn.ReLU(inplace=True), nn.Linear(9, 7, bias=False), nn.Tanh())
    vars(model)["attention"] = attention = nn.MultiheadAttention(8, 2)
    inputs = torch.randn(5, 3, 8, requires_grad=True)
    wanted = [inputs, *model.parameters(), *attention.parameters()]
    expected = torch.autograd.grad(loss_of(model, inputs), wanted, materialize_grads=True)
    with FasterKernels(1):
        found = torch.autograd.grad(loss_of(model, inputs), wanted, materialize_grads=True)
    torch.testing.assert_close(found, expected)
    assert bool(products) == is_routed


def test_a_stack_gets_the_same_gradient_from_it(products):
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 2)), (torch.randn(8, 6), torch.randn(8, 2))
    expected = torch.autograd.grad(functional.mse_loss(model(data[0]), data[1]), list(model.parameters()))
    found, is_direct = gradient_of(psgd.TorchProblem(model, nn.MSELoss(), data))
    torch.testing.assert_close(found, list(expected))
    assert is_direct and len(products) == 2 + 5  # a trial pass, and the job


def test_a_run_uses_it_and_replays(products):
    problem = psgd.TorchProblem(nn.Linear(6, 2), nn.MSELoss(), (torch.randn(40, 6), torch.randn(40, 2)))
    assert psgd.replay(simulate(problem, epochs=3), problem).identical
    assert products
