"""Every rank runs each test, as in a user's script under mpiexec. Rank 0 serves four workers."""

import gc
import os
import resource
import tempfile
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from mpi4py import MPI

import psgd
from psgd.core import time_sheet
from psgd.host import provenance
from psgd.pytorch import binding, staging
from psgd.pytorch.graphs import choice
from psgd.runtimes.mpi import channel, roll_call
from tests.combinations import run_combinations
from tests.pytorch.models import DEVICES, blobs, shop_problem, small_cnn, sparse_and_dense
from tests.pytorch.tallies import COUNTING, Away, Bookmarked, Noisy, counts, tally_problem, unequal
from tests.support import Counting, Line, Ones, applied, audit

pytestmark = pytest.mark.mpi(min_size=5)


def cnn_problem(seed=0):
    return psgd.TorchProblem(small_cnn(seed=seed), torch.nn.CrossEntropyLoss(), blobs(96), blobs(30, seed=1))


@pytest.mark.parametrize(
    ("algorithm", "transport"),
    [
        ("auto", "auto"),
        ("con", "messages"),
        *((algorithm, "mixed") for algorithm in ("incon", "sync", "async-smg", "local-smg")),
    ],
)
def test_a_real_run_equals_its_replay(train, algorithm, transport):
    problem = cnn_problem()
    options = {"optimizer": "adam"} if "smg" not in algorithm else {}
    run = train(problem, transport, algorithm=algorithm, epochs=3, batch_size=8, **options)
    assert run.summary["loss"] < 1.1 and run.summary["epochs"] == 3
    np.testing.assert_equal({name: t.numpy() for name, t in problem.model.state_dict().items()}, run.weights)
    if run.is_main:
        audit(run, jobs=12 if algorithm == "local-smg" else 36)
        assert applied(run).worker.nunique() == 4
        assert problem.model[0].num_batches_tracked == 36
        shared = {"auto": 4, "messages": 0, "mixed": 2}[transport]
        assert [r["transport"] for r in run.config["ranks"][1:]] == ["shared memory"] * shared + ["messages"] * (
            4 - shared
        )
        assert psgd.replay(run, cnn_problem(seed=1)).identical


@pytest.mark.parametrize(
    ("transport", "options"),
    [
        ("messages", {"wire": "int4"}),
        ("messages", {"wire": "bfloat16", "pipeline": "on", "local_steps": 2}),
        ("mixed", {"wire": "int4", "pipeline": "on", "local_steps": 3, "on_stale": "drop", "max_delay": 5}),
        ("auto", {"pipeline": "on", "aggregate": 2}),
    ],
)
def test_pipelines_codecs_and_local_steps_resume_and_replay(train, transport, options, monkeypatch):
    monkeypatch.setattr(time_sheet, "QUICK_TRIP", 0)  # so that auto pipelines over loopback
    options = options | {"optimizer": lambda parameters: torch.optim.Adam(parameters, 0.01), "batch_size": 8}
    first = train(cnn_problem(), transport, updates=9, eval_every=4, **options)
    run = train(cnn_problem(), transport, updates=24, out=first.path, resume=True, **options)
    if run.is_main:
        audit(run)
        assert run.summary["loss"] < run.metrics.loss[0] and psgd.replay(run, cnn_problem()).identical
        assert run.summary["jobs_pipelined"]
        assert bool(run.summary["bytes_sent"]) == (transport != "auto")


@pytest.mark.parametrize(
    ("transport", "options"),
    [
        ("mixed", {"aggregate": 2, "wire": "int8"}),
        ("mixed", {"pipeline": "on", "on_stale": "drop", "max_delay": 5}),
    ],
)
def test_tables_are_read_as_of_their_version_and_resume_and_replay(train, transport, options):
    options = options | {"optimizer": sparse_and_dense, "batch_size": 8, "eval_every": 10}
    first, problem, seen = train(shop_problem(), transport, updates=30, **options), shop_problem(), []
    problem.evaluate = lambda model: time.sleep(0.02) or {"total": model.items.weight.sum().item()}
    options["callback"] = lambda row: seen.append((row["total"], problem.model.items.weight.sum().item()))
    run = train(problem, transport, updates=90, out=first.path, resume=True, **options)
    assert np.array_equal(problem.model.items.weight.detach(), run.weights["items.weight"])
    if run.is_main:
        audit(run)
        assert run.summary["loss"] < 0.8 * run.metrics.loss[0] and psgd.replay(run, shop_problem()).identical
        np.testing.assert_allclose(*zip(*seen, strict=True), rtol=1e-5)


