import multiprocessing

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import psgd
from tests.pytorch.tallies import COUNTING, Bookmarked, Noisy, Shuffled, counts, tally_problem, unequal
from tests.support import applied, audit, simulate

SLOW_LAST = "1,1.3,1.1,4"


def batched(rows):
    return DataLoader(Bookmarked(rows), 2)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (lambda rows: map(torch.tensor, map(float, rows)), {}),
        (Shuffled, {"on_stale": "drop", "max_delay": 2}),
        (Bookmarked, {"on_stale": "drop", "max_delay": 2}),
        (Bookmarked, {"link": "1mbit", "pipeline": "on"}),
        (batched, {"pipeline": "on"}),
    ],
)
def test_each_row_of_unequal_streams_is_used_once_an_epoch_across_resumes(kind, options):
    options = COUNTING | options | {"batch_size": 2, "worker_time": SLOW_LAST, "out": "run", "resume": True}
    edges = (0, 5, 20, 23, 100)
    for limits in ({"updates": 7, "epochs": 2}, {"updates": 45, "epochs": 2}, {"epochs": 2}, {"epochs": 3}):
        run = simulate(problem := tally_problem(unequal(kind, edges)), **options | limits)
    audit(run)
    assert counts(run) == [3] * 100 and run.summary["epochs"] == 3 and psgd.replay(run, problem).identical


def test_a_resume_takes_a_stream_up_through_its_state_dict():
    options = COUNTING | {"batch_size": 1, "workers": 1, "out": "run", "resume": True}
    Bookmarked.loaded.clear()
    simulate(tally_problem(unequal(Bookmarked, (0, 100))), updates=70, **options)
    run = simulate(tally_problem(unequal(Bookmarked, (0, 100))), epochs=1, **options)
    assert Bookmarked.loaded == [64] and counts(run) == [1] * 100


@pytest.mark.parametrize(
    ("options", "updates"), [({"algorithm": "sync"}, 40), ({"aggregate": 4}, 13), ({"local_steps": 4}, 15)]
)
def test_rounds_sums_and_local_steps_go_on_once_a_stream_has_ended(options, updates):
    run = simulate(problem := tally_problem(unequal(Shuffled)), batch_size=2, worker_time=SLOW_LAST, **options)
    audit(run)
    assert run.summary["updates"] == updates and psgd.replay(run, problem).identical


def test_without_epochs_streams_start_again_and_updates_end_the_run():
    epochs = set()
    problem = tally_problem(unequal(Shuffled), before_job=lambda model, data, at: epochs.add(at.epoch))
    assert applied(simulate(problem, batch_size=2, updates=40)).worker.value_counts().tolist() == [10] * 4
    assert epochs == set(range(10))
    assert simulate(problem, batch_size=2, algorithm="sync", epochs=1, updates=20).summary["updates"] == 20


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: DataLoader(rows, 5, True)])
def test_each_worker_trains_on_its_own_data_set(wrap):
    problem = tally_problem(lambda shard, shards: wrap(Noisy(25, 25 * shard)), test_data=Shuffled(range(7)))
    simulate(problem, batch_size=5, epochs=1, out="run", **COUNTING)
    run = simulate(problem, epochs=2, out="run", resume=True)
    assert counts(run) == [2] * 100 and run.config["samples"] == 100 and psgd.replay(run, problem).identical
    assert run.summary["test_loss"] < 0
    with pytest.raises(psgd.InputError, match=r"--workers was 4|data has changed"):
        simulate(problem, epochs=3, workers=3, out="run", resume=True)


def test_a_function_that_gives_every_worker_everything_is_pointed_out(capsys):
    simulate(tally_problem(lambda shard, shards: iter(torch.arange(9.0))))
    assert "may be reading the same rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("opener", "options", "message"),
    [
        (unequal(Shuffled, (0, 5, 5, 9, 12)), {}, "shard 1 of train_data has no batch"),
        (lambda shard, shards: Shuffled(range(9)) if shard else Noisy(9), {}, "for every shard, or for none"),
        (lambda shard, shards, rows=iter(torch.rand(10**4)): rows, {}, "goes on where it was"),  # noqa: B008
        (lambda shard, shards: None, {}, "shard 0 of train_data must be"),
        (unequal(Shuffled), {"epochs": 1.5}, "length of an epoch"),
        (unequal(Shuffled), {"algorithm": "async-smg"}, "length of an epoch"),
        (unequal(Shuffled), {"lr_schedule": "cosine"}, "--updates"),
        (unequal(Shuffled), {"partition": "label"}, "its own shards"),
    ],
)
def test_what_shards_rule_out_is_refused(opener, options, message):
    with pytest.raises(psgd.InputError, match=message):
        simulate(tally_problem(opener), **options)


def test_rows_may_be_shuffled_before_they_are_split():
    def in_a_generator(shard, shards):
        yield from torch.randperm(100)[shard::shards].float()

    assert counts(simulate(tally_problem(in_a_generator), batch_size=3, epochs=2, **COUNTING)) == [2] * 100


@pytest.mark.parametrize("stop", [16, 17])
def test_a_resumed_stream_draws_what_an_unbroken_one_does(stop):
    options = COUNTING | {"batch_size": 1, "workers": 1, "seed": 0, "resume": True}
    for out, updates in (("whole", 40), ("parts", stop), ("parts", 40)):
        run = simulate(tally_problem(unequal(Bookmarked, (0, 100))), updates=updates, out=out, **options)
    assert (run.weights["counts"] == psgd.load_run("whole").weights["counts"]).all()


def test_the_last_job_of_local_steps_ends_with_its_stream():
    assert counts(simulate(tally_problem(unequal(Shuffled)), batch_size=2, local_steps=8, **COUNTING)) == [1] * 100


def test_streamed_loaders_count_their_samples_start_anew_and_leave_no_process():
    def loader(rows):
        return DataLoader(Shuffled(rows), 7, num_workers=1, collate_fn=lambda samples: torch.stack(samples)[None])

    children = psutil.Process().children()
    problem = tally_problem(unequal(loader, (0, 100)), test_data=DataLoader(Shuffled(range(9)), 4))
    run = simulate(problem, workers=1, eval_every=8)
    assert run.ledger.samples.sum() == 100 and run.metrics.test_loss.notna().all()
    assert psutil.Process().children() == children


class Looping(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize("kind", [DataLoader, Looping])
def test_a_streamed_loader_is_forked_and_left_as_it_was(kind):
    loader = kind(Shuffled(range(10)), 4, num_workers=1, collate_fn=lambda rows: torch.stack(rows))  # cannot be pickled
    method = multiprocessing.get_start_method(allow_none=True)
    assert counts(simulate(tally_problem(lambda shard, shards: loader, 10), workers=1, **COUNTING)) == [1] * 10
    assert loader.multiprocessing_context is None and multiprocessing.get_start_method(allow_none=True) == method


def test_a_streamed_loader_may_have_kept_its_processes_from_an_earlier_loop():
    loader = DataLoader(Shuffled(range(10)), 2, num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    assert len(list(loader)) == 5
    assert counts(simulate(tally_problem(lambda shard, shards: loader, 10), workers=1, **COUNTING)) == [1] * 10
