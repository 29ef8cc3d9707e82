import pytest
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

from psgd.pytorch.fast_dropout import FastDropout


def unchanged(function):
    def call(*arguments, **keywords):
        with torch._C.DisableTorchFunction():
            return function(*arguments, **keywords)

    return call


STOCK, STOCK_ATTENTION = unchanged(functional.dropout), unchanged(functional.scaled_dot_product_attention)
PADDING = torch.arange(40) < torch.tensor([40, 25, 0]).view(3, 1, 1, 1)


@pytest.fixture(autouse=True)
def substituted():
    torch.manual_seed(0)
    with FastDropout(1):
        yield


def seeded(function, *arguments, **keywords):
    torch.manual_seed(1)
    return function(*arguments, **keywords)


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_each_number_is_dropped_independently_and_the_rest_are_scaled(p):
    ones = torch.ones(999, 1001, requires_grad=True)
    first, second = seeded(functional.dropout, ones, p), functional.dropout(ones, p)
    assert not first.equal(seeded(STOCK, ones, p))
    assert first.unique().tolist() == [0, pytest.approx(1 / (1 - p))]
    assert torch.autograd.grad(first.sum(), ones)[0].equal(first)
    dropped = (first == 0).flatten()
    for events, chance in (dropped, p), (dropped[1::2] & dropped[:-1:2], p * p), (first + second == 0, p * p):
        expected = events.numel() * chance
        assert abs(events.sum() - expected) < 5 * expected**0.5


@pytest.mark.parametrize(
    "view", [lambda x: x.permute(0, 2, 3, 1), lambda x: x[:, ::2, 1:], lambda x: x[:1].expand(9, -1, -1, -1)]
)
def test_any_strides_will_do(view):
    inputs = view(torch.rand(4, 10, 30, 30) + 1)
    ratios = functional.dropout(inputs, 0.5) / inputs
    assert ratios.unique().tolist() == [0, 2] and abs(ratios.mean() - 1) < 0.05
    assert not ratios[0].equal(ratios[1])


def test_in_place_and_under_checkpointing_the_mask_is_the_same():
    inputs = torch.randn(100, 100, requires_grad=True)
    expected = seeded(functional.dropout, inputs)
    copy = inputs.detach().clone()
    assert seeded(functional.dropout, copy, inplace=True) is copy and copy.equal(expected)
    again = seeded(checkpoint, lambda x: functional.dropout(x).square(), inputs, use_reentrant=False)
    assert torch.autograd.grad(again.sum(), inputs)[0].equal(4 * expected)


@pytest.mark.parametrize(
    "arguments",
    [
        (torch.ones(100, 100), 0.5, False),
        (torch.ones(100, 100), 0.0),
        (torch.ones(100, 100), 0.001),
        (torch.ones(100, 100), 1.0),
        (torch.ones(100, 100, dtype=torch.bfloat16),),
        (torch.ones(10, 10),),
    ],
)
def test_all_else_is_left_to_torch(arguments):
    assert seeded(functional.dropout, *arguments).equal(seeded(STOCK, *arguments))


@pytest.mark.parametrize(("mask", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 10)])
def test_torchs_own_masks_keep_their_meaning(mask, diagonal):
    query, key, value = (torch.randn(3, 4, rows, 8) for rows in (30, 40, 40))
    expected = STOCK_ATTENTION(query, key, value, torch.ones(30, 40, dtype=torch.bool).tril(diagonal))
    torch.testing.assert_close(functional.scaled_dot_product_attention(query, key, value, mask(30, 40)), expected)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"is_causal": True, "enable_gqa": False},
        {"scale": 0.7, "attn_mask": PADDING},
        {"attn_mask": PADDING.float().log()},
        {"attn_mask": torch.linspace(-2, 2, 30 * 40).view(30, 40).requires_grad_()},
    ],
)
def test_attention_is_torchs_own_but_for_the_mask(keywords):
    query, key, value = (torch.randn(3, 4, rows, 8, requires_grad=True) for rows in (30, 40, 40))
    weights = STOCK_ATTENTION(query, key, torch.eye(40).expand(3, 4, 40, 40), **keywords)
    expected = seeded(functional.dropout, weights.contiguous(), 0.3) @ value
    found = seeded(functional.scaled_dot_product_attention, query, key, value, dropout_p=0.3, **keywords)
    wanted = [t for t in (query, key, value, keywords.get("attn_mask")) if t is not None and t.requires_grad]
    results = [(output, *torch.autograd.grad(output.square().sum(), wanted)) for output in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("heads", "keywords"), [(4, {}), (2, {"dropout_p": 0.3, "enable_gqa": True}), (4, {"dropout_p": 1.0})]
)
def test_other_attention_is_left_to_torch(heads, keywords):
    arguments = (torch.randn(3, 4, 30, 8), *torch.randn(2, 3, heads, 40, 8))
    found = seeded(functional.scaled_dot_product_attention, *arguments, **keywords)
    assert found.equal(seeded(STOCK_ATTENTION, *arguments, **keywords))


def test_a_transformer_layer_still_compiles_whole():
    layer, inputs = torch.nn.TransformerEncoderLayer(64, 4, 256), torch.randn(40, 8, 64)
    compiled = torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)
    assert compiled(inputs).shape == inputs.shape and not compiled(inputs).equal(compiled(inputs))