def test_an_average_the_best_weights_a_built_scheduler_and_before_job_on_ranks(train):
    (problem := cnn_problem()).before_job = lambda model, data, progress: model[1].requires_grad_(progress.job % 2 == 0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := torch.optim.Adam(problem.model.parameters(), 0.05), 9)
    options = {"lr_scheduler": scheduler, "lr_scheduler_interval": "update", "ema": 0.9, "keep_best": "test_loss"}
    run = train(problem, "mixed", optimizer=optimizer, batch_size=8, updates=24, eval_every=3, **options)
    if run.is_main:
        assert scheduler.last_epoch == 24 and psgd.replay(run, problem).identical
        problem.model.eval().load_state_dict({name: torch.tensor(array) for name, array in run.best_weights.items()})
        loss = problem.loss_fn(problem.model(problem.test_data[:][0]), problem.test_data[:][1])
        assert loss.item() == pytest.approx(run.metrics.test_loss.min(), rel=1e-4)


@pytest.mark.parametrize(("transport", "options"), [("auto", {}), ("mixed", {"pipeline": "on", "local_steps": 2})])
def test_workers_are_promised_their_jobs_and_load_them_early(train, transport, options, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/tmp")  # a DataLoader hangs if its socket's path is too long

    def problem(kind, **settings):
        return tally_problem(torch.utils.data.DataLoader(kind(96), 2, True, num_workers=1, **settings))

    options = options | COUNTING | {"eval_every": "never"}
    away = counts(train(problem(Away, worker_init_fn=Away.move_in), transport, epochs=4, worker_time=0.002, **options))
    assert sum(away) == 4 * 96 and away[96] < 50  # only a job that was taken over at the end is loaded on the spot
    first = train(problem(Noisy), transport, seconds=0.05, epochs=3, worker_time=0.01, **options)
    run = train(problem(Noisy), transport, epochs=3, out=first.path, resume=True, **options)
    assert first.summary["epochs"] < 3 and counts(run)[:96] == [3] * 96
    assert not run.is_main or psgd.replay(run, problem(Noisy)).identical


def test_each_worker_opens_its_own_stream_and_no_other_rank_does(train, rank):
    opened, opener = set(), unequal(Bookmarked, (0, 3, 20, 23, 100))
    problem = tally_problem(lambda shard, shards: opened.add(shard) or opener(shard, shards))
    Bookmarked.loaded.clear()
    first = train(problem, "mixed", batch_size=1, epochs=1, updates=70, pipeline="on", **COUNTING)
    run = train(problem, "mixed", epochs=2, out=first.path, resume=True, pipeline="off")
    assert counts(run) == [2] * 100 and opened == ({rank - 1} if rank else set())
    assert rank != 4 or Bookmarked.loaded == [32]
    assert not run.is_main or psgd.replay(run, problem).identical


@pytest.mark.parametrize("device", DEVICES)
def test_a_pipelined_device_takes_its_next_read_early_and_straight_from_the_slot(train, device, monkeypatch):
    early, upload = [], staging.DeviceCopies.upload
    with monkeypatch.context() as patch:
        patch.setattr(binding, "CPU", None)
        patch.setattr(
            staging.DeviceCopies, "upload", lambda self: early.append(self._landed is not None) or upload(self)
        )
        run = train(cnn_problem(), pipeline="on", device=device, batch_size=8, epochs=4, eval_every=10)
    assert run.summary["loss"] < run.metrics.loss[0] and (run.is_main or any(early))
    assert not run.is_main or psgd.replay(run, cnn_problem(), rtol=0 if device == "cpu" else 0.1)


def test_one_worker_of_each_host_tries_the_graph_and_the_others_follow(train, rank, monkeypatch, without_inductor):
    checks, check = [], choice._check
    monkeypatch.setattr(choice, "_check", lambda *arguments: checks.append(1) or check(*arguments))
    run = train(cnn_problem(), "mixed", compile="on", batch_size=10, epochs=2)
    assert [each["engine"] for each in run.config["ranks"][1:]] == ["compiled"] * 4 and len(checks) == (rank in (1, 3))
    assert not run.is_main or psgd.replay(run, cnn_problem()).identical


def test_a_server_with_a_host_of_its_own_has_threads_for_a_large_model(rank, monkeypatch):
    monkeypatch.setattr(provenance, "host_name", lambda: "far" if rank else "near")
    monkeypatch.setattr(roll_call, "allowed_cores", lambda: frozenset({0, 1}))
    run = psgd.train(Ones(1 << 20), algorithm="auto", updates=12, quiet=True, eval_every="never")
    assert run.config["ranks"][0]["threads"] == 2 and np.ptp(run.weights["x"]) == 0 > run.weights["x"][0]
    assert not run.is_main or psgd.replay(run, Ones(1 << 20)).identical


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (cnn_problem, {"optimizer": "adam", "clip_grad_norm": 0.5, "ema": 0.9, "keep_best": "loss"}),
        (cnn_problem, {"optimizer": torch.optim.AdamW, "wire": "int4", "pipeline": "on", "local_steps": 2}),
        (lambda: Line(dimension=999), {"lr": 1e-4, "aggregate": 2, "wire": "bfloat16"}),
        (shop_problem, {"optimizer": sparse_and_dense, "pipeline": "on", "on_stale": "drop", "max_delay": 2}),
    ],
)
def test_several_servers_equal_their_replay_and_resume_as_another_number(train, problem, options):
    seen, options = [], options | {"batch_size": 8, "eval_every": 7}
    first = train(problem(), servers=3, updates=20, **options)
    run = train(problem(), servers=2, updates=45, out=first.path, resume=True, callback=seen.append, **options)
    if run.is_main:
        audit(run)
        assert [len(stage["ranks"]) - stage["options"]["workers"] for stage in run.stages] == [3, 2]
        assert seen and run.summary["loss"] < run.metrics.loss[0] and psgd.replay(run, problem()).identical


