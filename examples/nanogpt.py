"""A small GPT learns to continue a text, letter by letter. The recipe is a serial loop's, and psgd has its defaults.

python examples/nanogpt.py [TEXT_FILE] [--steps 2000]

Without a file it reads Python's language reference, which comes with Python.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import psgd

CONTEXT, HEADS, LAYERS = 32, 4, 2
BATCH_SIZE, LR, MAX_NORM = 16, 0.0025, 1.0


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.before_attention(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.before_mlp(x))


class GPT(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(LAYERS)), nn.LayerNorm(width))
        for table in (self.letters, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, letters: torch.Tensor) -> torch.Tensor:
        x = self.letters(letters) + self.places.weight[: letters.shape[1]]
        return self.blocks(x) @ self.letters.weight.T


def next_letter_loss(scores: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(scores.flatten(0, 1), following.flatten())


def windows(path: Path | None = None) -> tuple[TensorDataset, TensorDataset]:
    """Of the text's bytes: every one in its first 19 twentieths for training, and the rest cut up for testing."""
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    letters = torch.tensor(list(path.read_bytes() if path else " ".join(" ".join(paragraphs).split()).encode()))
    edge = len(letters) * 19 // 20
    train, test = letters[:edge].unfold(0, CONTEXT + 1, 1), letters[edge:].unfold(0, CONTEXT + 1, CONTEXT)
    return TensorDataset(train[:, :-1], train[:, 1:]), TensorDataset(test[:, :-1], test[:, 1:])


def adamw(model: nn.Module, lr: float = LR) -> torch.optim.Optimizer:
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == decays] for decays in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.99))


def schedule(done: float) -> float:
    """The factor on the step size: a warm-up over the first twentieth, and a cosine down to a tenth."""
    return min(done * 20, 0.55 + 0.45 * math.cos(math.pi * done))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    given = parser.parse_args()
    torch.manual_seed(0)
    model, (train, test) = GPT(), windows(given.text)
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule((step + 0.5) / given.steps))

    problem = psgd.TorchProblem(model, next_letter_loss, DataLoader(train, BATCH_SIZE, shuffle=True), test)
    run = psgd.train(
        problem, updates=given.steps, optimizer=optimizer, clip_grad_norm=MAX_NORM,
        lr_scheduler=scheduler, lr_scheduler_interval="update",
    )  # fmt: skip

    if run.is_main:
        letters = list(b"The ")
        for _ in range(200):
            scores = model(torch.tensor([letters[-CONTEXT:]]))[0, -1]
            letters.append(int(torch.multinomial((scores / 0.7).softmax(0), 1)))
        print(bytes(letters).decode(errors="replace"))


if __name__ == "__main__":
    main()
