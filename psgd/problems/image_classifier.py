"""What the built-in torch problems share: images as tensors, under cross-entropy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from psgd.problems.data.images import Images
from psgd.pytorch.problem import TorchProblem


def image_classifier(
    model: nn.Module,
    train: Images,
    test: Images,
    *,
    mean: float | np.ndarray = 0.0,
    scale: float = 1.0,
    defaults: Mapping[str, Any],
) -> TorchProblem:
    """The model's input is (pixel - mean) × scale, in float32."""

    def dataset(images: Images) -> TensorDataset:
        inputs = np.subtract(images.pixels, mean, dtype=np.float32)
        inputs *= scale
        return TensorDataset(torch.from_numpy(inputs), torch.from_numpy(images.labels.astype(np.int64)))

    return TorchProblem(model, nn.CrossEntropyLoss(), dataset(train), dataset(test), defaults=defaults)
