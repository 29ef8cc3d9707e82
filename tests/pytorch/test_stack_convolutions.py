import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import psgd
from psgd.host.threads import Threads
from psgd.pytorch.stacks import convolutions
from psgd.pytorch.stacks.recording import record
from psgd.pytorch.stacks.winners import WinnersGradient
from tests.pytorch.models import gradient_of
from tests.support import simulate


@pytest.fixture(autouse=True)
def from_winners(monkeypatch):
    """Takes the kernel at any size, and counts its calls."""
    calls, gradient = [], WinnersGradient.__call__
    monkeypatch.setattr(convolutions, "LEAST_PRODUCTS", 1)
    monkeypatch.setattr(WinnersGradient, "__call__", lambda *arguments: calls.append(1) or gradient(*arguments))
    with Threads().restored() as threads:
        threads.use(1)
        yield calls


class Tutorial(nn.Module):
    """Its view fails on channels-last tensors."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.fc = nn.Conv2d(3, 6, 3), nn.Conv2d(6, 4, 3), nn.Linear(16, 3)
        self.pool = nn.MaxPool2d(2, 2)

    def forward(self, x):
        x = self.pool(F.relu(self.conv1(x)))
        x = F.relu(F.max_pool2d(self.conv2(x), 2))
        return self.fc(x.view(-1, 16))


def check(layers, images, channels_last=True):
    model = nn.Sequential(*layers, nn.Flatten())
    targets = torch.randn_like(model(images))
    expected = torch.autograd.grad(F.mse_loss(model(images), targets), list(model.parameters()))
    found, is_direct = gradient_of(psgd.TorchProblem(model, nn.MSELoss(), (images, targets)), channels_last)
    torch.testing.assert_close(found, list(expected), rtol=1e-4, atol=1e-6)
    return is_direct


@pytest.mark.parametrize("seed", range(40))
def test_the_winners_alone_give_autograds_gradient(seed, from_winners):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    widths, layers = [draw.choice([1, 2, 3, 7, 16, 19]) for _ in range(3)], []
    for inputs, outputs in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        size, stride, padding = ([draw.randint(*span) for _ in "hw"] for span in ((1, 5), (1, 2), (0, 2)))
        pooling = draw.choice([(2,), (3, 2), (3, 3, 1), (2, 3, 0, 2), ((2, 3),), (3, 2, 0, 1, False, True)])
        layers += [nn.Conv2d(inputs, outputs, size, stride, padding, bias=draw.random() < 0.7)]
        layers += [*[nn.ReLU()] * draw.randint(0, 1), nn.MaxPool2d(*pooling)]
    images = torch.randn(draw.randint(1, 3), widths[0], draw.randint(80, 90), draw.randint(80, 90))
    assert check(layers, images, channels_last=seed % 2)
    assert from_winners


@pytest.mark.parametrize(
    ("layers", "is_direct", "kernels"),
    [
        ([nn.Conv2d(4, 4, 3, padding="same"), nn.MaxPool2d(2)], True, 1),
        ([nn.Conv2d(4, 4, 3, padding="valid"), nn.MaxPool2d(2, 1)], True, 0),
        ([nn.Conv2d(4, 4, 3, padding="same", dilation=2), nn.MaxPool2d(2)], True, 0),
        ([nn.Conv2d(4, 4, 3, padding="same", dilation=(1,)), nn.MaxPool2d(2)], True, 1),
        ([nn.Conv2d(4, 4, 3, stride=(2,), padding=[1]), nn.MaxPool2d(2)], True, 1),
        ([nn.Conv2d(4, 32, 1), nn.Conv2d(32, 4, 3, padding=np.uint8(1)), nn.MaxPool2d(2)], True, 1),
        ([nn.Conv2d(4, 4, 3, groups=2), nn.MaxPool2d(2)], True, 0),
        ([nn.Conv2d(4, 4, 3, bias=False), nn.AvgPool2d(2), nn.Tanh(), nn.AdaptiveAvgPool2d(1)], True, 0),
        ([nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), nn.MaxPool2d(2)], False, 0),
        ([nn.Conv2d(4, 4, 2, padding="same"), nn.MaxPool2d(2)], False, 0),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_other_convolutions_take_torchs_kernel(layers, is_direct, kernels, from_winners):
    torch.manual_seed(0)
    assert check([nn.Conv2d(2, 4, 3), *layers], torch.randn(3, 2, 12, 14)) == is_direct
    assert len(from_winners) == kernels


def test_a_window_that_misses_the_image_is_kept_from_the_kernel():
    """Torch gives it a winner outside the image."""
    images = torch.randn(1, 1, 2, 2)
    for padding, pays in (0, True), (1, False):
        model = nn.Sequential(nn.Conv2d(1, 1, 1, padding=1 - padding), nn.MaxPool2d(2, 2, padding, dilation=3))
        assert convolutions.pooling_pays(*record(model, images)) == pays


def test_ties_go_to_the_same_winner_as_in_autograd():
    torch.manual_seed(0)
    blank = F.pad(torch.rand(2, 1, 6, 6), (7,) * 4)
    assert check([nn.Conv2d(1, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(3, 3, 2), nn.MaxPool2d(2)], blank)


@pytest.mark.parametrize(("threads", "kernels"), [(1, 12), (2, 0)])
def test_a_run_replays_and_leaves_several_threads_to_torch(threads, kernels, from_winners):
    torch.manual_seed(0)
    problem = psgd.TorchProblem(Tutorial(), F.cross_entropy, (torch.randn(70, 3, 14, 14), torch.arange(70) % 3))
    run = simulate(problem, epochs=2, threads=threads)
    assert len(from_winners) == kernels
    assert psgd.replay(run, problem).identical


def test_a_run_that_overflows_ends_as_diverged(from_winners):
    problem = psgd.TorchProblem(Tutorial(), F.mse_loss, (torch.randn(70, 3, 14, 14), torch.randn(70, 3)))
    with pytest.raises(psgd.Diverged):
        simulate(problem, epochs=20, lr=1e6, eval_every="never")
    assert from_winners