def test_a_read_is_of_one_version_on_all_servers_and_rank_0s_first_state_holds(train, rank):
    run = train(Ones(100_000), servers=2, pipeline="on", updates=80, lr=1)
    assert (run.weights["x"] == -80).all() and run.summary["bytes_received"] == pytest.approx(80 * 4e5, rel=0.01)
    assert not run.is_main or run.ledger.loss.max() == 0
    (problem := shop_problem()).model.items.weight.data += rank
    run = train(
        problem, servers=3, optimizer=torch.optim.Adagrad(problem.model.parameters(), 0.1, 0, 0, rank), epochs=3
    )
    assert not run.is_main or psgd.replay(run, shop_problem()).identical


class FailsOnRank1(psgd.Rule):
    def scale(self, arrival):
        if arrival.version == 9 and MPI.COMM_WORLD.rank == 1:
            raise ValueError("a fault of the rule")
        return 1.0


@pytest.mark.parametrize("clip", [None, 1])
def test_a_server_that_fails_ends_the_run_for_all_and_leaves_its_last_checkpoint(train, clip):
    with pytest.raises(psgd.RunFailed, match=r"(?s)rank 1 .*a fault of the rule") as failed:
        train(
            Line(dimension=300),
            servers=3,
            rule=FailsOnRank1,
            clip_grad_norm=clip,
            updates=50,
            checkpoint_every=4,
            lr=1e-4,
        )
    assert not failed.value.run.is_main or failed.value.run.last_state()["server"]["version"] == 8
    run = psgd.train(Line(dimension=300), servers=3, clip_grad_norm=1, updates=20, lr=1e-4, quiet=True)
    assert not run.is_main or psgd.replay(run, Line(dimension=300)).identical  # it has met no message of the last run


def test_features_work_together_or_are_refused_at_once(without_inductor):
    run_combinations(3, first_seed=1000)


def test_little_more_than_the_touched_rows_crosses_a_link(train):
    ids = torch.arange(6400) * 7
    problem = psgd.TorchProblem(
        torch.nn.Embedding(50_000, 32, sparse=True), torch.nn.CrossEntropyLoss(), (ids, ids % 9)
    )
    summary = train(problem, "messages", batch_size=128, eval_samples=1, eval_every="never").summary
    assert all(1 < summary[way] / (6400 * 32 * 4) < 1.2 for way in ("bytes_sent", "bytes_received"))


