"""A dense tanh network with its gradient written out, which for small nets is 3 times as fast as autograd."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

Layers = list[tuple[np.ndarray, np.ndarray]]


class DenseNet:
    """The vector holds each layer's weights (inputs × outputs) and then its biases, in float32."""

    def __init__(self, widths: Sequence[int]) -> None:
        self._shapes = list(itertools.pairwise(widths))
        self.dimension = sum((inputs + 1) * outputs for inputs, outputs in self._shapes)
        self._bound: tuple[np.ndarray, np.ndarray, Layers, Layers] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_bound": None}  # pickled views would be views no longer

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        """Gaussian weights of variance 1 / inputs, and no biases."""
        x = np.zeros(self.dimension, np.float32)
        for weights, _ in self.layers(x):
            weights[:] = rng.standard_normal(weights.shape) / np.sqrt(len(weights))
        return x

    def layers(self, vector: np.ndarray) -> Layers:
        layers, start = [], 0
        for inputs, outputs in self._shapes:
            block = vector[start : (start := start + (inputs + 1) * outputs)].reshape(inputs + 1, outputs)
            layers.append((block[:-1], block[-1]))
        return layers

    def predict(self, x: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        return _activations(self.layers(x), inputs)[-1]

    def forward(self, x: np.ndarray, inputs: np.ndarray, out: np.ndarray) -> list[np.ndarray]:
        """The inputs and each layer's outputs, for a `backward` that writes into `out`."""
        if self._bound is None or self._bound[0] is not x or self._bound[1] is not out:
            self._bound = x, out, self.layers(x), self.layers(out)
        return _activations(self._bound[2], inputs)

    def backward(self, activations: list[np.ndarray], gradient: np.ndarray) -> None:
        """`gradient` is the loss's, by the outputs. The activations are overwritten."""
        assert self._bound is not None
        _, _, layers, out = self._bound
        ones = _ones(len(gradient))
        for layer in range(len(layers) - 1, -1, -1):
            below = activations[layer]
            below.T.dot(gradient, out[layer][0])
            ones.dot(gradient, out[layer][1])
            if layer:
                gradient = gradient.dot(layers[layer][0].T)
                below *= below
                below *= gradient
                gradient -= below  # times 1 - tanh²


@functools.lru_cache(8)
def _ones(rows: int) -> np.ndarray:
    """A product with these sums a small batch several times as fast as `sum` does."""
    return np.ones(rows, np.float32)


def _activations(layers: Layers, inputs: np.ndarray) -> list[np.ndarray]:
    activations = [inputs]
    for weights, biases in layers:
        outputs = activations[-1].dot(weights)
        outputs += biases
        if len(activations) < len(layers):
            np.tanh(outputs, outputs)
        activations.append(outputs)
    return activations
