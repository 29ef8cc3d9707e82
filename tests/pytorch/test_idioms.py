"""Things that ordinary training scripts do. Each model also goes through the pickling that own ranks get."""

import copy
import dataclasses
import pickle
from collections import namedtuple

import pytest
import torch
from torch import nn

import psgd
from psgd.assembly.settling import checked_spec
from psgd.launching import pickling
from tests.pytorch.models import blobs, plain_loop, small_cnn
from tests.support import simulate

LOSS = nn.CrossEntropyLoss()
IMAGES, LABELS = blobs(64).tensors
DATA = torch.utils.data.TensorDataset(IMAGES.flatten(1) - 5, LABELS)


class MaxNorm(nn.Linear):
    def forward(self, inputs):
        self.weight.data = self.weight.data.renorm(2, 0, 100.0)
        return super().forward(inputs)


class Lora(nn.Linear):
    """Merges its adapter into the frozen weight in eval mode."""

    def __init__(self, *shape):
        super().__init__(*shape)
        self.adapter, self.merged = nn.Parameter(torch.zeros_like(self.weight.requires_grad_(False))), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += self.adapter.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + inputs @ self.adapter.T * (not self.merged)


class Auxiliary(nn.Linear):
    def forward(self, inputs):
        return (super().forward(inputs),) if self.training else None


class Assigning(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.1 * parameter.grad.view(-1).view_as(parameter)


def masked():
    model = nn.Linear(32, 3)
    model.weight.register_hook(lambda gradient: gradient * (torch.arange(32) % 2))
    return model


@pytest.mark.parametrize(
    ("make", "optimizer", "loss"),
    [
        (lambda: MaxNorm(32, 3), torch.optim.Adam, LOSS),
        (lambda: Lora(32, 3), torch.optim.Adam, LOSS),
        (masked, torch.optim.Adam, LOSS),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(32, 3)), torch.optim.Adam, LOSS),
        (lambda: Auxiliary(32, 3), torch.optim.Adam, lambda outputs, target: LOSS(outputs[0], target)),
        (lambda: nn.Sequential(nn.Unflatten(1, (2, 4, 4)), nn.Conv2d(2, 3, 4), nn.Flatten()), Assigning, LOSS),
    ],
)
def test_a_model_trains_as_in_a_plain_loop(make, optimizer, loss):
    theirs = make()
    ours = pickle.loads(pickling.dumps(theirs))
    simulate(psgd.TorchProblem(ours, loss, DATA), optimizer=optimizer, workers=1, sampling="ig", batch_size=8, epochs=2)
    plain_loop(theirs, DATA, optimizer(theirs.parameters()), 16, loss=loss)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_conjugated_view_reaches_the_ranks_with_its_values():
    assert pickle.loads(pickling.dumps(torch.tensor([1j]).conj())).tolist() == [-1j]


def test_an_initialisation_from_the_first_batch_is_kept():
    class ActNorm(nn.Linear):
        ready = False

        def forward(self, inputs):
            if self.training and not self.ready:
                self.bias.data.fill_(inputs.mean())
                self.ready = True
            return super().forward(inputs)

    run = simulate(psgd.TorchProblem(ActNorm(32, 3), LOSS, (IMAGES.flatten(1), LABELS)), updates=1)
    assert run.initial_weights["bias"] == pytest.approx(5, abs=0.2)


def test_a_ring_pointer_stays_in_its_range():
    class Queue(nn.Linear):
        def forward(self, inputs):
            assert 0 <= self.queue_ptr < 3
            self.queue_ptr.copy_((self.queue_ptr + 1) % 3)
            return super().forward(inputs)

    model = Queue(32, 3)
    model.register_buffer("queue_ptr", torch.tensor(0))
    assert simulate(psgd.TorchProblem(model, LOSS, DATA), updates=50).status == "finished"


def test_a_forward_pass_that_changes_a_frozen_parameter_is_refused():
    model = nn.Linear(32, 3)
    model.teacher = nn.Parameter(model.bias.detach().clone(), requires_grad=False)
    model.register_forward_pre_hook(lambda model, inputs: [model.teacher.data.lerp_(model.bias.data, 0.1), None][1])
    with pytest.raises(psgd.InputError, match=r"frozen parameter teacher.*buffer"):
        simulate(psgd.TorchProblem(model, LOSS, DATA), workers=1, updates=9)