def test_a_large_read_arrives_while_its_worker_computes(train, monkeypatch):
    threads, advance = set(), channel.Channel.advance
    monkeypatch.setattr(channel.Channel, "advance", lambda self: threads.add(threading.get_ident()) or advance(self))
    run = train(Ones(1_000_000), "messages", pipeline="on", worker_time=0.05, updates=24, lr=1, eval_every="never")
    assert (run.weights["x"] == -24).all() and len(threads) == (1 if run.is_main else 2)
    assert not run.is_main or run.ledger.loss.max() == 0
    assert run.summary["bytes_received"] == pytest.approx(24 * 4e6, rel=1e-3)
    assert run.summary["computing_seconds"] >= 24 * 0.05


@pytest.mark.parametrize("on_stale", ["wait", "drop"])
@pytest.mark.parametrize(("max_delay", "transport"), [(0, "auto"), (8, "messages")])
def test_a_worker_that_is_20_times_slower_never_breaks_the_bound(train, max_delay, on_stale, transport):
    times = [0.002, 0.002, 0.002, 0.04]
    run = train(
        Line(), transport, worker_time=times, max_delay=max_delay, on_stale=on_stale, updates=40, eval_every="never"
    )
    if run.is_main:
        audit(run, jobs=40)
        assert (run.summary["gradients_dropped"] > 0) == (on_stale == "drop")
        assert on_stale == "drop" or applied(run).worker.nunique() == 4
        assert psgd.replay(run, Line()).identical


@pytest.mark.parametrize("transport", ["auto", "messages"])
def test_a_consistent_read_is_always_uniform_and_an_inconsistent_one_matches_no_iterate(train, transport):
    options = {"lr": 1, "updates": 150, "eval_every": "never", "blocks": 64}
    consistent = train(Ones(1_000_000), transport, **options)
    inconsistent = train(Ones(1_000_000), transport, algorithm="incon", **options)
    if consistent.is_main:
        assert consistent.ledger.loss.max() == 0 < inconsistent.ledger.loss.max()
        versions = np.array([row.split() for row in inconsistent.ledger.block_versions], int)
        assert (np.ptp(versions, axis=1) == inconsistent.ledger.loss).all()
        assert (versions.min(1) == inconsistent.ledger.read_version).all()
        audit(inconsistent)


def test_a_server_that_is_never_idle_still_keeps_the_time(train):
    run = train(Ones(1000), algorithm="incon", blocks=1000, seconds=0.2, max_delay=None, eval_every="never")
    assert not run.is_main or (run.ledger.started > 0.2).sum() <= 4


def test_a_slow_update_with_one_worker_overdue_is_not_taken_for_silence(train):
    options = {"worker_time": [0.03, 1.2, 1.2, 1.2], "worker_timeout": 0.1, "aggregate": 30, "updates": 1}
    assert train(Line(), **options).summary["gradients_applied"] == 30


def test_a_slow_callback_is_not_taken_for_the_workers_silence(train):
    options = {"worker_time": 0.02, "worker_timeout": 0.5, "updates": 24, "eval_every": 8}
    run = train(Line(), callback=lambda row: row["version"] == 8 and time.sleep(0.7), **options)
    assert run.summary["gradients_lost"] == 0


def test_an_inconsistent_read_brings_the_step_sizes_of_local_steps(train):
    options = {"local_steps": 2, "lr": 1, "lr_schedule": "exp:0.5", "updates": 8, "eval_every": "never"}
    run = train(Ones(), algorithm="incon", **options)
    assert not run.is_main or psgd.replay(run, Ones()).identical


class Tracer:
    """Each job writes one coordinate of its own, and reports how many writes it can see."""

    samples, uses_global_generators = 400, False

    def initial(self, rng):
        return np.zeros(self.samples)

    def gradient(self, x, rows, rng, out):
        seen = np.count_nonzero(x)
        out[:] = 0
        out[rows[0]] = -1
        return seen


