import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import psgd
from psgd.assembly.settling import checked_spec
from tests.pytorch.models import blobs, plain_loop, small_cnn
from tests.support import simulate

LOSS = nn.CrossEntropyLoss()
SERIAL = {"workers": 1, "sampling": "ig", "batch_size": 8, "eval_every": "never"}


def assert_equals_plain_loop(model, data, make_optimizer, steps=12, **options):
    reference = copy.deepcopy(model)
    run = simulate(psgd.TorchProblem(model, LOSS, data), optimizer=make_optimizer, updates=steps, **SERIAL | options)
    plain_loop(reference, data, make_optimizer(reference.parameters()), steps)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)
    return run


def tokens(vocabulary):
    words = torch.randint(vocabulary, (32,), generator=torch.Generator().manual_seed(0))
    return TensorDataset(words, words % 7)


@pytest.mark.parametrize("options", [{}, {"aggregate": 3}, {"algorithm": "incon"}, {"delay": "fixed:16"}])
def test_batchnorm_learns_the_inputs_mean_and_counts_every_job(options):
    problem = psgd.TorchProblem(model := small_cnn(), LOSS, blobs(240), blobs(150, seed=1))
    run = simulate(problem, epochs=10, batch_size=16, lr=0.03, eval_every="never", workers=4, **options)
    saved = safetensors.torch.load_file(run.path / "model.safetensors")
    assert (saved["0.running_mean"] - 5).abs().max() < 0.15
    assert saved["0.num_batches_tracked"].dtype == torch.int64 and saved["0.num_batches_tracked"] == 150
    assert run.summary["test_accuracy"] > 0.85
    torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)


class Partly(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.unused = nn.Linear(32, 8).requires_grad_(False), nn.Linear(8, 3)
        self.heads = nn.ModuleList(nn.Linear(8, 3) for _ in range(2))

    def forward(self, images):
        return self.heads[int(images[0, 0, 0, 0] > 5)](self.frozen(images.flatten(1) - 5))


@pytest.mark.parametrize("optimizer", ["adamw", lambda parameters: torch.optim.AdamW(parameters, weight_decay=0.5)])
def test_a_frozen_layer_and_an_unused_head_stay_bit_identical(optimizer):
    model = Partly()
    before = copy.deepcopy(model.state_dict())
    simulate(psgd.TorchProblem(model, LOSS, blobs(64)), optimizer=optimizer, updates=20, aggregate=2, batch_size=4)
    assert {name.split(".")[0] for name in before if not before[name].equal(model.state_dict()[name])} == {"heads"}


def test_a_head_that_only_some_batches_use_moves_as_in_a_plain_loop():
    assert_equals_plain_loop(Partly(), blobs(64), lambda parameters: torch.optim.AdamW(parameters, lr=0.01))


def tied():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 7))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_have_one_slot_and_the_saved_file_loads():
    model = tied()
    run = assert_equals_plain_loop(model, tokens(7), lambda parameters: torch.optim.Adam(parameters, lr=0.1))
    assert list(run.config["model"]) == ["0.weight", "1.bias"]
    assert model[1].weight is model[0].weight
    tied().load_state_dict(safetensors.torch.load_file(run.path / "model.safetensors"))


def test_tied_weights_are_still_tied_after_a_resume():
    straight, resumed, options = tied(), tied(), SERIAL | {"optimizer": "adam"}
    simulate(psgd.TorchProblem(straight, LOSS, tokens(7)), updates=10, **options)
    simulate(psgd.TorchProblem(tied(), LOSS, tokens(7)), updates=5, out="run", **options)
    simulate(psgd.TorchProblem(resumed, LOSS, tokens(7)), updates=10, out="run", resume=True, **options)
    assert resumed[1].weight is resumed[0].weight and resumed[0].weight.equal(straight[0].weight)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad])
def test_a_sparse_embedding_equals_the_serial_run(kind):
    model = nn.Embedding(1000, 16, sparse=True)
    assert_equals_plain_loop(model, tokens(1000), lambda parameters: kind(list(parameters), lr=0.1))


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(2, 4, 3), nn.Linear(16, 3)

    def forward(self, images):
        return self.head(self.convolution(images - 5).view(len(images), -1))


