import numpy as np
import pytest
import torch

import psgd
from psgd.core.partition import partition
from tests.pytorch.models import blobs, small_cnn
from tests.support import Line, applied, audit, simulate


def torch_problem():
    return psgd.TorchProblem(small_cnn(), torch.nn.CrossEntropyLoss(), blobs(50))


@pytest.mark.parametrize(
    ("make", "sampling"), [(torch_problem, "rr"), (lambda: Line(50), "so"), (lambda: Line(50), "ig")]
)
def test_with_one_worker_the_three_algorithms_are_one(make, sampling):
    options = {"workers": 1, "beta": 0.3, "batch_size": 16, "epochs": 3, "sampling": sampling, "lr_schedule": "cosine"}
    local = psgd.train(make(), algorithm="smg", quiet=True, threads=1, **options)
    audit(local, jobs=3)
    for algorithm in ("async-smg", "local-smg"):
        for name, found in simulate(make(), algorithm=algorithm, **options).weights.items():
            np.testing.assert_allclose(found, local.weights[name], rtol=1e-6 if "running" in name else 0)


@pytest.mark.parametrize("aggregate", [1, 3])
def test_async_smg_finishes_each_epoch_before_the_next(aggregate):
    run = simulate(
        Line(100), algorithm="async-smg", batch_size=10, aggregate=aggregate, epochs=4, worker_time="exponential:1"
    )
    audit(run, jobs=40)
    done = applied(run)
    assert done.delay.max() > 0 and (done.job // 10).is_monotonic_increasing
    assert (done.read_version >= done.groupby(done.job // 10).version.transform("min")).all()
    assert psgd.replay(run, Line(100)).identical


def test_local_smg_merges_the_shards_by_size():
    problem = Line(7)
    run = simulate(problem, algorithm="local-smg", workers=3, sampling="ig", batch_size=1, beta=0.9, epochs=3, lr=0.05)
    x, v, g = run.initial_weights["x"], 0, np.empty(5)
    for _ in range(3):
        merged_x, merged_u = 0, 0
        for shard in partition("iid", 7, 3, None, 0):
            local, total = x, 0
            for row in shard:
                problem.gradient(local, [row], None, g)
                local, total = local - 0.05 * (0.9 * v + 0.1 * g), total + g
            merged_x, merged_u = merged_x + local * len(shard) / 7, merged_u + total / 7
        x, v = merged_x, merged_u
    np.testing.assert_allclose(run.weights["x"], x, atol=1e-12)
    audit(run, jobs=9)
    assert psgd.replay(run, problem).identical


def plain_loop(model, optimizer, data, steps):
    for step in steps:
        inputs, targets = data[step % 4 * 16 : step % 4 * 16 + 16]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step(samples=len(inputs))
        if step % 4 == 3:
            optimizer.end_epoch()


@pytest.mark.parametrize("steps_per_epoch", [None, 4])
def test_the_torch_optimizer_equals_smg_and_resumes_from_its_state_dict(steps_per_epoch):
    data, trained, model = blobs(50, torch.float64), *(small_cnn(dropout=0).double() for _ in range(2))
    problem = psgd.TorchProblem(trained, torch.nn.CrossEntropyLoss(), data)
    psgd.train(
        problem, algorithm="smg", beta=0.8, lr=0.1, batch_size=16, sampling="ig", epochs=3, quiet=True, threads=1
    )
    first = psgd.optim.SMG(model.parameters(), lr=0.1, beta=0.8, steps_per_epoch=steps_per_epoch)
    plain_loop(model, first, data, range(6))
    second = psgd.optim.SMG(model.parameters(), lr=1.0)
    second.load_state_dict(first.state_dict())
    plain_loop(model, second, data, range(6, 12))
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=1e-12)
