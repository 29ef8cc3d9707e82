"""The dense network that Tran, Nguyen and Tran-Dinh (2021) train on Fashion-MNIST."""

from torch import nn

from psgd.problems.data.download import FASHION_MNIST, data_folder
from psgd.problems.data.idx import read_idx_folder
from psgd.problems.image_classifier import image_classifier
from psgd.pytorch.problem import TorchProblem

_MEAN, _DEVIATION = 0.2860 * 255, 0.3530 * 255


def lenet_300_100_model() -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10)
    )


def lenet_300_100(data: str | None = None) -> TorchProblem:
    train, test = read_idx_folder(data_folder(data, FASHION_MNIST))
    defaults = {"batch_size": 256, "lr": 0.05, "epochs": 20}
    return image_classifier(lenet_300_100_model(), train, test, mean=_MEAN, scale=1 / _DEVIATION, defaults=defaults)
