"""Seeded draws of features, which must work together or be refused before anything is written."""

import itertools
import random
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import psgd
from tests.pytorch.models import blobs, shop_problem, small_cnn
from tests.support import audit

_CHOICES = {
    "algorithm": ["auto"] * 5 + ["con"] * 3 + ["sync", "incon", "async-smg", "local-smg"],
    "rule": [None] * 6 + ["overlap", "staleness-aware", "dc-asgd"],
    "wire": ["exact"] * 3 + ["bfloat16", "int8", "int4"],
    "pipeline": ["auto", "on", "off"],
    "local_steps": [1, 1, 1, 3],
    "servers": [1, 1, 2, 3],
    "partition": ["shared"] * 3 + ["iid", "label"],
    "compile": ["off"] * 9 + ["on"],
    "transport": ["auto", "messages"],
    "optimizer": ["sgd", "adam", "adagrad"],
    "aggregate": [None, None, 2],
    "max_delay": [..., ..., 2],
    "on_stale": ["wait"] * 3 + ["drop"],
    "clip_grad_norm": [None, None, 1.0],
    "ema": [None] * 3 + [0.9],
}


def _problem(has_tables, form):
    problem = shop_problem() if has_tables else psgd.TorchProblem(small_cnn(), torch.nn.CrossEntropyLoss(), blobs(96))
    rows = TensorDataset(*problem.train_data[:])
    data = {
        "rows": rows,
        "sampler": DataLoader(rows, 4, sampler=torch.utils.data.WeightedRandomSampler(torch.ones(96), 96)),
        "streams": lambda shard, shards: (rows[row] for row in range(shard, 96, shards)),
    }
    return psgd.TorchProblem(problem.model, problem.loss_fn, data[form])


def run_combinations(count, first_seed, **more):
    """Draws until so many have run."""
    ran = (seed for seed in range(first_seed, first_seed + 5 * count) if _try_combination(seed, str(seed), **more))
    assert len(list(itertools.islice(ran, count))) == count


def _try_combination(seed, out, **more):
    """Returns whether it ran."""
    draw = random.Random(seed)
    options = {name: value for name, choices in _CHOICES.items() if (value := draw.choice(choices)) not in (None, ...)}
    kind = draw.random() < 0.4, draw.choice(["rows", "rows", "rows", "sampler", "streams"])
    options |= {"batch_size": 4, "quiet": True, "out": out, "resume": True, "seed": 0, "threads": 1} | more
    try:
        first = psgd.train(_problem(*kind), epochs=1, **options)
    except psgd.InputError:
        assert not Path(out).exists(), options
        return False
    run = psgd.train(_problem(*kind), epochs=2, **options | {"out": first.path})
    if run.is_main:
        audit(run)
        assert run.summary["updates"] > first.summary["updates"] and psgd.replay(run, _problem(*kind)).identical, (
            options
        )
    return True