@pytest.mark.parametrize("on_stale", ["wait", "drop"])
@pytest.mark.parametrize("max_delay", [0, 18])
def test_hogwild_sees_at_least_the_writes_that_its_ledger_claims(train, max_delay, on_stale):
    run = train(Tracer(), algorithm="hogwild", max_delay=max_delay, on_stale=on_stale, batch_size=1, lr=1, epochs=1)
    # Two writes at once can undo each other's coordinate, since each stores the whole vector.
    undone = 400 - np.count_nonzero(run.weights["x"])
    assert undone == 0 if max_delay == 0 else undone < 40
    if run.is_main:
        audit(run, jobs=400)
        assert (applied(run).loss >= applied(run).read_version - undone - 1 * (max_delay > 0)).all()
        with pytest.raises(psgd.InputError, match="hogwild run cannot be replayed"):
            psgd.replay(run, Tracer())


def test_hogwild_trains_a_cnn_on_one_host_only(train):
    problem = cnn_problem()
    run = train(problem, algorithm="hogwild", epochs=8, batch_size=8, lr=0.03)
    assert run.summary["test_accuracy"] > 0.8 and problem.model[0].num_batches_tracked == 96
    with pytest.raises(psgd.InputError, match="one Linux host"):
        train(problem, "mixed", algorithm="hogwild")


def test_each_epoch_covers_each_sample_once(train):
    run = train(Counting(103), batch_size=10, epochs=3, lr=1)
    if run.is_main:
        assert sorted(applied(run).samples) == [3] * 3 + [10] * 30
    assert run.weights["x"].sum() == pytest.approx(33) and run.weights["x"].min() == pytest.approx(0.3)
    np.testing.assert_allclose(train(Counting(3), batch_size=1, aggregate=4, epochs=4, lr=1).weights["x"], 1)


def test_rank_0s_weights_and_options_hold_for_all(train, rank):
    problem = cnn_problem(seed=rank)
    problem.model[1].requires_grad_(False)
    problem.model.features = torch.full((2,), rank)
    run = train(problem, updates=8, seed=rank, batch_size=4 + rank)
    assert problem.model.features.eq(0).all()
    assert problem.model[1].weight.equal(small_cnn(seed=0)[1].weight) and run.is_main == (rank == 0)
    assert not run.is_main or psgd.replay(run, problem).identical


def test_ranks_whose_data_differ_are_refused(train, rank, tmp_path):
    problem = cnn_problem()
    torch.manual_seed(rank)
    problem.train_data, _ = torch.utils.data.random_split(blobs(96), [90, 6])
    with pytest.raises(psgd.InputError, match=r"the ranks' data differ, in train_data.*random_split"):
        train(problem)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("wire", ["exact", "bfloat16"])
def test_a_vector_longer_than_one_message_arrives_whole(train, monkeypatch, wire):
    monkeypatch.setattr(channel, "CHUNK_BYTES", 100)
    run = train(cnn_problem(), "mixed", updates=30, wire=wire, rule="dc-asgd")
    assert not run.is_main or psgd.replay(run, cnn_problem()).identical


def test_a_forward_pass_that_changes_its_weights_replays_over_either_transport(train):
    words = torch.arange(64) % 7
    problem = psgd.TorchProblem(torch.nn.Embedding(7, 7, max_norm=0.5), torch.nn.CrossEntropyLoss(), (words, words))
    run = train(problem, "mixed", updates=40, lr=2.0)
    assert not run.is_main or psgd.replay(run, problem).identical


def test_without_room_for_shared_memory_messages_are_used(train):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, before[1]))
    try:
        run = train(Ones(100_000), updates=10)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert {rank.get("transport") for rank in run.config["ranks"][1:]} == {"messages"}


class Faulty(Line):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.calls = fault, 0

    def gradient(self, x, rows, rng, out):
        self.calls += 1
        return super().gradient(x, rows, rng, out) * (self.fault() if self.calls == 8 else 1)


@pytest.mark.parametrize("transport", ["auto", "messages"])
def test_a_megabyte_of_error_text_reaches_every_rank_whole(train, rank, transport):
    def fault():
        if rank == 3:
            raise ValueError("x" * 10**6 + "!")
        return 1

    with pytest.raises(psgd.RunFailed) as caught:
        train(Faulty(fault), transport, updates=10**6)
    assert str(caught.value).startswith("rank 3 on ") and str(caught.value).endswith("x" * 10**6 + "!")
    assert caught.value.run.status == "failed"


