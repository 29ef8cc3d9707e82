"""Graphs against autograd. Most are run as traced, since compiling one takes many seconds."""

import copy
import random
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import psgd
from psgd.pytorch import private
from psgd.pytorch.graphs import choice, job_graph, rewrites, winners
from psgd.training import engines
from tests.support import simulate

torch.manual_seed(0)
INPUTS, LABELS = torch.randn(70, 24), torch.arange(70) % 5
IMAGES = torch.randn(70, 2, 14, 12)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(24, 16), nn.BatchNorm1d(16), nn.Linear(16, 5)
        self.calls, self.cache = 0, torch.ones(32)

    def counted(self, x):
        self.calls += 1
        return x * (self.calls % 2)

    def counted_to_no_effect(self, x):
        self.calls += 1
        return x

    def with_a_side_loss(self, x):
        self.side = x.square().mean()
        return x

    def with_a_cache(self, x):
        if len(x) != len(self.cache):
            self.cache = torch.ones(len(x))
        return x * self.cache[:, None]


def net(middle):
    return type("Own", (Net,), {"forward": lambda self, x: self.last(middle(self, self.first(x)))})()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, grad):
        return -grad


@pytest.fixture
def jobs(monkeypatch, without_inductor):
    """Whether each job took the graph."""
    taken, run = [], job_graph.JobGraph.__call__

    def call(graph, batch):
        taken.append((loss := run(graph, batch)) is not None)
        return loss

    monkeypatch.setattr(job_graph.JobGraph, "__call__", call)
    return taken


def engine_of(model, loss=F.cross_entropy, data=(INPUTS, LABELS), exactly=False, replays=False, parts=None, **options):
    """Trains with a graph and without, and checks that both agree."""
    options = {"epochs": 2, "momentum": 0.5, "weight_decay": 0.1, "seed": 0} | options
    problems = [psgd.TorchProblem(copy.deepcopy(model), loss, data, **parts or {}) for _ in range(3)]
    run, eager = (
        simulate(problem, compile=way, **options) for problem, way in zip(problems, ("on", "off"), strict=False)
    )
    for name, expected in eager.weights.items():
        np.testing.assert_allclose(run.weights[name], expected, *((0, 0) if exactly else (1e-3, 1e-5)), err_msg=name)
    assert not replays or psgd.replay(run, problems[2]).identical
    return run.config["ranks"][0].get("engine", "eager")


def drawing(self, x):
    x = F.dropout(x, 0.3, self.training) + F.dropout(x.repeat(20, 1), 0.5, self.training)[: len(x)]
    return x + torch.randn_like(x) * random.uniform(0, 1)


@pytest.mark.parametrize("middle", [drawing, Net.with_a_cache])  # neither uses the norm, which so must not decay
def test_full_batches_take_the_graph_and_short_ones_autograd(middle, jobs):
    assert engine_of(net(middle), replays=True) == "compiled" and jobs[2:8].count(True) == 4


def test_without_a_compiler_the_graph_runs_as_it_was_traced(jobs, monkeypatch, capsys):
    def no_compiler(*arguments):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(private, "by_inductor", no_compiler)
    model = net(lambda self, x: Reversed.apply(x + self.norm(x).relu()) @ self.last.weight.T @ self.last.weight)
    assert engine_of(model, replays=True) == "traced"
    assert jobs[2:8].count(True) == 4 and "no C++ compiler" in capsys.readouterr().err


def test_a_loss_of_the_users_is_counted_and_may_use_what_the_model_kept(jobs):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], ignore_index=0) + model.side

    model = net(Net.with_a_side_loss)
    assert engine_of(model, None, parts={"compute_loss": loss}, aggregate=2) == "compiled"


def test_a_batch_that_counts_nothing_has_no_gradient(jobs):
    labels = LABELS.where(torch.arange(70) < 32, -100)
    assert engine_of(net(lambda self, x: x), data=(INPUTS, labels), sampling="ig") == "compiled"


def test_a_setting_that_before_job_changes_leaves_the_graph(jobs):
    def before_job(model, data, progress):
        model.calls = 1 + progress.epoch

    assert engine_of(net(lambda self, x: x * self.calls), parts={"before_job": before_job}, replays=True) == "compiled"
    assert jobs[2:8].count(True) == 2


