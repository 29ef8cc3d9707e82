"""Serial training recipes. Of them, only `cnn` and `transformer` helped to choose the overlap rule's constants.

Step sizes were chosen with `python benchmarks/quality.py --step-sizes`, which runs one worker only.
"""

import ast
import copy
import functools
import math
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import nn, optim
from torch.nn import functional
from workloads import FASHION

import psgd
from psgd.problems.data.images import read_idx_folder

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import nanogpt

Pair = tuple[torch.Tensor, torch.Tensor]

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "unittest")
TOKENS = 10


class Recipe(NamedTuple):
    problem: Callable[[], psgd.TorchProblem]
    optimizer: Callable[[nn.Module, float], optim.Optimizer]
    lr: float
    schedule: Callable[[float], float]  # the factor on `lr`, given the part of all gradients that is done
    gradients: int
    batch_size: int
    clip_grad_norm: float | None = None

    def scheduler(self, optimizer: optim.Optimizer, updates: int) -> optim.lr_scheduler.LRScheduler:
        # Taken at each update's middle, so that none of a few updates has a step size of 0.
        return optim.lr_scheduler.LambdaLR(optimizer, lambda k: self.schedule(min(1, (k + 0.5) / updates)))

    def options(self, model: nn.Module, gradients_per_update: int = 1, lr_factor: float = 1) -> dict[str, Any]:
        """For `psgd.train`."""
        updates = max(1, self.gradients // gradients_per_update)
        return {
            "updates": updates, "batch_size": self.batch_size, "clip_grad_norm": self.clip_grad_norm,
            "optimizer": self.optimizer(model, self.lr * lr_factor), "lr_scheduler_interval": "update",
            "lr_scheduler": lambda optimizer: self.scheduler(optimizer, updates),
        }  # fmt: skip


def cosine(done: float) -> float:
    return math.cos(math.pi * done / 2) ** 2


def triangle(done: float) -> float:
    """Up over the first tenth, and down to 0."""
    return min(done / 0.1, (1 - done) / 0.9)


def one_drop(done: float) -> float:
    return 1.0 if done < 0.75 else 0.1


@functools.cache
def _fashion() -> tuple[Pair, Pair]:
    """All training images and 2,000 test images, at 14×14."""

    def shrink(pixels: torch.Tensor, labels: torch.Tensor) -> Pair:
        return functional.avg_pool2d(pixels.view(-1, 1, 28, 28) / 255, 2), labels.long()

    train, test = ((torch.tensor(pixels), torch.tensor(labels)) for pixels, labels in read_idx_folder(Path(FASHION)))
    return shrink(*train), shrink(test[0][:2000], test[1][:2000])


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.long = nn.Sequential(_normed(inputs, outputs, 3, 2), nn.ReLU(), _normed(outputs, outputs, 3))
        self.short = _normed(inputs, outputs, 1, 2)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.long(images) + self.short(images))


def resnet() -> psgd.TorchProblem:
    model = nn.Sequential(
        _normed(1, 8, 3), nn.ReLU(), _Block(8, 16), _Block(16, 32),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10),
    )  # fmt: skip
    return psgd.TorchProblem(model, nn.CrossEntropyLoss(), *_fashion())


class _NextLetter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters, self.head = nn.Embedding(128, 24), nn.Linear(96, 128)
        self.lstm = nn.LSTM(24, 96, batch_first=True)

    def forward(self, letters: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.letters(letters))[0]).mT


def _split(inputs: torch.Tensor, targets: torch.Tensor) -> tuple[Pair, Pair]:
    """Every tenth run of 10 rows is for testing, so that few test rows have a neighbour in the training data."""
    held = torch.arange(len(inputs)) // 10 % 10 == 0
    return (inputs[~held], targets[~held]), (inputs[held], targets[held])


def lstm() -> psgd.TorchProblem:
    """It predicts the next character of Python's language reference."""
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    letters = torch.tensor(list(" ".join(" ".join(paragraphs).split()).encode("ascii", "ignore")))
    rows = letters[: len(letters) // 25 * 25].view(-1, 25)
    return psgd.TorchProblem(_NextLetter(), nn.CrossEntropyLoss(), *_split(rows[:, :-1], rows[:, 1:]))


def _docstring_lines(package: str) -> list[str]:
    """Those of a package of Python's that are long enough to need no padding."""
    lines = [
        line.strip()
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        for line in (ast.get_docstring(node) or "").splitlines()
    ]
    return [line for line in dict.fromkeys(lines) if len(line.split()) >= TOKENS - 2]


@functools.cache
def _pretrained() -> tuple[nn.Module, tuple[Pair, Pair]]:
    """The encoder's last layer, and what the frozen layers below it make of each line."""
    from transformers import AutoModel, AutoTokenizer  # the other recipes do without it

    lines, labels = zip(*((line, k) for k, name in enumerate(PACKAGES) for line in _docstring_lines(name)), strict=True)
    tokens = AutoTokenizer.from_pretrained(ENCODER)(list(lines), max_length=TOKENS, truncation=True)["input_ids"]
    encoder = AutoModel.from_pretrained(ENCODER)
    last = encoder.encoder.layer.pop(-1)
    with torch.no_grad():
        states = torch.cat([encoder(part).last_hidden_state for part in torch.tensor(tokens).split(256)])
    return last, _split(states, torch.tensor(labels))


class _Classifier(nn.Module):
    def __init__(self, layer: nn.Module, width: int) -> None:
        super().__init__()
        self.layer, self.head = layer, nn.Linear(width, len(PACKAGES))

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return self.head(self.layer(states).mean(1))


def finetune() -> psgd.TorchProblem:
    """MiniLM learns which package a line of documentation is from. It trains its last attention block and a head."""
    pretrained, (train, test) = _pretrained()
    layer = copy.deepcopy(pretrained).train()
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name.startswith("attention.") or parameter.ndim == 1)
    return psgd.TorchProblem(_Classifier(layer, train[0].shape[-1]), nn.CrossEntropyLoss(), train, test)


