"""A small CNN with BatchNorm, dropout, augmentation, Adam and a scheduler.

    python examples/cnn_adam.py                 # starts its own ranks
    mpiexec -n 5 python examples/cnn_adam.py    # the same script on four workers

Everything above `problem` is as it would be in a plain training script.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import psgd


class Jittered(Dataset):
    def __init__(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images[row] + 0.1 * torch.randn(1, 8, 8), self.labels[row]


torch.manual_seed(0)  # under mpiexec every rank must make the same split
pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16).float().view(-1, 1, 8, 8), torch.tensor(digits)
train, test = torch.randperm(len(images)).split(1500)

model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(),
    nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
    nn.Flatten(), nn.Dropout(0.2), nn.Linear(512, 10),
)  # fmt: skip
optimizer = torch.optim.Adam(model.parameters(), lr=0.002)

problem = psgd.TorchProblem(
    model, nn.CrossEntropyLoss(), Jittered(images[train], labels[train]), TensorDataset(images[test], labels[test])
)
run = psgd.train(
    problem,
    workers=2,
    epochs=8,
    optimizer=optimizer,
    lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 4),
    lr_scheduler_interval="epoch",
)

if run.is_main:
    accuracy = (model.eval()(images[test]).argmax(1) == labels[test]).float().mean()
    print(f"the model's accuracy: {accuracy:.3f}")