def test_one_graph_takes_varying_lengths(jobs):
    def padded(samples):
        return nn.utils.rnn.pad_sequence([words for words, _ in samples], True), torch.tensor([y for _, y in samples])

    rows = [(torch.randint(9, (2 + row % 31,)), row % 5) for row in range(64)]
    model = nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True))
    loss = lambda output, labels: F.cross_entropy(output.mean(1), labels)  # noqa: E731
    assert engine_of(model, loss, DataLoader(rows, 4, True, collate_fn=padded), epochs=1) == "compiled"
    assert all(jobs)


def with_a_hook():
    (model := net(lambda self, x: x)).first.weight.register_hook(torch.zeros_like)
    model.__deepcopy__ = lambda memo: with_a_hook()
    return model


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (net(Net.counted), "different losses"),
        (net(Net.counted_to_no_effect), "in Python"),
        (net(lambda self, x: x.relu() if x[0, 0] > 0 else x), "Data-dependent"),
        (net(lambda self, x: checkpoint(torch.tanh, x, use_reentrant=False)), "checkpoints"),
        (net(lambda self, x: x + 1 if torch.compiler.is_compiling() else x), "differ in the loss"),
        (net(lambda self, x: Reversed.apply(x) if torch.compiler.is_compiling() else x), "differ in the gradient"),
        (net(lambda self, x: x * random.sample([1.0, 1.0001], 1)[0]), "differ in the draws"),
        (net(lambda self, x: x * torch.as_tensor(np.random.rand(1) > 0.01)), "differ in the draws"),
        (net(lambda self, x: x * self.cache.mul_(0.999)[0].clone()), "different losses"),
        (with_a_hook(), "has a hook"),
        (nn.Sequential(torch.compile(nn.Linear(24, 5), backend="eager")), "compiled already"),
    ],
)
def test_what_cannot_be_one_graph_runs_under_autograd_as_ever(model, cause, jobs, capsys):
    assert engine_of(model, exactly=True) == "eager" and cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("errors", "is_taken"), [([0.01, 0.01, 0, 0.01], True), ([0.01] * 4, False), ([0.5, 0, 0, 0], False)]
)
def test_a_small_error_in_the_gradient_passes_only_if_another_batch_has_none(errors, is_taken):
    def job(graph, batch, seed):
        return choice.Outcome(1.0, 1.0, np.ones(1), np.ones(3) + errors[batch] * bool(graph), np.zeros(0), "")

    with nullcontext() if is_taken else pytest.raises(job_graph.Untraceable, match="in the gradient"):
        choice._check(SimpleNamespace(trial_batch=int, trial_job=job), "a graph")


@pytest.mark.parametrize("name", ["run", "_guards"])
def test_a_private_name_that_has_gone_leaves_the_job_to_autograd(name, jobs, monkeypatch):
    monkeypatch.delattr(torch._dynamo if name == "run" else torch, name)
    assert engine_of(net(lambda self, x: x), exactly=True) == "eager"


@pytest.fixture
def kernels(monkeypatch):
    """Takes each rewrite at any size and on any processor, and notes the calls of its kernel."""
    calls, gradients, linear = [], winners.gradients, private.onednn_linear()
    monkeypatch.setattr(rewrites, "LEAST_PRODUCTS", 1)
    monkeypatch.setattr(rewrites, "LEAST_POOLED_PRODUCTS", 1)
    monkeypatch.setattr(rewrites, "onednn_pays", lambda: True)
    monkeypatch.setattr(winners, "gradients", lambda *parts: calls.append("winners") or gradients(*parts))
    monkeypatch.setattr(private, "onednn_linear", lambda: calls.append("product") or linear)
    return calls


