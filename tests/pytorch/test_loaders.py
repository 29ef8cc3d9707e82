import itertools
import os

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

import psgd
from tests.pytorch.models import blobs, small_cnn
from tests.pytorch.tallies import COUNTING, Away, Noisy, counts, tally_problem
from tests.support import applied, audit, simulate

ROWS = torch.arange(100.0)


def test_a_loader_brings_its_batch_size_order_collation_and_drop_last():
    seen = []
    loader = DataLoader(Noisy(100), 8, drop_last=True, collate_fn=lambda rows: seen.append(rows) or torch.stack(rows))
    run = simulate(tally_problem(loader), epochs=2, **COUNTING)
    assert counts(run) == [2] * 96 + [0] * 4 and set(run.ledger.samples) == {8} and seen
    assert run.config["options"]["sampling"] == "ig"
    assert set(simulate(tally_problem(loader), batch_size=5).ledger.samples) == {5}


def test_a_loader_of_tensors_trains_as_the_tensors_do():
    def weights(train_data, **options):
        return simulate(psgd.TorchProblem(small_cnn(), nn.CrossEntropyLoss(), train_data), seed=0, **options).weights

    np.testing.assert_equal(weights(DataLoader(blobs(60), 7, True, num_workers=2)), weights(blobs(60), batch_size=7))


def test_a_weighted_sampler_is_drawn_afresh_for_each_epoch():
    sampler = data.WeightedRandomSampler([9.0] * 10 + [1.0] * 10 + [0.0] * 80, 50, generator=torch.Generator())
    state = sampler.generator.get_state()
    found = counts(simulate(tally_problem(DataLoader(ROWS, 10, sampler=sampler)), epochs=40, **COUNTING))
    assert sum(found) == 2000 and not any(found[20:]) and all(found[:20]) and 1750 < sum(found[:10]) < 1850
    assert any(count % 40 for count in found) and sampler.generator.get_state().equal(state)


