"""Caffe's cifar10_full network, which Lian, Huang, Li and Liu (2015) train on CIFAR-10."""

import torch
from torch import nn

from psgd.problems.data.download import CIFAR10, data_folder
from psgd.problems.data.images import read_cifar
from psgd.pytorch.problem import TorchProblem

_ALPHA, _POWER = 5e-5, -0.75


class WithinChannelNorm(nn.Module):
    """x (1 + α/9 × the sum of x² over the zero-padded 3×3 neighbourhood)^−0.75.

    Torch's LocalResponseNorm sums across channels instead. A depthwise convolution, exp and log take about
    half the time of avg_pool2d and pow.
    """

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        channels = x.shape[1]
        window = x.new_full((channels, 1, 3, 3), _ALPHA / 9)
        base = nn.functional.conv2d(x * x, window, x.new_ones(channels), padding=1, groups=channels)
        return x * torch.exp(_POWER * torch.log(base))


def cifar10_full_model() -> nn.Sequential:
    """Pooling rounds up, and an average divides by the window as it is cut at the edge."""
    model = nn.Sequential(
        nn.Conv2d(3, 32, 5, padding=2),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.ReLU(),
        WithinChannelNorm(),
        nn.Conv2d(32, 32, 5, padding=2),
        nn.ReLU(),
        nn.AvgPool2d(3, 2, ceil_mode=True),
        WithinChannelNorm(),
        nn.Conv2d(32, 64, 5, padding=2),
        nn.ReLU(),
        nn.AvgPool2d(3, 2, ceil_mode=True),
        nn.Flatten(),
        nn.Linear(1024, 10),
    )
    for layer in model:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.normal_(layer.weight, std=1e-4 if layer is model[0] else 0.01)
            nn.init.zeros_(layer.bias)
    return model


def cifar10_full(data: str | None = None) -> TorchProblem:
    parts = read_cifar(data_folder(data, CIFAR10))
    mean = parts[0].pixels.mean(0)
    train, test = (images.dataset(mean) for images in parts)
    defaults = {"batch_size": 100, "lr": 0.001, "epochs": 20}
    return TorchProblem(cifar10_full_model(), nn.CrossEntropyLoss(), train, test, defaults=defaults)
