"""The models and data that psgd and its peers are timed on, written as a user would write them."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset

from psgd.problems.lenet import lenet as built_in_lenet

# Where Debian's dataset-fashion-mnist puts its files.
FASHION = os.environ.get("FASHION", "/usr/share/datasets/fashion-mnist")


class Workload(NamedTuple):
    model: nn.Module
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    data: Any
    batch_size: int
    optimizer: type[torch.optim.Optimizer] = torch.optim.SGD


def _dense(*widths: int, activation: type[nn.Module]) -> nn.Module:
    layers = [[nn.Linear(*pair), activation()] for pair in zip(widths, widths[1:], strict=False)]  # noqa: RUF007
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


def mlp() -> Workload:
    """46,380 parameters."""
    teacher, student = (_dense(400, 100, 50, 20, 10, activation=nn.Tanh) for _ in range(2))
    inputs = torch.randn(50_000, 400)
    return Workload(student, nn.MSELoss(), TensorDataset(inputs, teacher(inputs).detach()), 32)


def own_loss() -> Workload:
    """`mlp` under a loss function of the user's."""
    return mlp()._replace(loss=lambda outputs, targets: functional.mse_loss(outputs, targets))


class _Skipping(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(400, 64), nn.Linear(64, 10)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()) for _ in range(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


def skips() -> Workload:
    """39,178 parameters, with skip connections and LayerNorm."""
    return mlp()._replace(model=_Skipping())


def separable() -> Workload:
    """Depthwise-separable convolutions with GroupNorm, on random 32×32 images. Nothing was tuned to it."""
    layers: list[nn.Module] = [nn.Conv2d(3, 24, 3, 2, 1)]
    for inputs, outputs in ((24, 48), (48, 96), (96, 96)):
        layers += [nn.Conv2d(inputs, inputs, 3, outputs // inputs, 1, groups=inputs), nn.GroupNorm(4, inputs)]
        layers += [nn.SiLU(), nn.Conv2d(inputs, outputs, 1), nn.SiLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10))
    data = TensorDataset(torch.randn(4096, 3, 32, 32), torch.randint(10, (4096,)))
    return Workload(model, nn.CrossEntropyLoss(), data, 32)


class _Variational(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = _dense(784, 400, 40, activation=nn.ReLU), _dense(20, 400, 784, activation=nn.ReLU)

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mean, log_variance = self.encoder(pixels).chunk(2, 1)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).mean() / 2
        return self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp()), divergence


def _evidence_loss(outputs: Any, pixels: torch.Tensor) -> torch.Tensor:
    return functional.binary_cross_entropy_with_logits(outputs[0], pixels) + outputs[1] / 40


def vae() -> Workload:
    """A variational autoencoder of 652,824 parameters. Nothing was tuned to it."""
    pixels = torch.rand(10_000, 784)
    return Workload(_Variational(), _evidence_loss, TensorDataset(pixels, pixels), 128)


def lenet() -> Workload:
    """431,080 parameters, on Fashion-MNIST."""
    problem = built_in_lenet(FASHION)
    return Workload(problem.model, nn.CrossEntropyLoss(), problem.train_data, 60)


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(1000, 128), nn.Linear(128, 10)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)))

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.words(words)).mean(1))


def _on_tokens(model: nn.Module) -> Workload:
    """Sequences of 32 random tokens."""
    words = torch.randint(1000, (20_000, 32))
    return Workload(model, nn.CrossEntropyLoss(), TensorDataset(words, words[:, 0] % 10), 16)


def transformer() -> Workload:
    """525,834 parameters."""
    return _on_tokens(_Transformer())


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(1000, 128), nn.Linear(256, 10)
        self.lstm = nn.LSTM(128, 256, batch_first=True)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.words(words))[0][:, -1])


def lstm() -> Workload:
    """525,834 parameters. Nothing in psgd was tuned to it."""
    return _on_tokens(_Recurrent())


def wide() -> Workload:
    """10,020,874 parameters with little arithmetic for each, which is the hardest case for a server."""
    data = TensorDataset(torch.randn(10_000, 784), torch.randint(10, (10_000,)))
    return Workload(_dense(784, 2048, 2048, 2048, 10, activation=nn.ReLU), nn.CrossEntropyLoss(), data, 32)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.long = nn.Sequential(
            _convolution(inputs, outputs, 3, stride), nn.ReLU(), _convolution(outputs, outputs, 3)
        )
        self.short = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.long(images) + self.short(images))


def resnet() -> Workload:
    """ResNet-18 with 10 classes, 11,181,642 parameters, on random 32×32 images. Nothing was tuned to it."""
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    model = nn.Sequential(
        _convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), *map(_Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10),
    )  # fmt: skip
    data = TensorDataset(torch.randn(4096, 3, 32, 32), torch.randint(10, (4096,)))
    return Workload(model, nn.CrossEntropyLoss(), data, 32)


class _NoisySamples(Dataset):
    def __init__(self, data: TensorDataset) -> None:
        self.inputs, self.targets = data.tensors

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.inputs[row] + 0.01 * torch.randn(400), self.targets[row]


def dataset() -> Workload:
    """`mlp`, from a Dataset class that augments one sample at a time."""
    workload = mlp()
    return workload._replace(data=_NoisySamples(workload.data))


def _popular(rows: int, shape: tuple[int, ...]) -> torch.Tensor:
    """Ids whose frequency falls as one over their rank."""
    return (torch.rand(shape) * math.log(rows)).exp().long().clamp(max=rows) - 1


class _Ratings(nn.Module):
    def __init__(self, users: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, 32, sparse=True) for rows in (users, users // 10))

    def forward(self, pairs: torch.Tensor) -> torch.Tensor:
        user, item = (table(ids) for table, ids in zip(self.tables, pairs.unbind(1), strict=True))
        return (user * item).mean(1)


def ratings(users: int) -> Workload:
    """Matrix factorisation, with a tenth as many items as users."""
    pairs = torch.stack([torch.randint(users, (10**6,)), _popular(users // 10, (10**6,))], 1)
    return Workload(_Ratings(users), nn.MSELoss(), TensorDataset(pairs, torch.rand(10**6)), 256, torch.optim.Adagrad)


class _Clicks(nn.Module):
    SIZES = tuple(round(4 * 250_000 ** (table / 25)) for table in range(26))

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, 16, mode="sum", sparse=True) for rows in self.SIZES)
        self.head = _dense(26 * 16, 256, 64, 1, activation=nn.ReLU)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([table(ids[:, place]) for place, table in enumerate(self.tables)], 1))[:, 0]


def clicks() -> Workload:
    """26 tables of 4 to a million rows, with two ids in each bag, under a dense head. Nothing was tuned to it."""
    ids = torch.stack([_popular(rows, (100_000, 2)) for rows in _Clicks.SIZES], 1)
    data = TensorDataset(ids, torch.rand(100_000).round())
    return Workload(_Clicks(), nn.BCEWithLogitsLoss(), data, 256, torch.optim.Adagrad)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    make.__name__: make
    for make in (mlp, own_loss, skips, separable, vae, lenet, transformer, lstm, wide, resnet, dataset, clicks)
} | {f"ratings-{name}": functools.partial(ratings, 10**power) for name, power in (("10k", 4), ("1m", 6), ("10m", 7))}


def build(name: str, seed: int = 0) -> Workload:
    torch.manual_seed(seed)
    return WORKLOADS[name]()
