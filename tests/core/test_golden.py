"""Trajectories that were computed without psgd, for f_i(x) = (A[i]·x − b[i])² / 2. The papers sum an update's
M gradients, so psgd's lr is M times their γ."""

import itertools

import numpy as np
import pytest

import psgd
from psgd.assembly.builders import build_server, build_worker
from psgd.assembly.settling import checked_spec
from psgd.core import writes
from psgd.core.job import Job
from psgd.core.layout import Vector
from psgd.core.sampling import Sampler
from psgd.core.step_sizes import SCHEDULES
from psgd.problems.least_squares import LeastSquares
from psgd.problems.linear_model import Rows
from psgd.problems.logistic import logistic
from psgd.runtimes import simulated
from tests.support import GOLDEN, ROOT, simulate

A, B, X0 = (np.array(GOLDEN["problem"][name]) for name in ("A", "b", "x0"))


class Golden(psgd.Problem):
    samples = 3

    def initial(self, rng):
        return X0

    def gradient(self, x, rows, rng, out):
        errors = A[rows] @ x - B[rows]
        out[:] = errors @ A[rows] / len(rows)
        return errors @ errors / len(rows) / 2

    def evaluate(self, x):
        return {"x0": x[0], "x1": x[1]}


def close(found, expected, atol=1e-12):
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)


def flat(lists):
    return list(itertools.chain.from_iterable(lists))


def listed_steps(monkeypatch, steps):
    monkeypatch.setitem(SCHEDULES, "listed", lambda updates: lambda k, epoch: steps[min(k, len(steps) - 1)])
    return {"lr": 1.0, "lr_schedule": "listed"}


@pytest.mark.parametrize("name", GOLDEN["asysg_con"]["cases"])
def test_consistent_reads(name, monkeypatch):
    case = GOLDEN["asysg_con"]["cases"][name]
    monkeypatch.setattr(Sampler, "rows", lambda self, shard, turn: np.array([flat(case["samples"])[turn]]))
    monkeypatch.setattr(simulated, "draws", lambda draw: iter(flat(case["delays"])))
    steps = listed_steps(monkeypatch, [case["M"] * gamma for gamma in case["gamma"]])
    run = simulate(
        Golden(), delay=f"uniform:{case['T']}", aggregate=case["M"], updates=len(case["gamma"]), eval_every=1, **steps
    )
    assert run.ledger.delay.tolist() == flat(case["delays"])
    close(run.metrics[["x0", "x1"]], case["expected_x"])


@pytest.mark.parametrize("name", GOLDEN["asysg_incon"]["cases"])
def test_inconsistent_reads(name, monkeypatch):
    """A read here may miss any subset of the writes, which versions of blocks cannot express."""
    case = GOLDEN["asysg_incon"]["cases"][name]
    monkeypatch.setattr(Sampler, "rows", lambda self, shard, turn: np.array([flat(case["samples"])[turn]]))
    options = {"algorithm": "incon", "write": "coordinate", "aggregate": case["M"], "lr": case["M"] * case["gamma"]}
    coordinates = [slice(coordinate, coordinate + 1) for coordinate in case["coordinates"]]
    monkeypatch.setattr(writes, "random_coordinate", lambda dimension, seed: coordinates.__getitem__)
    spec = checked_spec(Golden(), options)
    server, worker = build_server(spec), build_worker(spec)
    read, result, iterates, numbers = Vector(spec.layout), Vector(spec.layout), [X0], itertools.count()
    with worker.working(read, result):
        for k, missed_by_each in enumerate(case["missed"]):
            for missed, expected in zip(missed_by_each, case["expected_reads"][k], strict=True):
                read.values[:] = iterates[k] - sum(iterates[j + 1] - iterates[j] for j in missed)
                close(read.values, expected)
                job = Job(number := next(numbers), number, 0, min(missed, default=k))
                job.samples, job.loss = worker.compute(job.number, job.turn, job.worker)
                server.take(job, result, read)
            server.update()
            iterates.append(server.x.values.copy())
    close(iterates, case["expected_x"])


