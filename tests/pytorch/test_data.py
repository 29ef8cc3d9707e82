import functools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import psgd
from tests.pytorch.models import OneAtATime, blobs, small_cnn
from tests.support import simulate

LOSS = nn.CrossEntropyLoss()
DATA = blobs(30)
IMAGES, LABELS = DATA.tensors


def by_keys(model, batch):
    return LOSS(model(batch["image"]), batch["label"])


def weights_from(**parts):
    problem = psgd.TorchProblem(small_cnn(), **({} if "compute_loss" in parts else {"loss_fn": LOSS}), **parts)
    return simulate(problem, updates=8, batch_size=8, partition="label", workers=2, eval_every="never").weights


@functools.cache
def usual_weights():
    return weights_from(train_data=DATA)


@pytest.mark.parametrize(
    "parts",
    [
        {"train_data": (IMAGES, LABELS)},
        {"train_data": (IMAGES.double().numpy(), LABELS.int().numpy())},
        {"train_data": OneAtATime(DATA)},
        {"train_data": list(DATA)},
        {"train_data": Subset(Subset(TensorDataset(IMAGES.flip(0), LABELS.flip(0)), range(30)), range(29, -1, -1))},
        {"train_data": {"image": IMAGES, "label": LABELS}, "compute_loss": by_keys},
        {"train_data": [{"image": image, "label": label} for image, label in DATA], "compute_loss": by_keys},
        {"train_data": DATA, "collate_fn": lambda samples: tuple(map(torch.stack, zip(*samples, strict=True)))},
    ],
)
def test_every_form_of_the_same_data_gives_the_same_weights(parts):
    np.testing.assert_equal(weights_from(**parts), usual_weights())


def test_a_subclass_that_transforms_its_samples_is_not_bypassed():
    class Doubled(TensorDataset):
        def __getitem__(self, row):
            return 2 * IMAGES[row], LABELS[row]

    np.testing.assert_equal(
        weights_from(train_data=Doubled(*DATA.tensors)), weights_from(train_data=(2 * IMAGES, LABELS))
    )


def test_each_job_has_its_own_draws_from_every_generator_and_a_seed_repeats_them():
    def draws(seed):
        seen = []
        data = OneAtATime(
            blobs(1), lambda image: [seen.append((torch.rand(()).item(), np.random.rand(), random.random())), image][1]
        )
        simulate(psgd.TorchProblem(small_cnn(), LOSS, data), workers=3, updates=20, eval_every="never", seed=seed)
        return np.array(seen[-21:-1])

    first = draws(0)
    assert all(len(set(column)) == 20 for column in first.T)
    assert (first == draws(0)).all() and not (first == draws(1)).any()


def test_metrics_are_means_over_the_whole_test_set():
    model, test = small_cnn(), blobs(50, seed=1)
    problem = psgd.TorchProblem(
        model, LOSS, DATA, test,
        metrics={"top_score": lambda output, target: output.max(1).values.mean()},
        evaluate=lambda model: {"bias": model[5].bias[0]},
    )  # fmt: skip
    summary = simulate(problem, updates=5, batch_size=8).summary
    scores = model.eval()(test.tensors[0])
    loss = LOSS(model(IMAGES), LABELS)
    expected = {
        "loss": loss,
        "grad_norm": torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())]).norm(),
        "test_loss": LOSS(scores, test.tensors[1]),
        "test_accuracy": (scores.argmax(1) == test.tensors[1]).double().mean(),
        "test_top_score": scores.max(1).values.mean(),
        "bias": model[5].bias[0],
    }
    assert {name: summary[name] for name in expected} == pytest.approx({n: v.item() for n, v in expected.items()}, 1e-4)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"train_data": Stream()}, "every worker would read all of it"),
        ({"train_data": DataLoader(Stream())}, "every worker would read all of it"),
        ({"train_data": lambda: DATA}, "two arguments"),
        ({"test_data": iter(DATA)}, "only once"),
        ({"train_data": None}, "must be a Dataset"),
        ({"train_data": []}, "is empty"),
        ({"train_data": (IMAGES, LABELS[1:])}, "differ in length"),
        ({"train_data": {"image": IMAGES, "label": LABELS}}, "use compute_loss"),
        ({"loss_fn": nn.CrossEntropyLoss}, "pass an instance"),
        ({"loss_fn": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"loss_fn": lambda output, target: output.sum().detach()}, "detached"),
        ({"compute_loss": by_keys}, "either"),
        ({"model": nn.Flatten()}, "no parameter"),
        ({"evaluate": lambda model: {"=1+1": 2}}, "cannot be named"),
    ],
)
def test_what_cannot_work_is_refused_with_advice(parts, message):
    with pytest.raises(psgd.InputError, match=message):
        simulate(psgd.TorchProblem(**{"model": small_cnn(), "loss_fn": LOSS, "train_data": DATA} | parts))