def test_a_callback_finds_the_evaluated_weights_and_can_do_no_harm():
    def callback(row):
        seen.append((row["test_loss"], LOSS(model.eval()(IMAGES), LABELS).item()))
        return 17

    seen, model = [], small_cnn()
    run = simulate(psgd.TorchProblem(model, LOSS, (IMAGES, LABELS), (IMAGES, LABELS)), epochs=3, callback=callback)
    assert run.status == "finished" and model.training and model[0].num_batches_tracked == 6
    assert len(seen) == 4 and all(reported == pytest.approx(own) for reported, own in seen)


def test_training_on_takes_the_next_seed_and_starting_over_does_not():
    problem = psgd.TorchProblem(nn.Linear(32, 3), LOSS, DATA)
    start = copy.deepcopy(problem.model.state_dict())
    assert [simulate(problem, updates=1).config["options"]["seed"] for _ in range(3)] == [0, 1, 2]
    problem.model.load_state_dict(start)
    assert simulate(problem, updates=1).config["options"]["seed"] == 0


def test_drop_last_spares_batchnorm_a_batch_of_one():
    problem = psgd.TorchProblem(nn.Sequential(nn.Linear(32, 3), nn.BatchNorm1d(3)), LOSS, DATA)
    assert simulate(problem, batch_size=21, epochs=2, drop_last=True).ledger.samples.tolist() == [21] * 6


@pytest.mark.parametrize(
    ("loss", "outputs", "targets", "expected"),
    [
        (nn.CrossEntropyLoss(ignore_index=0), [[0, 1], [0, 1], [1, 0], [0, 1]], [0, 1, 1, 1], 2 / 3),
        (nn.BCEWithLogitsLoss(), [[1], [-1], [0.2], [-2]], [[1.0], [0.0], [1.0], [1.0]], 3 / 4),
    ],
)
def test_accuracy_suits_the_loss(loss, outputs, targets, expected):
    data = torch.tensor(outputs).float(), torch.tensor(targets)
    run = simulate(psgd.TorchProblem(nn.PReLU(), loss, data, data), batch_size=2, updates=1)
    assert run.metrics.test_accuracy[0] == pytest.approx(expected)


def test_a_metric_may_view_a_channels_last_output():
    data, metrics = (IMAGES, IMAGES), {"first": lambda output, target: output.view(-1)[0]}
    run = simulate(psgd.TorchProblem(nn.Conv2d(2, 2, 1), nn.MSELoss(), data, data, metrics=metrics), updates=1)
    assert run.config["options"]["memory_format"] == "channels_last" and "test_first" in run.summary


def test_a_named_tuple_or_a_list_of_columns_is_data():
    named = namedtuple("Batch", "inputs targets")(*DATA.tensors)
    problem = psgd.TorchProblem(
        nn.Linear(32, 3), train_data=named, compute_loss=lambda m, b: LOSS(m(b.inputs), b.targets)
    )
    assert simulate(problem).config["samples"] == 64
    assert simulate(psgd.TorchProblem(nn.Linear(32, 3), LOSS, list(DATA.tensors))).config["samples"] == 64


def test_samples_that_are_objects_count_in_the_fingerprint():
    sample = dataclasses.make_dataclass("Sample", ["inputs", "target"])

    def fingerprint(rows):
        problem = psgd.TorchProblem(nn.Linear(32, 3), LOSS, [sample(*DATA[row]) for row in rows])
        return checked_spec(problem, {}).objective.data.fingerprint()

    assert fingerprint([0, 3]) == fingerprint([0, 3]) != fingerprint([0, 6])


def test_a_leftover_warm_up_and_a_loss_with_parameters_are_refused():
    model = nn.Linear(32, 3)
    optimizer = torch.optim.Adam(model.parameters())
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
    with pytest.raises(psgd.InputError, match="pass that one as lr_scheduler="):
        simulate(psgd.TorchProblem(model, LOSS, DATA), optimizer=optimizer)
    with pytest.raises(psgd.InputError, match="loss_fn has trainable parameters"):
        psgd.TorchProblem(model, nn.Bilinear(3, 3, 1), DATA)
