import copy
import os
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import ExponentialLR

import psgd
from psgd.core.table_server import TableServer
from psgd.host import mapped
from psgd.launching import pickling
from tests.pytorch.models import Shop, shop_problem, sparse_and_dense
from tests.support import audit, simulate

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
OPTIMIZERS = {
    "sgd": lambda parameters: [optim.SGD(parameters, 0.2)],
    "adagrad": lambda parameters: [optim.Adagrad(parameters, 0.1, lr_decay=0.1, initial_accumulator_value=0.1)],
    "sparse adam": sparse_and_dense,
    "one table only": lambda parameters: [optim.SGD(parameters[:1], 0.2), optim.SGD(parameters[2:], 0.1, 0.9)],
}


def tables_of(run):
    return run.config["options"]["tables"].split()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_worker_equals_a_plain_loop_in_its_weights_and_its_optimizers_state(name):
    problem, model = shop_problem(), Shop()
    given, plain = (OPTIMIZERS[name](list(each.parameters())) for each in (problem.model, model))
    scheduling = {"lr_scheduler": lambda optimizer: ExponentialLR(optimizer, 0.9), "lr_scheduler_interval": "update"}
    run = simulate(problem, optimizer=given, workers=1, batch_size=8, sampling="ig", epochs=2, **scheduling)
    schedulers = [ExponentialLR(optimizer, 0.9) for optimizer in plain]
    for ids, labels in [*zip(*(part.split(8) for part in problem.train_data), strict=True)] * 2:
        model.zero_grad()
        problem.loss_fn(model(ids), labels).backward()
        for each in (*plain, *schedulers):
            each.step()
    assert tables_of(run) == ["items.weight", "tags.weight"] and type(problem.model.items.weight) is nn.Parameter
    torch.testing.assert_close(problem.model.state_dict(), model.state_dict())
    for ours, theirs in zip(given, plain, strict=True):
        torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert psgd.replay(run, shop_problem()).identical


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adagrad", "lr": 0.1, "rule": "staleness-aware", "clip_grad_norm": 0.3},
        {"optimizer": sparse_and_dense, "aggregate": 3, "on_stale": "drop", "max_delay": 1},
        {"algorithm": "sync", "lr": 0.3},
        {"pipeline": "on", "max_delay": None, "lr": 0.1},
    ],
)
def test_many_workers_read_and_measure_what_they_would_with_dense_copies(options):
    options = {"algorithm": "con", "workers": 5, "worker_time": "lognormal:1,1", "batch_size": 8, "epochs": 6} | options
    sparse, dense = simulate(shop_problem(), **options), simulate(shop_problem(), **options, tables="")
    assert len(tables_of(sparse)) == 2
    torch.testing.assert_close(sparse.weights, dense.weights, atol=2e-5, rtol=1e-4)
    np.testing.assert_allclose(sparse.metrics, dense.metrics, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"wire": "int4", "link": "1mbit", "on_stale": "drop", "max_delay": 9}])
def test_auto_learns_resumes_and_replays(options):
    options = options | {"optimizer": sparse_and_dense, "batch_size": 8, "out": "run", "worker_time": "lognormal:1,1"}
    simulate(shop_problem(), workers=8, epochs=5, **options)
    run = simulate(shop_problem(), resume=True, epochs=25, **options)
    audit(run)
    assert run.config["options"]["rule"] == "overlap" and run.summary["mean_share"] < 0.9
    assert run.summary["loss"] < 0.2 * run.metrics.loss[0] and psgd.replay(run, shop_problem()).identical


def test_a_job_asks_once_for_the_ids_that_lie_in_its_batch_and_the_history_lets_go(monkeypatch):
    asked, held, fetcher = [], [], TableServer.fetcher

    def counting(server, version):
        asked.append(0)
        held.append(len(server.tables.held))
        return lambda wanted: asked.append(asked.pop() + 1) or fetcher(server, version)(wanted)

    monkeypatch.setattr(TableServer, "fetcher", counting)
    simulate(shop_problem(), batch_size=8, updates=40, eval_every="never", on_stale="drop", max_delay=2)
    assert set(asked[2:-1]) == {2} and max(held) <= 4  # the tags' ids are computed


def test_no_step_takes_memory_by_the_tables_size(monkeypatch):
    peaks, update = [], TableServer.update

    def watched(server):
        update(server)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        if server.version < 20:
            tracemalloc.start()

    monkeypatch.setattr(TableServer, "update", watched)
    options = {"optimizer": "adagrad", "clip_grad_norm": 1, "aggregate": 2, "checkpoint_every": 3, "eval_every": 4}
    simulate(shop_problem(2_000_000), updates=20, **options)
    assert 0 < max(peaks) < 1_000_000


def test_an_evaluation_may_read_a_table_whole_and_a_callback_sees_its_rows():
    problem, seen = shop_problem(), []
    problem.evaluate = lambda model: {"total": model.items.weight.sum().item()}
    run = simulate(problem, epochs=2, lr=0.5, callback=lambda row: seen.append(problem.model.items.weight.sum().item()))
    assert len(tables_of(run)) == 2 and len(set(seen)) == 3 and run.metrics.total.tolist() == pytest.approx(seen)


