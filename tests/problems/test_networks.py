import math

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

from psgd.problems.cifar10_full import WithinChannelNorm, cifar10_full_model
from psgd.problems.lenet import lenet_300_100_model, lenet_model


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("build", "shape", "count"),
    [
        (lenet_model, (1, 28, 28), 431_080),
        (lenet_300_100_model, (1, 28, 28), 266_610),
        (cifar10_full_model, (3, 32, 32), 89_578),
    ],
)
def test_sizes_and_memory_formats(build, shape, count):
    model, images = build(), 50 * torch.randn(2, *shape)
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    scores = model(images)
    assert scores.shape == (2, 10)
    torch.testing.assert_close(model.to(memory_format=torch.channels_last)(images), scores, rtol=1e-3, atol=1e-4)


def test_initial_weights_are_caffes():
    lenet, cifar = lenet_model(), cifar10_full_model()
    for place, fan_in in [(0, 25), (2, 500), (5, 800), (7, 500)]:
        assert 0.97 < lenet[place].weight.abs().max() / math.sqrt(3 / fan_in) <= 1 + 1e-6
        assert not lenet[place].bias.any()
    for place, deviation in [(0, 1e-4), (4, 0.01), (8, 0.01), (12, 0.01)]:
        assert cifar[place].weight.std().item() == pytest.approx(deviation, rel=0.1)
        assert not cifar[place].bias.any()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_the_norm_is_within_a_channel(memory_format):
    x = (200 * torch.randn(2, 3, 5, 4, dtype=torch.float64)).contiguous(memory_format=memory_format)
    padded = np.pad(x.numpy() ** 2, [(0, 0), (0, 0), (1, 1), (1, 1)])
    sums = sliding_window_view(padded, (3, 3), (2, 3)).sum((4, 5))
    y = WithinChannelNorm()(x)
    np.testing.assert_allclose(y, x.numpy() * (1 + 5e-5 / 9 * sums) ** -0.75, rtol=1e-12)
    assert y.is_contiguous(memory_format=memory_format)


def test_pooling_rounds_up_and_cuts_its_window_at_the_edge():
    pools = [layer for layer in cifar10_full_model() if isinstance(layer, nn.MaxPool2d | nn.AvgPool2d)]
    for pool, side, reduce in zip(pools, (32, 16, 8), (np.max, np.mean, np.mean), strict=True):
        x, starts = np.random.default_rng(0).standard_normal((side, side)), range(0, side, 2)
        expected = [[reduce(x[top : top + 3, left : left + 3]) for left in starts] for top in starts]
        np.testing.assert_allclose(pool(torch.from_numpy(x)[None, None])[0, 0], expected, atol=1e-12)
