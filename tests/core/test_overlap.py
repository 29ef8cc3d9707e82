"""The overlap rule against its equation, and what `auto` makes of it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import psgd
from tests.pytorch.models import blobs, plain_loop, small_cnn
from tests.support import Line, applied, audit, simulate

LOSS, DATA = nn.CrossEntropyLoss(), blobs(32, torch.float64)
OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.05),
    "momentum": lambda p: torch.optim.SGD(p, 0.02, momentum=0.8, dampening=0.3),
    "nesterov": lambda p: torch.optim.SGD(p, 0.02, momentum=0.8, nesterov=True),
    "adam": lambda p: torch.optim.Adam(p, 0.01, betas=(0.7, 0.9)),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.3),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.002),
    "rmsprop with momentum": lambda p: torch.optim.RMSprop(p, 0.002, momentum=0.5),
    "adagrad": lambda p: torch.optim.Adagrad(p, 0.05, lr_decay=0.1),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)).double()


def by_hand(name, weights, gradient_at, delays):
    """The rule with its own optimizers, which keep the second moment v and the steps p that are still to be made."""
    settings = OPTIMIZERS[name]([torch.zeros(1)]).defaults
    beta, second = settings.get("betas", (settings.get("momentum", 0), settings.get("alpha")))
    history, usual, shares = [weights], 0, []
    p, v = ([torch.zeros_like(x) for x in weights] for _ in "pv")
    for t, delay in enumerate(delays, 1):
        gradients, slow = gradient_at(history[-1 - delay], t - 1), beta ** (1 / (delay + 1))
        square = sum(g.square().sum() for g in gradients)
        allowed = min(square, 4 * (usual := usual or square))
        usual, new, made, promised = usual + (allowed - usual) / (8 * 4), [], 0, 0
        for i, (x, read, g) in enumerate(zip(history[-1], history[-1 - delay], gradients, strict=True)):
            v[i] = v[i] + g * g if second is None else second * v[i] + (1 - second) * g * g
            root = (v[i] / (1 - second**t if "adam" in name else 1)).sqrt() + settings.get("eps", 0)
            root = root if "eps" in settings else 1
            weight = 1 - beta if "adam" in name else 1 - settings.get("dampening", 0) * (t > 1)
            lr = settings["lr"] / (1 + (t - 1) * settings.get("lr_decay", 0))
            w = lr * weight / (1 - beta) * g / root
            axes = tuple(range(x.ndim > 1, x.ndim))
            overlap, own = (g * (x - read)).sum(axes, keepdim=True), (g * w).sum(axes, keepdim=True)
            kappa = (1 - beta) ** 0.5 if beta else torch.where(overlap < 0, 0.5, 1)
            floor, guard = (1 / (delay + 1), allowed / square) if beta else (1 / (2 * delay + 1), 1)
            share = guard * (1 + overlap / (kappa * own)).clamp(floor, 2) if delay else torch.ones_like(own)
            made, promised = made + (share * own).sum(), promised + own.sum()
            late = slow ** (2 * delay) * (beta if name == "nesterov" else 1)
            unit = root if "adam" in name else 1  # Adam divides its momentum by the second moment of the day
            pending = p[i] / unit + share * late * w
            step, p[i] = share * (1 - late) * w + (1 - slow) * pending, slow * pending * unit
            step = step / (1 - beta**t) if "adam" in name and not delay else step
            shrink = lr * settings["weight_decay"]
            # The optimizer's decay also meets what the rule has moved beforehand.
            own_step = (1 - beta) / (beta or 1) * slow * pending / (1 - beta**t) if shrink else 0
            new.append((x + (1 - share) * shrink * x - (step - own_step)) * (1 - shrink) - own_step)
        history.append(new)
        shares.append(float(made / promised))
    return history[-1], shares


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_follows_the_equation(name):
    model, plain = network(), network()

    def gradient_at(weights, job):
        inputs, targets = DATA[job % 4 * 8 : job % 4 * 8 + 8]
        named = {
            name: x.clone().requires_grad_() for (name, _), x in zip(plain.named_parameters(), weights, strict=True)
        }
        return torch.autograd.grad(
            LOSS(torch.func.functional_call(plain, named, inputs), targets), list(named.values())
        )

    problem = psgd.TorchProblem(model, LOSS, DATA)
    run = simulate(problem, optimizer=OPTIMIZERS[name], sampling="ig", batch_size=8, updates=14, eval_every="never")
    assert [run.config["options"][key] for key in ("algorithm", "rule")] == ["auto", "overlap"]
    expected, shares = by_hand(name, [x.detach() for x in plain.parameters()], gradient_at, run.ledger.delay)
    torch.testing.assert_close([x.detach() for x in model.parameters()], expected, rtol=1e-9, atol=1e-11)
    assert run.ledger.share.tolist() == pytest.approx(shares, rel=1e-3) and min(shares) < 0.9
    assert psgd.replay(run, problem).identical


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_with_one_worker_auto_is_a_plain_loop(name):
    ours, theirs = network(), network()
    simulate(
        psgd.TorchProblem(ours, LOSS, DATA),
        optimizer=OPTIMIZERS[name],
        workers=1,
        sampling="ig",
        batch_size=8,
        updates=9,
    )
    plain_loop(theirs, DATA, OPTIMIZERS[name](theirs.parameters()), 9)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {"aggregate": 3},
        {"algorithm": "incon", "rule": "overlap"},
        {"partition": "label", "aggregate": 2},
        {"wire": "bfloat16"},
    ],
    ids=str,
)
def test_groups_clipping_and_a_scheduler_learn_resume_and_replay(options):
    def train(**more):
        model = small_cnn()
        groups = [
            {"params": model[:2].parameters(), "weight_decay": 0.01},
            {"params": model[5].parameters(), "lr": 0.02},
        ]
        problem = psgd.TorchProblem(model, LOSS, blobs(96))
        return problem, simulate(
            problem, optimizer=torch.optim.Adam(groups, 0.01), clip_grad_norm=1, workers=8, batch_size=8, out="run",
            lr_scheduler=lambda o: torch.optim.lr_scheduler.StepLR(o, 30, 0.7), lr_scheduler_interval="update",
            worker_time="exponential:1", resume=True, eval_every="never", **options, **more,
        )  # fmt: skip

    train(updates=30)
    problem, run = train(updates=90)
    audit(run)
    assert run.metrics.loss.iloc[-1] < run.metrics.loss[0] / 2 and applied(run).share.between(0, 2).all()
    assert psgd.replay(run, problem).identical


def test_a_sparse_gradient_that_travels_whole_is_steered_like_a_dense_one():
    sparse = nn.Embedding(50, 4, sparse=True)
    (dense := copy.deepcopy(sparse)).sparse = False
    for model in (sparse, dense):
        words = torch.arange(64) % 9
        simulate(
            psgd.TorchProblem(model, LOSS, (words, words % 4)),
            optimizer=lambda p: torch.optim.Adagrad(p, 0.3),
            epochs=9,
            tables="",
        )
    torch.testing.assert_close(sparse.weight, dense.weight)


def test_a_step_at_which_con_diverges_converges_and_the_summary_says_what_the_workers_were_worth(capsys):
    options = {"workers": 32, "lr": 1.5, "noise": 0, "epochs": 2}
    with pytest.raises(psgd.Diverged):
        simulate("quadratic", **options | {"epochs": 99})
    run = simulate("quadratic", algorithm="auto", quiet=False, **options)
    assert run.summary["loss"] < run.metrics.loss[0] / 1000
    assert run.summary["mean_share"] == pytest.approx(run.ledger.share.mean(), rel=1e-3)
    assert run.summary["effective_workers"] < 4 and "more workers would help little" in capsys.readouterr().out
    assert "Shares" in psgd.report(run).read_text()


@pytest.mark.parametrize(
    ("options", "algorithm", "rule"),
    [
        ({"algorithm": "con"}, "con", None),
        ({"delay": "fixed:2"}, "con", None),
        ({"lr_schedule": "corollary2:lr=0.01"}, "con", None),
        ({"rule": "none", "algorithm": "auto"}, "con", None),
        ({"partition": "iid", "on_stale": "drop"}, "con", None),
        ({"rule": "dc-asgd"}, "con", "dc-asgd"),
        ({"optimizer": torch.optim.RAdam}, "auto", "staleness-aware"),
    ],
)
def test_what_the_default_becomes(options, algorithm, rule):
    recorded = simulate(psgd.TorchProblem(network(), LOSS, DATA), updates=2, **options).config["options"]
    assert (recorded["algorithm"], recorded["rule"]) == (algorithm, rule)


@pytest.mark.parametrize("options", [{"optimizer": torch.optim.RAdam}, {"algorithm": "async-smg"}])
def test_overlap_refuses_a_step_that_it_does_not_know(options):
    with pytest.raises(psgd.InputError, match="--rule overlap steers"):
        simulate(Line(), rule="overlap", **options)


@pytest.mark.parametrize("problem", ["digits", "quadratic", "kl-square"])
def test_a_built_in_problem_learns_on_64_workers(problem):
    losses = simulate(problem, workers=64, eval_every="never").metrics.loss
    assert losses.iloc[-1] < losses[0] / 10


class Centres:
    """Each label's rows pull towards a centre of their own, with a strength of their own."""

    samples, labels = 40, np.arange(40) // 10

    def initial(self, rng):
        return np.zeros(1)

    def gradient(self, x, rows, rng, out):
        strengths, errors = 1 + self.labels[rows] / 3, x - self.labels[rows] ** 2
        out[:] = (strengths * errors).mean()
        return (strengths * errors**2).mean() / 2


