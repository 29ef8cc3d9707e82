"""Workers on a device. Where there is a GPU these run on it, and everywhere on a CPU that is made to keep copies."""

import copy
import pickle
from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import psgd
from psgd.launching.pickling import dumps
from psgd.pytorch import binding, pickling
from psgd.pytorch.loss import Loss
from psgd.pytorch.tensors import to_device
from tests.pytorch.models import DEVICES, blobs, shop_problem, small_cnn, sparse_and_dense
from tests.support import simulate

LOSS = nn.CrossEntropyLoss()


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.memory, self.head = Repacked(4, 8, batch_first=True), nn.Linear(32, 3)

    def forward(self, images):
        return self.head(self.memory(images[:, 0] - 5)[0].flatten(1))


class Repacked(nn.LSTM):
    """On the CPU too it moves its weights, as cuDNN does."""

    def flatten_parameters(self):
        for weight in self.parameters():
            weight.data = weight.data.clone()
        super().flatten_parameters()


def without_dropout():
    return nn.Sequential(*(layer for layer in small_cnn() if not isinstance(layer, nn.Dropout)))


@pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous chunk")
@pytest.mark.parametrize(
    ("model", "options"),
    [(without_dropout(), {"aggregate": 2}), (Recurrent(), {"local_steps": 2, "wire": "bfloat16"})],
    ids=["cnn", "lstm"],
)
def test_a_device_trains_as_the_cpu_does(device, model, options, monkeypatch):
    def train(device):
        problem = psgd.TorchProblem(copy.deepcopy(model), LOSS, blobs(64), blobs(20))
        return simulate(problem, updates=10, lr=0.05, device=device, **options)

    direct = train("cpu")
    monkeypatch.setattr(binding, "CPU", None)
    staged, tolerance = train(device), 0 if device == "cpu" else 2e-2
    assert direct.summary["loss"] < direct.metrics.loss[0]
    for name, expected in direct.weights.items():
        np.testing.assert_allclose(staged.weights[name], expected, tolerance, tolerance)
    assert staged.summary["grad_norm"] == pytest.approx(direct.summary["grad_norm"], rel=5 * tolerance)


def test_a_graph_on_a_device_trains_as_autograd_does_there(device, monkeypatch, request):
    def train(way):
        problem = psgd.TorchProblem(small_cnn(), LOSS, blobs(60))
        return simulate(problem, batch_size=16, updates=10, device=device, compile=way, seed=0)

    monkeypatch.setattr(binding, "CPU", None)
    if device == "cpu":  # Inductor takes long, and test_graphs.py has it for the CPU
        request.getfixturevalue("without_inductor")
    compiled, eager = train("on"), train("off")
    assert compiled.config["ranks"][0]["engine"] == "compiled"
    for name, expected in eager.weights.items():
        np.testing.assert_allclose(compiled.weights[name], expected, 1e-2, 1e-3)


def test_tables_and_a_loaders_processes_serve_a_device(device):
    tables = shop_problem()
    run = simulate(tables, device=device, optimizer=sparse_and_dense, epochs=9)
    assert run.config["options"]["tables"] and run.summary["loss"] < 0.8 * run.metrics.loss[0]
    loaded = psgd.TorchProblem(small_cnn(), LOSS, DataLoader(list(blobs(64)), 8, True, num_workers=1))
    run = simulate(loaded, device=device, workers=1, epochs=3, eval_every="never")
    assert run.summary["loss"] < run.metrics.loss[0] and psgd.replay(run, loaded, rtol=1e-2)


def test_a_gradient_that_is_not_finite_is_found_on_the_device(device, monkeypatch):
    monkeypatch.setattr(binding, "CPU", None)
    loss = lambda output, target: (output - output.detach()).abs().sqrt().sum()  # noqa: E731
    with pytest.raises(psgd.Diverged, match="not finite"):
        simulate(psgd.TorchProblem(small_cnn(), loss, blobs(64)), device=device)


def test_a_script_that_is_on_the_device_already_trains_on_own_ranks(device):
    """With a tensor in a closure, an optimizer for CUDA graphs, and generators that are the caller's own."""
    model, weights = small_cnn().to(device), torch.tensor([1.0, 2.0, 3.0], device=device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, capturable=True)
    problem = psgd.TorchProblem(model, lambda x, y: nn.functional.cross_entropy(x, y, weights), blobs(64))
    generators = torch if device == "cpu" else torch.cuda
    before = generators.get_rng_state()
    simulate(problem, device=device, optimizer=optimizer)
    run = psgd.train(problem, workers=1, epochs=9, device=device, optimizer=optimizer, pipeline="on", quiet=True)
    assert run.summary["loss"] < run.metrics.loss[0] and generators.get_rng_state().equal(before)
    assert optimizer.param_groups[0]["capturable"] and next(model.parameters()).device.type == device


class Encoding(UserDict):
    def to(self, device):
        return Encoding({name: tensor.to(device) for name, tensor in self.items()})


def test_each_part_of_a_batch_moves_in_its_own_way():
    packed = pack_sequence([torch.ones(3), torch.ones(2)])
    batch = to_device([{"packed": packed, "words": Encoding(ids=torch.ones(2))}, torch.ones(1), "text"], "meta")
    assert batch[0]["packed"].data.is_meta and batch[0]["packed"].batch_sizes.is_cpu
    assert type(batch[0]["words"]) is Encoding and batch[0]["words"]["ids"].is_meta
    assert batch[1].is_meta and batch[2] == "text"


def test_a_pass_before_the_run_puts_its_batch_where_the_model_is():
    seen, problem = [], psgd.TorchProblem(model := nn.Linear(2, 3, device="meta"), LOSS, blobs(8))
    model.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].device.type))
    Loss(problem, counts_rows=True)([torch.ones(4, 2), torch.zeros(4).long()])
    assert seen == ["meta"]


def test_ranks_learn_which_tensors_came_from_a_device_but_for_the_optimizers(monkeypatch):
    monkeypatch.setattr(pickling, "is_on_a_device", lambda tensor: tensor.dtype == torch.float64)
    teacher, weights = nn.Linear(2, 2).double(), torch.ones(3).double()
    optimizer = torch.optim.Adagrad(teacher.parameters())
    teacher, weights, other, optimizer = pickle.loads(dumps((teacher, weights, torch.ones(3), optimizer)))
    assert set(pickling.FROM_A_DEVICE) == set(map(id, (teacher.weight, teacher.bias, weights)))
    assert other.tolist() == weights.tolist()
