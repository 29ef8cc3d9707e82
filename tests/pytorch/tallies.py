"""Data whose rows are their own numbers, and a model whose weights count how often each was trained on."""

import os

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import psgd

COUNTING = {"algorithm": "con", "lr": 1}


class Tally(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.counts = nn.Parameter(torch.zeros(rows))


def tally_problem(train_data, rows=100, **parts):
    """A row's fraction, which is noise, shows in the last weight."""

    def loss(model, batch):
        return -model.counts[batch.long()].sum() - model.counts[-1] * batch.frac().sum()

    return psgd.TorchProblem(Tally(rows + 1), train_data=train_data, compute_loss=loss, **parts)


def counts(run):
    return run.weights["counts"][:-1].round().astype(int).tolist()


class Noisy(Dataset):
    def __init__(self, rows, first=0):
        self.rows, self.first, self.generator = rows, first, torch.Generator()

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        return self.first + row + (torch.rand(()) + torch.rand((), generator=self.generator)) / 4


class Away(Noisy):
    """Its rows count only if a DataLoader's process loads them, after `worker_init_fn`."""

    home = None

    def __getitem__(self, row):
        return super().__getitem__(row if self.home == os.getpid() else self.rows)

    @staticmethod
    def move_in(worker):
        torch.utils.data.get_worker_info().dataset.home = os.getpid()


class Shuffled(IterableDataset):
    def __init__(self, rows):
        self.rows, self.place = rows, 0

    def __iter__(self):
        for place in torch.randperm(len(self.rows)).tolist()[self.place :]:
            self.place += 1
            yield self.rows[place] + torch.rand(()) / 2


class Bookmarked(Shuffled):
    loaded = []  # noqa: RUF012

    def state_dict(self):
        return {"place": torch.tensor(self.place)}

    def load_state_dict(self, state):
        self.place = state["place"].clone().item()
        self.loaded.append(self.place)


def unequal(kind, edges=(0, 3, 20, 21, 100)):
    return lambda shard, shards: kind(range(edges[shard], edges[shard + 1]))