@pytest.mark.parametrize("options", [{}, {"momentum": 0.5}, {"aggregate": 2}], ids=str)
def test_under_a_partition_auto_finds_the_minimiser_of_all_data_at_the_fast_workers_pace(options):
    options = options | {
        "partition": "label",
        "worker_time": [1, 1, 1, 5],
        "lr": 0.1,
        "updates": 1500,
        "eval_every": "never",
    }
    minimiser = np.average(np.arange(4) ** 2, weights=1 + np.arange(4) / 3)
    run = simulate(Centres(), algorithm="auto", **options)
    assert run.weights["x"] == pytest.approx(minimiser, abs=1e-6) and run.summary["gradients_per_second"] > 3.1
    assert abs(simulate(Centres(), **options).weights["x"] - minimiser) > 1


def test_a_shards_sparse_rows_keep_their_weight_in_the_other_workers_updates():
    class Sum(nn.Embedding):
        def forward(self, words):
            return super().forward(words).sum(1)

    labels, model = torch.arange(20) // 10, Sum(3, 1, sparse=True)
    words = torch.stack([torch.zeros_like(labels), 1 + labels], 1)  # one row for all, and one for each shard
    problem = psgd.TorchProblem(
        model,
        train_data=(words, labels),
        compute_loss=lambda m, b: (m(b[0])[:, 0] - b[1]).square().mean() + m(b[0][:, 1:]).square().mean(),
    )
    options = {"partition": "label", "workers": 2, "worker_time": [1, 5], "updates": 900, "eval_every": "never"}
    simulate(problem, optimizer=torch.optim.SGD(model.parameters(), 0.05, momentum=0.5), **options)
    assert model.weight.flatten().tolist() == pytest.approx([0.5, -0.25, 0.25], abs=1e-3)


def test_a_rules_state_for_each_worker_survives_a_resume_with_more():
    class Counts(psgd.Rule):
        def initial_state(self, x, workers):
            return {"jobs": np.zeros(workers)}

        def scale(self, arrival):
            self.state["jobs"][arrival.worker] += 1
            return 1.0

    for workers, updates in ((2, 10), (5, 20)):
        run = simulate(Line(), rule=(rule := Counts()), workers=workers, updates=updates, out="run", resume=True)
    assert rule.state["jobs"].tolist() == [7, 7, 2, 2, 2]
    assert psgd.replay(run, Line(), rule=Counts).identical
