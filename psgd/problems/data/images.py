"""Labelled images, as the readers of MNIST's and CIFAR-10's formats return them."""

from typing import NamedTuple

import numpy as np

from psgd.errors import InputError

CLASSES = 10


class Images(NamedTuple):
    pixels: np.ndarray  # bytes, images × channels × height × width
    labels: np.ndarray


def check_labels(source: object, labels: np.ndarray) -> None:
    if not len(labels):
        raise InputError(f"{source} holds no images")
    if labels.max() >= CLASSES:
        first = int(np.argmax(labels >= CLASSES))
        raise InputError(
            f"{source}: image {first + 1} has the label {labels[first]}; labels run from 0 to {CLASSES - 1}"
        )