@pytest.mark.parametrize(
    ("make", "dtype", "memory_format"),
    [
        (lambda: small_cnn().double(), torch.float64, "channels_last"),
        (lambda: small_cnn().bfloat16(), torch.bfloat16, "channels_last"),
        (lambda: small_cnn().to(memory_format=torch.channels_last), torch.float32, "channels_last"),
        (Viewing, torch.float32, "contiguous"),
    ],
)
def test_models_train_and_come_back_in_their_own_dtype_and_strides(make, dtype, memory_format):
    model = make()
    strides = [parameter.stride() for parameter in model.parameters()]
    problem = psgd.TorchProblem(model, LOSS, blobs(96, dtype))
    run = simulate(problem, optimizer=torch.optim.Adam(model.parameters(), 0.01), updates=60, eval_every="never")
    assert run.summary["loss"] < run.metrics.loss[0] / 2
    assert run.config["options"]["memory_format"] == memory_format
    assert [(p.dtype, p.stride()) for p in model.parameters()] == [(dtype, stride) for stride in strides]
    torch.testing.assert_close(safetensors.torch.load_file(run.path / "model.safetensors"), model.state_dict())
    assert psgd.replay(run, problem).identical


class Unusual(nn.Module):
    """Reassigns a buffer, has buffers of odd types, a cache, a scalar parameter and a checkpointed layer."""

    def __init__(self):
        super().__init__()
        self.first, self.head, self.gain = nn.Linear(32, 8), nn.Linear(8, 3), nn.Parameter(torch.tensor(1.0))
        self.register_buffer("mean", torch.zeros(32, dtype=torch.float64))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int32))
        self.register_buffer("large", torch.tensor([2**60 + 1]))
        self.register_buffer("mask", torch.arange(3) > 0)
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, images):
        images = self.cache = images.flatten(1)
        if self.training:
            self.mean = 0.5 * self.mean + 0.5 * images.mean(0)
            self.steps += 1
        return self.gain * checkpoint(self.head, self.first(images - self.mean.float()), use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_unusual_state_equals_the_plain_loop():
    model = Unusual()
    assert_equals_plain_loop(model, blobs(64), lambda parameters: torch.optim.SGD(parameters, lr=0.05))
    assert model.large.item() == 2**60 + 1 and model.steps == 12


def test_lazy_layers_and_recurrent_ones_train():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.memory, self.head = nn.LSTM(4, 8, batch_first=True), nn.LazyLinear(3)

        def forward(self, images):
            return self.head(self.memory(images[:, 0] - 5)[0].flatten(1))

    run = simulate(psgd.TorchProblem(Recurrent(), LOSS, blobs(96)), optimizer="adam", lr=0.02, updates=60)
    assert run.summary["loss"] < run.metrics.loss[0] / 2


def test_a_loss_that_closes_over_the_model_regularises_it():
    model = nn.Linear(1, 1, bias=False)
    problem = psgd.TorchProblem(model, lambda output, target: model.weight.square().sum() / 2, (torch.ones(4, 1),) * 2)
    start = model.weight.item()
    simulate(problem, workers=1, lr=0.5, updates=3)
    assert model.weight.item() == start / 8


def test_training_leaves_modes_gradients_and_generators_as_they_were():
    model = small_cnn()
    model[0].eval()
    model[1].weight.grad = gradient = torch.ones_like(model[1].weight)
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    simulate(psgd.TorchProblem(model, LOSS, blobs(32)), updates=5, threads=threads + 1)
    assert model.training and not model[0].training and model[0].num_batches_tracked == 0
    assert model[1].weight.grad is gradient and gradient.eq(1).all()
    assert torch.get_rng_state().equal(state) and torch.get_num_threads() == threads


def test_a_model_in_eval_mode_is_trained_in_training_mode():
    model = small_cnn().eval()
    simulate(psgd.TorchProblem(model, LOSS, blobs(32)), updates=5)
    assert model[0].num_batches_tracked == 5 and not model.training


def test_a_trial_that_fails_leaves_no_trace_in_tensors_that_are_not_saved():
    (model := nn.Linear(32, 3)).features = torch.zeros(2)
    state = checked_spec(psgd.TorchProblem(model, LOSS, (torch.ones(4, 32), torch.arange(4) % 3)), {}).objective.state
    with pytest.raises(ZeroDivisionError), state.unsaved_state_kept():
        model.features.resize_(3).fill_(1)
        raise ZeroDivisionError
    assert model.features.tolist() == [0, 0]