def autoencoder() -> psgd.TorchProblem:
    model = nn.Sequential(
        nn.Linear(196, 96), nn.ELU(), nn.Linear(96, 16), nn.Linear(16, 96), nn.ELU(), nn.Linear(96, 196), nn.Sigmoid()
    )
    train, test = (images.flatten(1) for images, _ in _fashion())
    return psgd.TorchProblem(model, nn.MSELoss(), (train, train), (test, test))


def cnn() -> psgd.TorchProblem:
    """411,914 parameters, most of them in one dense layer."""
    model = nn.Sequential(
        _normed(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), _normed(16, 32, 3), nn.ReLU(),
        nn.Flatten(), nn.Linear(32 * 7 * 7, 256), nn.ReLU(), nn.Linear(256, 10),
    )  # fmt: skip
    return psgd.TorchProblem(model, nn.CrossEntropyLoss(), *_fashion())


def gpt(width: int) -> psgd.TorchProblem:
    train, test = nanogpt.windows()
    return psgd.TorchProblem(nanogpt.GPT(width), nanogpt.next_letter_loss, train.tensors, test.tensors)


class _Tastes(nn.Module):
    def __init__(self, users: int, items: int) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(users, 16, sparse=True), nn.Embedding(items, 16, sparse=True)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, pairs: torch.Tensor) -> torch.Tensor:
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


def recommender() -> psgd.TorchProblem:
    """Matrix factorisation of made-up ratings: tastes of rank 4 plus noise, with a few items far more popular."""
    source, users, items, ratings = torch.Generator().manual_seed(0), 20_000, 5_000, 2_000_000
    who = torch.randint(users, (ratings,), generator=source)
    what = (torch.rand(ratings, generator=source) ** 2 * items).long()
    tastes, traits = (torch.randn(count, 4, generator=source) for count in (users, items))
    stars = (tastes[who] * traits[what]).sum(1) / 2 + 0.5 * torch.randn(ratings, generator=source)
    pairs = torch.stack([who, what], 1)
    return psgd.TorchProblem(
        _Tastes(users, items), nn.MSELoss(), (pairs[9999:], stars[9999:]), (pairs[:9999], stars[:9999])
    )


def _adagrad(model: nn.Module, lr: float) -> optim.Optimizer:
    return optim.Adagrad(model.parameters(), lr)


def _nesterov(model: nn.Module, lr: float) -> optim.Optimizer:
    return optim.SGD(model.parameters(), lr, momentum=0.9, nesterov=True, weight_decay=5e-4)


def _adam(model: nn.Module, lr: float) -> optim.Optimizer:
    return optim.Adam(model.parameters(), lr)


def _grouped_adamw(model: nn.Module, lr: float) -> optim.Optimizer:
    """The new head takes ten times the step size, and only matrices decay."""
    groups = [
        {
            "params": [parameter],
            "lr": 10 * lr if name.startswith("head.") else lr,
            "weight_decay": 0.01 if parameter.ndim > 1 else 0.0,
        }
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    ]
    return optim.AdamW(groups)


def _rmsprop(model: nn.Module, lr: float) -> optim.Optimizer:
    return optim.RMSprop(model.parameters(), lr)


RECIPES = {
    "resnet": Recipe(resnet, _nesterov, 0.1, cosine, 1280, 32),
    "lstm": Recipe(lstm, _adam, 0.04, cosine, 1280, 16, 1.0),
    "finetune": Recipe(finetune, _grouped_adamw, 0.0004, triangle, 512, 8, 1.0),
    "autoencoder": Recipe(autoencoder, _rmsprop, 0.004, one_drop, 2560, 32),
    "cnn": Recipe(cnn, _nesterov, 0.04, cosine, 1280, 32),
    "transformer": Recipe(functools.partial(gpt, 128), nanogpt.adamw, 0.00125, nanogpt.schedule, 1280, 8, 1.0),
    "recommender": Recipe(recommender, _adagrad, 0.3, lambda done: 1.0, 3840, 512),
    "nanogpt": Recipe(
        functools.partial(gpt, 64),
        nanogpt.adamw,
        nanogpt.LR,
        nanogpt.schedule,
        2000,
        nanogpt.BATCH_SIZE,
        nanogpt.MAX_NORM,
    ),
}
