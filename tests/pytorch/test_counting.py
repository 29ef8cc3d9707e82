"""Losses that are a mean over something other than rows."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import psgd
from tests.support import simulate

GENERATOR = torch.Generator().manual_seed(0)
INPUTS, LABELS = torch.randn(4, 5, 30, generator=GENERATOR), torch.randint(3, (4, 30), generator=GENERATOR)
LABELS[0, 2:], LABELS[2] = -100, -100


def by_hand(scores, labels):
    return functional.cross_entropy(scores, labels, reduction="sum") / (labels >= 0).sum()


def right(scores, labels):
    return (scores.argmax(1) == labels)[labels >= 0].float().mean()


WAYS = {
    "module": {"loss_fn": nn.CrossEntropyLoss()},
    "class weights": {"loss_fn": nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]))},
    "function": {"loss_fn": functional.cross_entropy},
    "within a loss": {
        "loss_fn": lambda s, y: functional.cross_entropy(s.mT.flatten(0, 1), y.flatten(), label_smoothing=0.1)
    },
    "scaled": {"loss_fn": lambda scores, labels: 2 * functional.cross_entropy(scores, labels).mean() + 0.1},
    "count=": {"loss_fn": by_hand, "count": lambda batch: (batch[1] >= 0).sum()},
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_four_batches_of_one_equal_one_of_four(way):
    torch.manual_seed(0)
    model, data = nn.Conv1d(5, 3, 1), (INPUTS, LABELS)
    plain, loss = copy.deepcopy(model), way["loss_fn"]
    problem = psgd.TorchProblem(model, train_data=data, test_data=data, metrics={"right": right}, **way)
    run = simulate(problem, batch_size=1, aggregate=4, lr=1)
    loss(plain(INPUTS), LABELS).backward()
    torch.testing.assert_close(model.weight, plain.weight - plain.weight.grad)
    assert run.metrics.grad_norm[0] == pytest.approx(
        nn.utils.get_total_norm([plain.weight.grad, plain.bias.grad]).item(), 1e-5
    )
    expected = loss(model(INPUTS), LABELS).item()
    assert (run.summary["loss"], run.summary["test_loss"]) == pytest.approx((expected, expected))
    accuracy = right(model(INPUTS), LABELS).item()
    assert (run.summary["test_right"], run.summary["test_accuracy"]) == pytest.approx((accuracy, accuracy))
    assert psgd.replay(run, problem).identical


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_batch_that_counts_nothing_moves_nothing(way):
    model = nn.Conv1d(5, 3, 1)
    before = model.weight.clone()
    run = simulate(psgd.TorchProblem(model, train_data=(INPUTS[2:3], LABELS[2:3]), **way), updates=2)
    assert run.status == "finished" and model.weight.equal(before)


def test_nan_in_the_data_is_named_unless_the_model_masks_it():
    rows = torch.ones(20, 3)
    rows[11, 1] = torch.nan
    with pytest.raises(psgd.InputError, match="row 11 of train_data"):
        simulate(psgd.TorchProblem(nn.Linear(3, 1), nn.MSELoss(), (rows, torch.ones(20, 1))))
    masking = psgd.TorchProblem(
        nn.Linear(3, 1), train_data=rows, compute_loss=lambda m, b: m(b.nan_to_num()).square().mean()
    )
    with pytest.raises(psgd.Diverged, match="smaller --lr"):
        simulate(masking, lr=1e3, epochs=50)
