"""Two LeNets.

Lian, Huang, Li and Liu (2015) train Caffe's on MNIST, and Tran, Nguyen and Tran-Dinh (2021) a dense one on
Fashion-MNIST.
"""

from torch import nn

from psgd.problems.data.download import FASHION_MNIST, MNIST, data_folder
from psgd.problems.data.images import read_idx_folder
from psgd.pytorch.problem import TorchProblem

_FASHION_MEAN, _FASHION_DEVIATION = 0.2860 * 255, 0.3530 * 255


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
    train, test = (images.dataset(scale=1 / 256) for images in read_idx_folder(data_folder(data, MNIST)))
    # The loss is sharpest at the start: without a warm-up, a delay of 3 makes most runs diverge at this step.
    defaults = {"batch_size": 60, "lr": 0.05, "lr_schedule": "warmup:300", "epochs": 3}
    return TorchProblem(lenet_model(), nn.CrossEntropyLoss(), train, test, defaults=defaults)


def lenet_300_100_model() -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10)
    )


def lenet_300_100(data: str | None = None) -> TorchProblem:
    parts = read_idx_folder(data_folder(data, FASHION_MNIST))
    train, test = (images.dataset(_FASHION_MEAN, 1 / _FASHION_DEVIATION) for images in parts)
    defaults = {"batch_size": 256, "lr": 0.05, "epochs": 20}
    return TorchProblem(lenet_300_100_model(), nn.CrossEntropyLoss(), train, test, defaults=defaults)