def smg_options(case, monkeypatch):
    batches = case["batches_per_epoch"]
    monkeypatch.setattr(Sampler, "order", lambda self, shard, epoch: np.array(flat(batches[epoch])))
    steps = listed_steps(monkeypatch, case["alpha_per_epoch"])
    return {"workers": 1, "beta": case["beta"], "batch_size": len(batches[0][0]), "epochs": len(batches), **steps}


@pytest.mark.parametrize("algorithm", ["smg", "async-smg", "local-smg"])
@pytest.mark.parametrize("name", GOLDEN["smg"]["cases"])
def test_smg_epochs(name, algorithm, monkeypatch):
    case = GOLDEN["smg"]["cases"][name]
    metrics = simulate(Golden(), algorithm=algorithm, **smg_options(case, monkeypatch)).metrics[1:]
    expected = case["expected_per_epoch"]
    close(metrics[["x0", "x1"]], [epoch["x"] for epoch in expected])
    close(metrics.loss, [epoch["F"] for epoch in expected])
    close(metrics.grad_norm**2, [epoch["grad_norm_sq"] for epoch in expected])
    close(metrics.min_grad_norm, np.minimum.accumulate(metrics.grad_norm))
    steps = np.diff([X0, *(epoch["x"] for epoch in expected)], axis=0)
    close(metrics.path_length, np.linalg.norm(steps, axis=1).cumsum())


@pytest.mark.parametrize("name", GOLDEN["smg"]["cases"])
def test_smg_steps(name, monkeypatch):
    case = GOLDEN["smg"]["cases"][name]
    metrics = simulate(Golden(), algorithm="async-smg", eval_every=1, **smg_options(case, monkeypatch)).metrics[1:]
    close(metrics[["x0", "x1"]], flat(epoch["x_after_each_step"] for epoch in case["expected_per_epoch"]))


@pytest.mark.parametrize("name", GOLDEN["smg"]["cases"])
def test_compiled_smg(name, monkeypatch):
    case = GOLDEN["smg"]["cases"][name]
    problem = LeastSquares(Rows(A, B))
    problem.initial = lambda rng: X0
    run = simulate(problem, algorithm="smg", **smg_options(case, monkeypatch))
    close(run.weights["x"], case["expected_per_epoch"][-1]["x"])


def smg_from_one_half(problem, stride, monkeypatch, **options):
    """Every epoch takes the rows in the same order, `stride` apart."""
    order = np.arange(problem.samples) * stride % problem.samples
    problem.initial = lambda rng: np.full(problem.dimension, 0.5)
    monkeypatch.setattr(Sampler, "order", lambda self, shard, epoch: order)
    return simulate(problem, algorithm="smg", batch_size=1, epochs=3, **options), order


def test_smg_on_generated_logistic_regression(monkeypatch):
    problem = logistic(samples=50, dimension=13)
    run, order = smg_from_one_half(problem, 7, monkeypatch, beta=0.3, lr=0.05)
    x, v = problem.initial(None), 0
    for _ in range(3):
        total = 0
        for a, y in zip(problem.features[order], problem.labels[order], strict=True):
            g = -y * a / (1 + np.exp(y * a @ x)) + 0.01 * x / (1 + x**2) ** 2
            x, total = x - 0.05 * (0.3 * v + 0.7 * g), total + g
        v = total / problem.samples
    close(run.weights["x"], x)


@pytest.mark.parametrize("name", ["dense", "sparse"])
def test_smg_on_libsvm_files(name, monkeypatch):
    """Both files hold random rows. `sparse` is like w8a: binary, unbalanced, grouped by label, with empty rows.

    The expected values are from a script without psgd or NumPy. It parsed the files and ran the paper's recurrence in
    mpmath at 50 digits, with each gradient as central differences of its row's loss.
    """
    case, problem = GOLDEN["smg_logistic"]["cases"][name], logistic(str(ROOT / f"tests/data/{name}.libsvm"))
    run, _ = smg_from_one_half(problem, case["stride"], monkeypatch, beta=case["beta"], lr=case["alpha"])
    close(run.metrics.loss[1:], [epoch["F"] for epoch in case["expected_per_epoch"]])
    close(run.metrics.grad_norm[1:] ** 2, [epoch["grad_norm_sq"] for epoch in case["expected_per_epoch"]])
    close(run.weights["x"], case["expected_x"])
