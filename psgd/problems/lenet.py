"""Caffe's LeNet, which Lian, Huang, Li and Liu (2015) train on MNIST."""

from torch import nn

from psgd.problems.data.download import MNIST, data_folder
from psgd.problems.data.idx import read_idx_folder
from psgd.problems.image_classifier import image_classifier
from psgd.pytorch.problem import TorchProblem


def lenet_model() -> nn.Sequential:
    """No activation follows the convolutions. Weights are uniform in ±√(3 / fan-in), and biases are 0."""
    model = nn.Sequential(
        nn.Conv2d(1, 20, 5),
        nn.MaxPool2d(2),
        nn.Conv2d(20, 50, 5),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(800, 500),
        nn.ReLU(),
        nn.Linear(500, 10),
    )
    for layer in model:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
            nn.init.zeros_(layer.bias)
    return model


def lenet(data: str | None = None) -> TorchProblem:
    train, test = read_idx_folder(data_folder(data, MNIST))
    # The loss is sharpest at the start: without a warm-up, a delay of 3 makes most runs diverge at this step.
    defaults = {"batch_size": 60, "lr": 0.05, "lr_schedule": "warmup:300", "epochs": 3}
    return image_classifier(lenet_model(), train, test, scale=1 / 256, defaults=defaults)
