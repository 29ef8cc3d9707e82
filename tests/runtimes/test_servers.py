"""Several servers in one process. Real ones are in on_ranks/, where they must equal their replay."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn, optim

import psgd
from psgd.assembly.builders import build_server
from psgd.assembly.settling import checked_spec
from psgd.core.cuts import Cuts, balanced_edges
from psgd.core.layout import Layout, Segment
from tests.pytorch.models import blobs, shop_problem, sparse_and_dense
from tests.support import Line, Ones, audit, simulate


def cnn():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 40, 3),
        nn.BatchNorm2d(40),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(160, 33),
        nn.Tanh(),
        nn.Linear(33, 3),
    )
    return psgd.TorchProblem(model, nn.CrossEntropyLoss(), blobs(64), blobs(16))


def train(problem, **options):
    return simulate(problem, **{"batch_size": 8, "updates": 20, "seed": 0, "worker_time": "exponential:1"} | options)


class Lion(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.001})

    @torch.no_grad()
    def step(self):
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter))
            parameter -= 0.001 * self.direction(mean.mul_(0.5).add_(parameter.grad))

    def direction(self, mean):
        return mean.sign()


class ByTensorNorm(Lion):
    def direction(self, mean):
        return mean / mean.norm()


class ByWholeNorm(Lion):
    def direction(self, mean):
        return mean / sum(p.grad.norm() for p in self.param_groups[0]["params"] if p.grad is not None)


class Stacked(Lion):
    """Its state has an axis more than its parameter, and it decays matrices alone."""

    @torch.no_grad()
    def step(self):
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            means = self.state[parameter].setdefault("means", torch.zeros(2, *parameter.shape))
            parameter *= 1 - 1e-5 * (parameter.ndim > 1)
            parameter -= 0.001 * means.mul_(0.5).add_(parameter.grad).sum(0)


FROM_ZERO = {
    "lr_scheduler": lambda optimizer: optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: min(1, epoch / 2)),
    "lr_scheduler_interval": "epoch",
}


def muon_and_adamw(parameters):
    matrices, others = ([p for p in parameters if (p.ndim == 2) == wanted] for wanted in (True, False))
    return [optim.Muon(matrices, 0.01), optim.AdamW(others, 0.01)]


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (lambda: Line(dimension=700), {"lr": 1e-4, "rule": "dc-asgd", "rule_arg": {"strength": 1e-9}}),
        (cnn, {"aggregate": 3, "ema": 0.9, "lr": 0.3}),
        (cnn, {"aggregate": 3, "ema": 0.9, "batch_size": 7, "optimizer": "adam"}),
        (cnn, {"optimizer": "adam", "memory_format": "channels_last", "wire": "bfloat16"}),
        (cnn, {"optimizer": "nesterov", "weight_decay": 0.01, "pipeline": "on", "on_stale": "drop", "max_delay": 5}),
        (cnn, {"optimizer": lambda parameters: optim.Adagrad(parameters, initial_accumulator_value=1)}),
        (cnn, {"optimizer": optim.RMSprop, "local_steps": 2, "algorithm": "sync", "lr_schedule": "exp:0.9"}),
        (cnn, {"optimizer": ByTensorNorm}),
        (cnn, {"optimizer": Stacked}),
        (cnn, {"optimizer": optim.Adafactor, **FROM_ZERO}),
        (cnn, {"optimizer": muon_and_adamw}),
        (shop_problem, {"optimizer": sparse_and_dense, "aggregate": 2}),
        (shop_problem, {"optimizer": optim.Adagrad, "ema": 0.5}),  # whose sparse gradients then travel whole
    ],
)
def test_any_number_of_servers_gives_the_same_bits_and_takes_up_anothers_checkpoint(problem, options):
    def in_stages(out, *counts):
        for updates, servers in zip((9, 14), counts, strict=True):
            run = train(
                problem(), servers=servers, updates=updates, out=out, resume=True, **{"algorithm": "con"} | options
            )
        return run

    one, several = in_stages("one", 1, 1), in_stages("several", 3, 4)
    audit(several)
    np.testing.assert_equal(several.weights, one.weights)
    np.testing.assert_equal(several.last_state()["server"], one.last_state()["server"])
    given = options.get("optimizer") if options.get("optimizer") in (ByTensorNorm, Stacked) else None
    assert psgd.replay(several, problem(), optimizer=given).identical


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (cnn, {"optimizer": "adam", "clip_grad_norm": 0.1, "algorithm": "con"}),
        (cnn, {"momentum": 0.9, "aggregate": 2, "partition": "iid"}),
        (cnn, {"wire": "int8", "local_steps": 2, "momentum": 0.5}),
        (shop_problem, {"optimizer": "adagrad", "lr": 0.1, "clip_grad_norm": 0.1}),
    ],
)
def test_norms_shares_and_codecs_by_part_come_close_to_one_servers_and_replay(problem, options):
    one, several = (train(problem(), servers=servers, **options) for servers in (1, 3))
    for name, first in one.initial_weights.items():
        moved = np.linalg.norm(one.weights[name] - first)
        assert np.linalg.norm(several.weights[name] - one.weights[name]) <= 0.05 * moved + 1e-3
    assert psgd.replay(several, problem()).identical


def test_a_built_optimizer_gives_each_server_its_part_of_the_state_and_gets_the_whole_back():
    def twice(servers):
        optimizer = optim.Adam((problem := cnn()).model.parameters())
        for _ in range(2):
            run = train(problem, servers=servers, optimizer=optimizer, algorithm="con", keep_best="loss", eval_every=5)
        assert psgd.replay(run, problem).identical
        return optimizer.state_dict()["state"], {name: torch.tensor(array) for name, array in run.best_weights.items()}

    torch.testing.assert_close(twice(3), twice(1), rtol=0, atol=0)


def test_each_server_holds_only_its_part():
    server = build_server(checked_spec(shop_problem(4000), {"servers": 4, "optimizer": optim.Adagrad}))
    for part in server.here:
        assert [len(table) for table in part.table_weights()] in ([1000, 8], [1000, 7])
        assert sum(state["sum"].numel() for state in part.stepper.optimizer.state.values()) < 4100


@pytest.mark.parametrize("seed", range(12))
def test_parts_are_balanced_even_if_one_tensor_is_most_of_the_model(seed):
    draw = random.Random(seed)
    shapes = [tuple(draw.randint(1, 40) for _ in range(draw.randint(0, 3))) for _ in range(9)]
    shapes.insert(draw.randrange(9), draw.choice([(50_000, 77), (3, 1_000_001), (2_000_000,), (999, 400, 3, 3)]))
    layout = Layout([Segment(str(place), shape, np.dtype("f4")) for place, shape in enumerate(shapes)])
    servers, names = draw.randint(2, 16), list(map(str, range(10)))
    cuts = Cuts(layout, balanced_edges(layout, servers, names, (), prefers_rows=seed % 2))
    sizes = [part.dimension for part in cuts.layouts]
    assert sum(sizes) == layout.dimension and max(sizes) <= 1.13 * layout.dimension / servers


class Signs(psgd.Rule):
    def initial_state(self, x):
        return {"mean": np.zeros_like(x)}

    def scale(self, arrival):
        return 1 / (1 + arrival.delay)

    def step(self, x, gradient, update):
        self.state["mean"] += gradient
        x -= update.lr * np.sign(self.state["mean"])


class Clipped(psgd.Rule):
    def correct(self, gradient, arrival):
        gradient /= max(1, np.linalg.norm(gradient) / 50)


class InColumns(psgd.Rule):
    def initial_state(self, x):
        return {"means": np.zeros((len(x), 2))}

    def correct(self, gradient, arrival):
        self.state["means"] += gradient[:, None]


def test_a_users_rule_that_takes_each_value_by_itself_works():
    for updates, servers in ((7, 3), (14, 1), (20, 2)):
        several = train(Line(dimension=500), rule=Signs(), servers=servers, updates=updates, out="a", resume=True)
        one = train(Line(dimension=500), rule=Signs(), updates=updates, out="b", resume=True)
    np.testing.assert_equal(several.weights, one.weights)


def hooked(parameters):
    (optimizer := optim.Adam(parameters)).register_step_post_hook(lambda *_: None)
    return optimizer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": Clipped}, "the rule Clipped needs the whole vector"),
        ({"rule": InColumns}, "last axis"),
        ({"optimizer": ByWholeNorm}, "ByWholeNorm needs all the parameters"),
        ({"optimizer": hooked}, "hooks see the whole model"),
        ({"algorithm": "incon"}, "--servers needs"),
    ],
)
def test_what_needs_the_whole_model_is_refused_by_name(options, message, tmp_path):
    with pytest.raises(psgd.InputError, match=message):
        train(cnn(), servers=2, **options)
    assert not list(tmp_path.iterdir())


def test_simulated_servers_each_have_a_link_and_rank_0_takes_its_time():
    def rate(**options):
        return simulate(Ones(10**5), workers=16, worker_time=0.01, updates=320, **options).summary[
            "gradients_per_second"
        ]

    rates = [rate(link="100mbit", servers=servers) for servers in (1, 2, 4)]
    assert all(1.7 < more / fewer < 2.1 for fewer, more in itertools.pairwise(rates))
    assert rate(server_time=0.002) == pytest.approx(500, rel=0.02)