def rewritten_gives_autograds_gradient(layers, images):
    parameters = dict((model := nn.Sequential(*layers)).named_parameters())

    def gradient(*values):
        values = [value.detach().requires_grad_() for value in values]
        output = torch.func.functional_call(model, dict(zip(parameters, values, strict=False)), values[-1])
        return torch.autograd.grad(output.sin().sum(), values)

    graph = torch.fx.experimental.proxy_tensor.make_fx(gradient)(*parameters.values(), images)
    rewrites.rewrite(graph)
    with torch.no_grad():
        found = graph(*parameters.values(), images)
    torch.testing.assert_close(found, gradient(*parameters.values(), images), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", range(25))
def test_the_winners_alone_give_autograds_gradient(seed, kernels):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    widths, layers = [draw.choice([1, 2, 3, 7, 16, 19]) for _ in range(3)], []
    for inputs, outputs in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        size, stride, padding = ([draw.randint(*span) for _ in "hw"] for span in ((1, 5), (1, 2), (0, 2)))
        pooling = draw.choice([(2,), (3, 2), (3, 3, 1), ((2, 3),), (3, 2, 0, 1, False, True)])
        layers += [nn.Conv2d(inputs, outputs, size, stride, padding, bias=draw.random() < 0.7)]
        layers += [*[nn.ReLU(draw.random() < 0.5)] * draw.randint(0, 1), nn.MaxPool2d(*pooling)]
    images = F.pad(torch.randn(draw.randint(1, 3), widths[0], draw.randint(60, 70), 60), (9,) * 4)  # blanks tie
    rewritten_gives_autograds_gradient(layers, images.to(memory_format=[torch.channels_last, None][seed % 2]))
    assert "winners" in kernels


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Conv2d(2, 4, 3), nn.MaxPool2d(2, 1)],
        [nn.Conv2d(2, 4, 3, dilation=2), nn.MaxPool2d(2)],
        [nn.Conv2d(2, 4, 3, groups=2), nn.MaxPool2d(2)],
        [nn.Conv2d(2, 4, 3), nn.MaxPool2d(2, 3, 1, dilation=3)],
        [nn.Conv2d(2, 4, 3), nn.Threshold(0, 5), nn.MaxPool2d(2)],
        [nn.Conv2d(2, 4, 3), nn.Tanh(), nn.MaxPool2d(2)],
        [nn.ConvTranspose2d(2, 4, 3), nn.MaxPool2d(2)],
    ],
)
def test_other_convolutions_keep_torchs_kernel(layers, kernels):
    rewritten_gives_autograds_gradient(layers, IMAGES[:3])
    assert not kernels


@pytest.mark.parametrize("inputs", [INPUTS, INPUTS.view(7, 10, 24).transpose(0, 1), INPUTS.repeat(1, 2)[::3, ::2]])
def test_onednns_products_give_autograds_gradient(inputs, kernels):
    rewritten_gives_autograds_gradient([nn.Linear(24, 9), nn.ReLU(True), nn.Linear(9, 7, False)], inputs)
    assert kernels.count("product") == 6


@pytest.fixture
def quick_compiler(monkeypatch):
    """Probing the processor, precompiling headers and optimising would take most of the time."""
    from torch._inductor import config

    monkeypatch.setattr(config.cpp, "vec_isa_ok", False)
    monkeypatch.setattr(config, "cpp_cache_precompile_headers", False)
    monkeypatch.setattr(config.aot_inductor, "compile_wrapper_opt_level", "O0")


def test_a_compiled_graph_with_every_rewrite_trains_as_autograd_does_and_replays(kernels, quick_compiler):
    model = nn.Sequential(
        nn.Conv2d(2, 12, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(12),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(360, 5),
    )
    assert engine_of(model, data=(IMAGES, LABELS), replays=True) == "compiled"
    assert set(kernels) == {"winners", "product"}


@pytest.mark.parametrize("threads", [1, 2])
def test_a_bad_index_gives_torchs_own_error_and_threads_leave_indexing_to_torch(threads, jobs, monkeypatch):
    graphs, words, compiled = [], torch.randint(9, (64, 3)), private.by_inductor
    monkeypatch.setattr(private, "by_inductor", lambda graph, *_: graphs.append(graph.code) or compiled(graph))
    model = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(12, 5))
    assert engine_of(model, data=(words, LABELS[:64]), threads=threads) == "compiled"
    assert all((f"psgd.aten_{name}" in graphs[0]) == (threads > 1) for name in ("embedding_dense", "nll_loss"))
    problem = psgd.TorchProblem(model, F.cross_entropy, (words, LABELS[:64].index_fill(0, torch.tensor(40), 7)))
    with pytest.raises(IndexError, match="Target 7"):
        simulate(problem, compile="on", batch_size=2, eval_samples=2, threads=threads)


def test_auto_compiles_only_a_long_run_and_says_so(jobs, monkeypatch, capsys):
    monkeypatch.setattr(engines, "_LONG_SIMULATION", 10)
    problem = psgd.TorchProblem(net(lambda self, x: x), F.cross_entropy, (INPUTS, LABELS))
    simulate(problem, updates=9, out="run")
    assert not jobs and not capsys.readouterr().err
    run = simulate(problem, updates=20, out="run", resume=True)
    assert any(jobs) and "compiling the model" in capsys.readouterr().err and psgd.replay(run, problem).identical
