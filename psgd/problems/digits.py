"""A small classifier of 8×8 handwritten digits, which needs no download.

The data is the test part of UCI's "Optical Recognition of Handwritten Digits" (Alpaydin and Kaynak, CC BY 4.0),
as scikit-learn ships it.
"""

from importlib.metadata import distribution
from typing import Any, ClassVar

import numpy as np

from psgd.problems import NumpyProblem
from psgd.problems.dense_net import DenseNet


class Digits(NumpyProblem):
    """A 64-64-10 tanh network under cross-entropy. Every fifth image is kept for the test."""

    defaults: ClassVar[dict[str, Any]] = {"algorithm": "auto", "batch_size": 32, "lr": 0.2, "epochs": 40}
    lr_delay = None

    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        images, test = (images / 8 - 0.6).astype(np.float32), np.arange(len(images)) % 5 == 0
        self.images, self.labels = images[~test], labels[~test]
        self.test_images, self.test_labels = images[test], labels[test]
        self.samples = len(self.images)
        self._net = DenseNet((64, 64, 10))

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        return self._net.initial(rng)

    def gradient(self, x: np.ndarray, rows: np.ndarray, rng: np.random.Generator, out: np.ndarray) -> float:
        activations = self._net.forward(x, self.images.take(rows, 0), out)
        loss, gradient = _cross_entropy(activations[-1], self.labels.take(rows))
        self._net.backward(activations, gradient)
        return loss

    def evaluate(self, x: np.ndarray) -> dict[str, float]:
        scores = self._net.predict(x, self.test_images)
        accuracy = np.mean(scores.argmax(1) == self.test_labels)
        return {"test_loss": _cross_entropy(scores, self.test_labels)[0], "test_accuracy": accuracy}


def _cross_entropy(scores: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean loss, and its gradient by the scores."""
    count = len(labels)
    right = np.arange(count), labels
    scores = scores - scores.max(1, keepdims=True)
    gradient = np.exp(scores)
    totals = gradient.sum(1, keepdims=True)
    loss = float(np.log(totals).sum() - scores[right].sum()) / count
    gradient /= totals * count
    gradient[right] -= 1 / count
    return loss, gradient


def digits() -> Digits:
    # The file that `load_digits` reads. Importing scikit-learn would take longer than all the rest of the start.
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(path), np.int64, delimiter=",")
    return Digits(table[:, :-1], table[:, -1])