def test_a_nan_raises_on_every_rank_and_leaves_the_model_as_it_was(train):
    problem, calls = cnn_problem(), iter(range(10))
    problem.loss_fn = lambda output, target: output.square().mean() * (np.nan if next(calls, None) is None else 1)
    with pytest.raises(psgd.Diverged):
        train(problem, epochs=50)
    torch.testing.assert_close(problem.model.state_dict(), small_cnn().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("transport", "on_stale", "options"),
    [("auto", "wait", {}), ("messages", "drop", {}), ("messages", "wait", {"pipeline": "on", "wire": "int8"})],
)
def test_an_overdue_job_goes_to_another_worker_and_the_late_one_rejoins(train, rank, transport, on_stale, options):
    problem = Faulty(lambda: time.sleep(0.6 * (rank == 2)) or 1)
    run = train(
        problem,
        transport,
        worker_timeout=0.2,
        worker_time=0.01,
        seconds=1.2,
        eval_every="never",
        on_stale=on_stale,
        **options,
    )
    if run.is_main:
        audit(run)
        gone = run.ledger[(run.ledger.outcome != "applied") & (run.ledger.worker == 1)]
        assert ("lost" if on_stale == "wait" else "dropped") in set(gone.outcome)
        assert applied(run).query("worker == 1").job.max() > gone.job.min()
        assert psgd.replay(run, Line()).identical


def test_training_goes_on_during_an_evaluation_of_a_snapshot(train):
    class SlowToMeasure(Ones):
        def evaluate(self, x):
            time.sleep(0.15)
            return {"updates_seen": -x.mean()}

    run = train(SlowToMeasure(), lr=1, updates=120, eval_every=60, worker_time=0.002)
    if run.is_main:
        assert run.metrics.updates_seen.tolist() == run.metrics.version.tolist() == [0, 60, 120]
        assert run.ledger.worker[70:80].nunique() == 3


@pytest.mark.parametrize("transport", ["auto", "mixed"])
def test_waiting_ranks_leave_their_cores_alone(train, transport):
    train(Line(), transport, updates=1)
    gc.collect()  # one that fell into the run would take longer than all of its polling
    busy, began = time.process_time(), time.monotonic()
    train(Line(), transport, worker_time=1.5, updates=2)
    assert time.process_time() - busy < 0.1 * (time.monotonic() - began)


def test_threads_are_a_share_of_the_cores_unless_set(train, monkeypatch, request):
    class Counted(Line):
        def evaluate(self, x):
            return {"threads": torch.get_num_threads()}

    share = max(1, len(os.sched_getaffinity(0)) // 5)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(share + 1)
    assert train(Counted(), updates=1).summary["threads"] <= share
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert train(Counted(), updates=1).summary["threads"] == 3
    assert [rank["threads"] for rank in train(Counted(), updates=1, threads=2).config["ranks"]] == [1, 2, 2, 2, 2]


def test_nothing_carries_over_from_run_to_run(train, request):
    def held():
        return psutil.Process().num_fds(), threading.active_count()

    train("quadratic", updates=5)
    gc.collect()  # the earlier tests' exceptions hold their runs
    gc.disable()  # a cycle that holds a run's memory is a leak too
    request.addfinalizer(gc.enable)
    before = held()
    train(cnn_problem(), updates=5, algorithm="hogwild")
    for transport in ("auto", "messages", "mixed"):
        run = train("quadratic", transport, updates=30, on_stale="drop", max_delay=0, pipeline="on", dimension=600)
        assert not run.is_main or psgd.replay(run).identical
    assert held() == before


def test_a_simulation_or_a_resume_under_mpiexec_reaches_every_rank(train):
    problem = cnn_problem()
    optimizer = torch.optim.Adam(problem.model.parameters())
    first = train(problem, simulate=True, workers=9, updates=5, optimizer=optimizer)
    assert problem.model[0].num_batches_tracked == 5 and first.config["options"]["workers"] == 9
    for updates in (5, 6):
        optimizer = torch.optim.Adam(problem.model.parameters())
        again = train(problem, out=first.path, resume=True, updates=updates, optimizer=optimizer)
        assert again.config["options"]["workers"] == 9 and bool(optimizer.state) == again.is_main
    second = train(cnn_problem(), updates=5)
    train(problem, out=second.path, resume=True, updates=12)
    assert problem.model[0].num_batches_tracked == 12