class Penalised(Shop):
    def __init__(self, is_penalised):
        super().__init__()
        self.is_penalised = is_penalised

    def forward(self, ids):
        return super().forward(ids) * (1 + self.items.weight.square().mean() if self.is_penalised(ids) else 1)


@pytest.mark.parametrize("is_seen_at_first", [True, False])
def test_a_table_that_is_also_read_whole_still_equals_a_plain_loop(is_seen_at_first, capsys):
    problem = shop_problem(model=Penalised(lambda ids: is_seen_at_first or len(ids) < 10))
    model = copy.deepcopy(problem.model)
    run = simulate(problem, workers=1, batch_size=10, sampling="ig", lr=0.2, eval_every="never", quiet=False)
    for ids, labels in zip(*(part.split(10) for part in problem.train_data), strict=True):
        model.zero_grad()
        problem.loss_fn(model(ids), labels).backward()
        optim.SGD(model.parameters(), 0.2).step()
    torch.testing.assert_close(problem.model.state_dict(), model.state_dict())
    assert ("items.weight" not in tables_of(run)) == is_seen_at_first == ("reads it whole" in capsys.readouterr().err)


def test_a_tied_output_layer_makes_its_table_dense():
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    assert not tables_of(simulate(psgd.TorchProblem(model, nn.CrossEntropyLoss(), (torch.arange(9),) * 2)))


@pytest.mark.parametrize(
    "options", [{"momentum": 0.9}, {"optimizer": "adam"}, {"local_steps": 2}, {"algorithm": "incon"}]
)
def test_what_needs_all_rows_gets_them_and_says_so(options, capsys):
    assert not tables_of(simulate(shop_problem(), quiet=False, **options))
    assert "the whole of items.weight travels with every gradient" in capsys.readouterr().err


@pytest.mark.parametrize("bad", [40, -3])
def test_an_id_out_of_range_names_its_table(bad):
    problem = shop_problem()
    problem.train_data[0][77, 2] = bad
    with pytest.raises(psgd.InputError, match=f"the id {bad} is out of range for the table items.weight, which has 40"):
        simulate(problem, eval_samples=1)


def test_optimizers_that_share_a_parameter_are_refused():
    with pytest.raises(psgd.InputError, match="hold the same parameter"):
        simulate(shop_problem(), optimizer=lambda parameters: [optim.SGD(parameters), optim.Adam(parameters[2:])])


class Using(nn.Module):
    def __init__(self, use):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.use = nn.Embedding(100, 16, sparse=True), use

    def forward(self, ids):
        return self.use(self.words, ids)

    def state_dict(self, *arguments, **keywords):
        return {name: tensor.detach().clone() for name, tensor in super().state_dict(*arguments, **keywords).items()}


def look_up(weight, ids):
    return nn.functional.embedding(ids, weight, sparse=True)


def unseen(layer, ids):
    """As in an extension that is written in C++."""
    with torch._C.DisableTorchFunctionSubclass():
        return look_up(layer.weight, ids)


@pytest.mark.parametrize(
    ("use", "is_table"),
    [
        (
            lambda layer, ids: look_up(layer.weight, ids) + layer.weight.new_tensor(1) * ids.type_as(layer.weight)[0],
            True,
        ),
        (unseen, False),
        (lambda layer, ids: torch.vmap(layer)(ids[None])[0], False),
    ],
)
def test_other_ways_to_use_a_table_train_it_all_the_same(use, is_table):
    problem, plain = psgd.TorchProblem(Using(use), nn.CrossEntropyLoss(), (torch.arange(8),) * 2), Using(use)
    assert bool(tables_of(simulate(problem, workers=1, sampling="ig", lr=1))) == is_table
    problem.loss_fn(plain(torch.arange(8)), torch.arange(8)).backward()
    torch.testing.assert_close(problem.model.words.weight, plain.words.weight - plain.words.weight.grad)


def test_a_scheduler_that_turns_momentum_on_is_never_ignored():
    class Late(optim.lr_scheduler.ConstantLR):
        def step(self):
            super().step()
            self.optimizer.param_groups[0]["momentum"] = 0.9 * (self.last_epoch > 1)

    cyclic = {
        "lr_scheduler": lambda built: optim.lr_scheduler.OneCycleLR(built, 0.1, 9),
        "lr_scheduler_interval": "update",
    }
    assert not tables_of(simulate(shop_problem(), **cyclic))
    with pytest.raises(psgd.InputError, match=r"turned on momentum .* items.weight"):
        simulate(shop_problem(), **cyclic | {"lr_scheduler": Late})


def test_the_server_takes_a_shipped_tensor_out_of_the_file_unless_another_shares_it(monkeypatch):
    monkeypatch.setattr(mapped, "_takeable", [])
    alone, shared = torch.ones(50_000), torch.ones(50_000)
    descriptor = pickling.pack([alone, shared, shared[:]])
    workers, servers = pickling.unpack(os.dup(descriptor)), pickling.unpack(descriptor, may_take=True)
    assert all(mapped.moved_out(tensor.numpy()).all() for tensor in servers[:2])
    assert workers[0].mean() < 0.1 and workers[2].all()