class OwnEpochs:
    """It counts its epochs itself, and has no length."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter([[self.epoch], [10 + self.epoch, 20 + self.epoch]])


class ToldEpochs(data.Sampler):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch, 10 + self.epoch])


class Endless:
    def __iter__(self):
        return itertools.cycle(range(50))


class ByName(data.Dataset):
    def __getitem__(self, key):
        return torch.tensor(float(key[1]))


@pytest.mark.parametrize(
    ("loader", "rows"),
    [
        (DataLoader(ROWS, 3, sampler=data.SubsetRandomSampler(range(90, 100))), [*range(90, 100)] * 3),
        (DataLoader(ROWS, batch_sampler=OwnEpochs()), [1, 2, 3, 11, 12, 13, 21, 22, 23]),
        (DataLoader(Noisy(100), 2, sampler=ToldEpochs()), [0, 1, 2, 10, 11, 12]),
        (DataLoader(ROWS, 10, sampler=Endless()), [*range(50)] * 6),
        (DataLoader(ROWS, 10, sampler=data.DistributedSampler(ROWS, 4, 1)), [*range(100)] * 3),
        (DataLoader(ByName(), 2, sampler=[("a", 4), ("b", 7), ("c", 8)]), [4, 7, 8] * 3),
        (DataLoader(ROWS, None, sampler=data.BatchSampler(range(9), 4, False)), [*range(9)] * 3),
        (DataLoader(tuple(ROWS[:5]), 2), [*range(5)] * 3),
    ],
)
def test_any_sampler_gives_the_rows_of_a_plain_loop_and_resumes_and_replays(loader, rows):
    simulate(tally_problem(loader), updates=3, out="run", **COUNTING)
    run = simulate(problem := tally_problem(loader), epochs=3, out="run", resume=True)
    audit(run)
    assert counts(run) == np.bincount(rows, minlength=100).tolist() and psgd.replay(run, problem).identical


def test_evaluations_keep_to_their_samplers_rows_and_batches():
    def loss(model, batch):
        assert len(set((batch // 10).tolist())) == 1  # as rows of unlike shapes would not stack
        return batch.mean() + 0 * model.weight.sum()

    train, test = (DataLoader(ROWS, batch_sampler=b) for b in ([[0, 2], [14, 15, 19]], [[90], [80, 82, 84]]))
    summary = simulate(psgd.TorchProblem(nn.Linear(1, 1), None, train, test, compute_loss=loss)).summary
    assert (summary["loss"], summary["test_loss"]) == pytest.approx((10, 84))


def test_processes_load_the_same_batches_as_a_job_does_and_end_with_the_run():
    def train(**settings):
        problem = tally_problem(DataLoader(Noisy(100), 10, True, **settings), test_data=DataLoader(Noisy(50), 10))
        return simulate(problem, workers=1, epochs=2, seed=0, eval_every="never", **COUNTING)

    children, ahead = psutil.Process().children(), train(num_workers=2)
    assert counts(ahead) == [2] * 100 and ahead.weights["counts"][-1] == train().weights["counts"][-1] > 0
    assert psutil.Process().children() == children


def test_a_loaders_processes_do_the_loading():
    loader = DataLoader(Away(90), 10, num_workers=2, worker_init_fn=Away.move_in)
    assert counts(simulate(tally_problem(loader), workers=1, eval_every="never", **COUNTING)) == [1] * 90 + [0] * 10


class OpensLate(Noisy):
    opened_in = None

    def __getitem__(self, row):
        self.opened_in = self.opened_in or os.getpid()
        assert self.opened_in == os.getpid()
        return super().__getitem__(row)


def test_no_process_inherits_what_a_data_set_opens_on_first_use():
    problem = tally_problem(DataLoader(data.ConcatDataset([OpensLate(100)]), 10, num_workers=1))
    for _ in range(2):
        assert simulate(problem, workers=1, eval_samples=20).status == "finished"


def test_before_job_reaches_the_data_of_a_loader_that_has_processes(capsys):
    loader = DataLoader(Noisy(10), 5, num_workers=2)
    problem = tally_problem(loader, before_job=lambda model, rows, at: setattr(rows, "first", 10 * at.epoch))
    run = simulate(problem, workers=1, epochs=3, eval_every="never", **COUNTING)
    assert counts(run) == [1] * 30 + [0] * 70 and "before_job" in capsys.readouterr().err


def test_a_resume_with_another_sampler_is_refused():
    def train(weights, **options):
        loader = DataLoader(ROWS, 10, sampler=data.WeightedRandomSampler(weights, 100))
        return simulate(tally_problem(loader), out="run", resume=True, seed=0, **options)

    assert len(applied(train(ROWS + 1))) == 10
    with pytest.raises(psgd.InputError, match="data has changed"):
        train(100 - ROWS, epochs=2)


class OneRanks(data.DistributedSampler):
    pass


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"sampler": [1, 2]}, {"sampling": "iid"}, "decides what --sampling"),
        ({"batch_sampler": [[1, 2]]}, {"batch_size": 4}, "decides what --batch-size"),
        ({"sampler": [1, 2]}, {"partition": "iid"}, "chooses the rows"),
        ({"sampler": []}, {}, "no batch"),
        ({"sampler": OneRanks(ROWS, 2, 0)}, {}, "one of 2 parts"),
    ],
)
def test_what_a_sampler_rules_out_is_refused(settings, options, message):
    with pytest.raises(psgd.InputError, match=message):
        simulate(tally_problem(DataLoader(ROWS, **settings)), **options)


@pytest.mark.timeout(30)
def test_a_row_that_a_loaders_process_cannot_read_ends_an_evaluation():
    class Corrupt(Noisy):
        def __getitem__(self, row):
            if row == 41:
                raise OSError("a corrupt file")
            return super().__getitem__(row)

    with pytest.raises(OSError, match="a corrupt file"):
        simulate(tally_problem(DataLoader(Corrupt(100), 10, num_workers=1)), workers=1)
