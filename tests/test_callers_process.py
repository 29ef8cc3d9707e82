"""Ranks compute what the caller would, or the run stops and says why."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import psgd
from psgd.host import launch_environment
from tests.pytorch.models import OneAtATime, blobs, small_cnn
from tests.pytorch.tallies import COUNTING, Bookmarked, counts, tally_problem, unequal
from tests.support import PSGD, is_open_mpi, mpiexec, run_command, simulate

LOSS = nn.CrossEntropyLoss()
HASHING = """
import numpy as np, psgd
class Hashing:
    samples = 20
    def initial(self, rng):
        return np.zeros(1000)
    def gradient(self, x, rows, rng, out):
        out[:] = np.bincount([hash(f"word {row}") % 1000 for row in rows], minlength=1000)
        return 0.0
psgd.train(Hashing(), workers=1, quiet=True)
"""


@pytest.mark.parametrize(("launcher", "seed"), [([], "random"), (mpiexec(2), "random"), ([], "5")])
def test_string_hashes_are_alike_or_named(launcher, seed):
    command = run_command([*launcher, sys.executable, "-c", HASHING], PYTHONHASHSEED=seed)
    is_refused = command.status != 0 and "PYTHONHASHSEED=0" in command.stderr and not Path("runs").exists()
    assert is_refused if seed == "random" else command.status == 0, command.stderr


def test_ranks_and_replays_take_the_callers_settings_and_hooks_run_on_them(request):
    def settings(model):
        precision = torch.get_float32_matmul_precision()
        return {"as_set": precision == "high" and torch.is_autocast_enabled("cpu") and torch.backends.cudnn.benchmark}

    def clamping(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.register_step_post_hook(lambda *_: model[5].bias.data.clamp_(-0.01, 0.01))
        return optimizer

    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    problem = psgd.TorchProblem(model := small_cnn(), LOSS, blobs(32), evaluate=settings)
    torch.set_float32_matmul_precision("high")
    with torch.autocast("cpu"), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        run = psgd.train(problem, workers=1, epochs=9, optimizer=clamping(model), memory_format="contiguous")
    torch.set_float32_matmul_precision("highest")
    assert run.summary["as_set"] == 1 and model[5].bias.abs().max() <= 0.01
    assert run.summary["loss"] < run.metrics.loss[0]
    assert psgd.replay(run, problem, optimizer=clamping(model)).identical
    assert not torch.is_autocast_enabled("cpu") and torch.get_float32_matmul_precision() == "highest"


def test_the_caller_opens_no_shard_and_still_gets_callbacks_weights_and_resumes():
    def opener(shard, shards, caller=os.getpid()):  # noqa: B008
        assert os.getpid() != caller
        return unequal(Bookmarked, (0, 70, 100))(shard, shards)

    rows, options = [], COUNTING | {"workers": 2, "batch_size": 2, "out": "run", "resume": True}
    # A simulation stands in for the first sitting, since starting ranks takes many seconds.
    config = simulate(tally_problem(unequal(Bookmarked, (0, 70, 100))), updates=40, epochs=1, **options).folder.config
    config.write_text(config.read_text().replace('"simulate": true', '"simulate": false'))
    run = psgd.train(problem := tally_problem(opener), callback=rows.append, epochs=1, **options)
    assert counts(run) == [1] * 100 == problem.model.counts[:-1].round().tolist()
    assert [row["version"] for row in rows] == [50]
    assert psgd.replay(run, tally_problem(unequal(Bookmarked, (0, 70, 100)))).identical


def test_a_hook_whose_effect_would_stay_on_the_server_is_refused():
    optimizer, steps = torch.optim.SGD((model := small_cnn()).parameters()), []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    with pytest.raises(psgd.InputError, match=r"hook.*callback="):
        psgd.train(psgd.TorchProblem(model, LOSS, blobs(32)), workers=1, optimizer=optimizer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, data, optimizer: setattr(data, "augment", torch.neg), "train_data"),
        (lambda model, data, optimizer: data.data.tensors[1][1].add_(1), r"train_data\.data\.tensors"),
        (lambda model, data, optimizer: model[1].requires_grad_(False), "whether 1.weight is frozen"),
        (lambda model, data, optimizer: model[5].bias.data.zero_(), "the parameter 5.bias"),
        (lambda model, data, optimizer: setattr(model[3], "p", 0.6), "3.p"),
        (lambda model, data, optimizer: setattr(model[0], "track_running_stats", False), "0.track_running_stats"),
        (lambda model, data, optimizer: setattr(LOSS, "label_smoothing", 0.2), "what a job computes"),
        (lambda model, data, optimizer: optimizer.param_groups[0].update(lr=0.5), "lr_scheduler="),
    ],
)
def test_a_callbacks_change_stops_the_run_and_keeps_its_work(change, message, monkeypatch):
    monkeypatch.setattr(LOSS, "label_smoothing", 0.0)
    model, data = small_cnn(), OneAtATime(blobs(96))
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(psgd.InputError, match=f"the callback changed.*{message}"):
        simulate(
            psgd.TorchProblem(model, LOSS, data), optimizer=optimizer, epochs=3, out="run",
            callback=lambda row: row["version"] == 3 and [change(model, data, optimizer)],
        )  # fmt: skip
    assert psgd.load_run("run").last_state()["server"]["version"] == 3


class Cached(torch.utils.data.Dataset):
    """It counts its fetches, fills a cache, and draws noise from a generator of its own."""

    def __init__(self):
        self.cache, self.fetches, self.draws = np.zeros((300, 2), np.float32), 0, np.random.default_rng()

    def __len__(self):
        return 300

    def __getitem__(self, row):
        self.cache[row], self.fetches = row / 300, self.fetches + 1
        return self.cache[row] + self.draws.normal(size=2).astype(np.float32), self.cache[row, :1]


def test_a_data_sets_caches_and_generator_neither_raise_an_alarm_nor_hide_another_loss():
    model, data = nn.Linear(2, 1), Cached()
    for epochs in (1, 2):
        simulate(
            psgd.TorchProblem(model, nn.MSELoss(), data),
            epochs=epochs,
            callback=lambda row: data[7],
            out="run",
            resume=True,
        )
    with pytest.raises(psgd.InputError, match="the loss"):
        simulate(psgd.TorchProblem(model, nn.L1Loss(), data), epochs=3, out="run", resume=True)


def test_a_hook_that_changes_a_buffer_is_refused():
    optimizer = torch.optim.SGD((model := small_cnn()).parameters())
    optimizer.register_step_post_hook(lambda *_: model[0].running_mean.add_(1))
    with pytest.raises(psgd.InputError, match="beyond its trained parameters"):
        simulate(psgd.TorchProblem(model, LOSS, blobs(32)), optimizer=optimizer)


def test_own_ranks_stay_on_this_host_within_a_slurm_job_and_its_shell():
    Path("srun").write_text("#!/bin/sh\nexit 1\n")
    Path("srun").chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "HYDRA_BOOTSTRAP": "slurm", "HYDRA_LAUNCHER_EXTRA_ARGS": "--external-launcher"}
    shell = {"SLURM_PTY_PORT": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "PMI_SIZE": "4", "PMI_RANK": "0"}
    words = [*PSGD, "train", "quadratic", "--workers", "2", "--updates", "9", "--out", "run"]
    command = run_command(words, timeout=30, PATH=f"{Path.cwd()}:{os.environ['PATH']}", **job, **shell)
    assert command.status == 0 and len(psgd.load_run("run").config["ranks"]) == 3, command.stderr


@pytest.mark.parametrize(
    ("variables", "size", "rank"),
    [
        ({"SLURM_PTY_PORT": 1, "SLURM_STEP_NUM_TASKS": 4, "SLURM_TASK_PID": os.getpid()}, 4, 0),
        ({"SLURM_PTY_PORT": 1, "SLURM_STEP_NUM_TASKS": 4, "MPI_LOCALNRANKS": 3, "PMI_SIZE": 3, "PMI_RANK": 2}, 3, 2),
        ({"PMI_PORT": "host:1", "PMI_ID": 2}, None, 2),
        ({"PALS_RANKID": 1}, None, 1),
    ],
)
def test_launchers_are_recognised(variables, size, rank, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert (launch_environment.launched_size(), launch_environment.launched_rank()) == (size, rank)


def test_torchrun_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(psgd.InputError, match="mpiexec -n 3"):
        psgd.train("quadratic")


def test_a_launcher_that_does_not_tell_the_size_gets_one_run_with_one_mpi_thread():
    script = "import psgd; psgd.train('quadratic', updates=9); from mpi4py import MPI"
    script += "; assert MPI.Query_thread() == MPI.THREAD_SERIALIZED"
    hiding = ["env", "-u", "OMPI_COMM_WORLD_SIZE", "PALS_RANKID=0"]  # Open MPI has no -pmi-port
    launcher = [*mpiexec(3), *hiding] if is_open_mpi() else mpiexec(3, "-pmi-port", "-localhost", "localhost")
    command = run_command([*launcher, sys.executable, "-c", script])
    assert command.status == 0, command.stderr
    (folder,) = Path("runs").iterdir()
    assert psgd.load_run(folder).config["options"]["workers"] == 2
