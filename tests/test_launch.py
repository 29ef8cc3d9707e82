"""Whole commands and scripts, with real ranks: how they start, and every way in which they end."""

import json
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import psgd
from psgd.host.threads import fair_shares
from tests.pytorch.models import blobs, plain_loop, small_cnn
from tests.support import PSGD, ROOT, Command, Line, applied, audit, is_open_mpi, mpiexec, run_command

ENDLESS = ["train", "quadratic", "--updates", "100000000", "--worker-time", "0.002", "--out", "run"]

FAULTY = """
import os, time, numpy as np, psgd
RANK = int(os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or -1)

def fail(place):
    if os.environ["FAULT"] == place:
        open("failed-at", "w").write(str(time.time()))
        raise ZeroDivisionError("planted")

class Problem:
    samples, calls = 10, 0

    def initial(self, rng):
        return np.zeros(2)

    def gradient(self, x, rows, rng, out):
        self.calls += 1
        rank = os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
        if self.calls > 5 and rank == "2":
            fail("worker")
        if self.calls > 5 and os.environ["FAULT"] == "worker":
            time.sleep(100)
        out[:] = 1
        return 0.0

class Rule(psgd.Rule):
    def scale(self, arrival):
        if arrival.version == 5:
            fail("server")
        return 1.0

def problem():
    if RANK == 2:
        fail("set-up")
    if RANK == 0 and os.environ["FAULT"] == "set-up":
        time.sleep(100)
    return Problem()

if __name__ == "__main__":
    psgd.train(problem(), updates=1)
    if RANK == 2:
        fail("script")
    psgd.train(problem(), updates=10**6, rule=Rule)
"""


def test_the_readmes_first_command():
    command = run_command([*PSGD, "train", "digits", "--workers", "4"])
    assert command.status == 0, command.stderr
    (folder,) = Path("runs").iterdir()
    run = psgd.load_run(folder)
    assert run.summary["test_accuracy"] >= 0.95 and applied(run).worker.nunique() == 4
    assert "test_accuracy" in command.stdout and str(run.path) in command.stdout
    assert "loss" in command.stderr and "delay" in command.stderr
    audit(run)
    assert psgd.replay(run).identical


def test_one_worker_equals_a_plain_loop_with_a_callback_in_this_process():
    def groups(model):
        return torch.optim.Adam([{"params": model[:2].parameters(), "lr": 0.003}, {"params": model[5].parameters()}])

    def halving(optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)

    data, rows, ours, theirs = blobs(32, torch.float64), [], *(small_cnn(dropout=0).double() for _ in range(2))
    own, optimizer = groups(ours), groups(theirs)
    with open("log", "w") as unpicklable:
        psgd.train(
            psgd.TorchProblem(ours, torch.nn.CrossEntropyLoss(), data), workers=1, max_delay=0, sampling="ig",
            batch_size=8, updates=12, optimizer=own, lr_scheduler=halving, lr_scheduler_interval="update",
            callback=lambda row: print(row, file=unpicklable) or rows.append(ours[5].bias[0].item()),
        )  # fmt: skip
    scheduler = halving(optimizer)
    plain_loop(theirs, data, optimizer, 12, after_step=lambda step: scheduler.step())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-9)
    torch.testing.assert_close(own.state_dict()["state"], optimizer.state_dict()["state"])
    assert len(set(rows)) == 4 and rows[-1] == ours[5].bias[0].item()
    assert "mpi4py.MPI" not in sys.modules


def test_a_callback_stops_real_ranks_and_its_exception_keeps_the_weights():
    assert psgd.train(Line(), workers=2, epochs=10**6, callback=lambda row: row["epoch"] > 3).status == "stopped"
    with pytest.raises(ZeroDivisionError):
        psgd.train(Line(), workers=2, epochs=10**6, callback=lambda row: row["version"] and 1 / 0, out="run")
    assert psgd.load_run("run").status == "interrupted" and psgd.replay("run", Line()).identical


def test_a_script_runs_once_and_its_data_sets_subprocesses_never_start_mpi():
    Path("script.py").write_text("""
import multiprocessing, sys, numpy as np, psgd

class Problem:
    samples = 4
    def initial(self, rng):
        return np.zeros(1)
    def gradient(self, x, rows, rng, out):
        out[:] = 1
        return 0.0
    def evaluate(self, x):
        print("from a worker")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return {"child_has_mpi": pool.apply(eval, ["'mpi4py.MPI' in __import__('sys').modules"])}

print("script ran")
print(psgd.train(Problem(), workers=1, quiet=True).summary["child_has_mpi"], "torch" in sys.modules)
""")
    command = run_command([sys.executable, "script.py"])
    assert sorted(command.stdout.splitlines()) == ["0.0 False", "from a worker", "from a worker", "script ran"]


@pytest.mark.parametrize(
    ("how", "fault", "rank"),
    [
        ("own ranks", "worker", 2),
        ("own ranks", "server", 0),
        ("mpiexec", "worker", 2),
        ("mpiexec", "set-up", 2),
        ("script", "server", 0),
        ("script", "script", 2),
    ],
)
def test_an_exception_ends_the_job_within_10_s_with_one_traceback_that_names_the_rank(how, fault, rank):
    Path("faulty.py").write_text(FAULTY)
    words = [*PSGD, "train", "faulty.py:problem", "--rule", "faulty.py:Rule", "--updates", "1000000", "--workers", "2"]
    words += ["--eval-every", "never"]
    words = {"own ranks": words, "mpiexec": [*mpiexec(3), *words], "script": [*mpiexec(3), sys.executable, "faulty.py"]}
    command = run_command(words[how], FAULT=fault)
    assert time.time() - float(Path("failed-at").read_text()) < 10
    assert command.status not in (0, 2)
    assert command.stderr.count("Traceback") == 1, command.stderr
    assert f"rank {rank} on" in command.stderr and "ZeroDivisionError: planted" in command.stderr
    assert 'faulty.py", line' in command.stderr


@pytest.mark.parametrize(
    ("launcher", "number"),
    [([], signal.SIGINT), ([], signal.SIGTERM), ([], signal.SIGKILL), (mpiexec(3), signal.SIGINT)],
    ids=["ctrl-c", "sigterm", "sigkill", "ctrl-c to mpiexec"],
)
def test_a_signal_saves_the_weights_and_leaves_nothing_behind(launcher, number):
    with Command([*launcher, *PSGD, *ENDLESS, "--workers", "2"]) as command:
        command.until_training("run")
        command.process.send_signal(number)
        assert command.finish(timeout=10) != 0
    run = psgd.load_run("run")
    assert "Traceback" not in command.stderr
    assert run.status == "interrupted" and run.summary["updates"] >= 20
    assert psgd.replay(run).identical


@pytest.mark.parametrize("victim", [0, 2])
def test_after_a_kill_the_launcher_restarts_from_the_checkpoint(victim):
    words = [*ENDLESS, "--updates", "400", "--workers", "2", "--checkpoint-every", "50"]
    with Command([*PSGD, *words]) as command:
        command.until_training("run", rows=120)
        command.rank(victim).kill()
        assert command.finish() == 0, command.stderr
    assert f"rank {victim}" in command.stderr
    run = psgd.load_run("run")
    audit(run, jobs=400)
    assert run.config["earlier_stages"][0]["until_version"] >= 100 and psgd.replay(run).identical


def test_a_worker_killed_under_the_users_mpiexec_is_outlived_under_ulfm_and_otherwise_resumed():
    """Only Open MPI has ULFM, and CI runs this file under both libraries."""
    has_ulfm = is_open_mpi()
    words = [*PSGD, *ENDLESS, "--updates", "500", "--checkpoint-every", "20", "--transport", "messages", "--resume"]
    with Command([*mpiexec(3, *["--with-ft", "ulfm"] * has_ulfm), *words]) as command:
        command.until_training("run", rows=50)
        command.rank(2).kill()
        assert (command.finish(timeout=30) == 0) == has_ulfm, command.stderr
    if has_ulfm:
        assert "rank 2 does not answer" in command.stderr and psgd.load_run("run").summary["gradients_lost"] == 1
    else:
        assert run_command([*mpiexec(3), *words]).status == 0
    audit(run := psgd.load_run("run"), jobs=500)
    assert len(run.config["earlier_stages"]) == (not has_ulfm) and psgd.replay(run).identical


def test_ctrl_c_ends_a_script_with_130():
    script = "import psgd; psgd.train('quadratic', simulate=True, updates=10**9, out='run')"
    with Command([sys.executable, "-c", script]) as command:
        command.until_training("run")
        command.process.send_signal(signal.SIGINT)
        assert command.finish() == 130


def test_killing_the_ranks_parent_as_they_start_leaves_nothing_behind():
    with Command([*PSGD, *ENDLESS, "--workers", "2"]) as command:
        ranks = []
        command.until(lambda: ranks.extend(p for p in command.processes() if "-P" in p.cmdline()[:2]) or ranks)
        ranks[0].parent().kill()
        assert command.finish(timeout=10) == 1


def test_a_rank_that_exits_before_it_starts_fails_the_run_with_its_last_words():
    Path("sitecustomize.py").write_text("""
import os
if "1" in map(os.environ.get, ("PMI_RANK", "OMPI_COMM_WORLD_RANK")):
    os.write(2, b"a broken installation\\n")
    os._exit(1)
""")
    command = run_command([*PSGD, *ENDLESS, "--workers", "1"], timeout=30, PYTHONPATH=f"{Path.cwd()}:{ROOT}")
    assert command.status == 1 and "a broken installation" in command.stderr


def test_without_restarts_a_kill_fails_the_run_and_a_resume_may_change_the_workers():
    with Command([*PSGD, *ENDLESS, "--workers", "2", "--checkpoint-every", "1000s", "--restarts", "0"]) as command:
        command.until_training("run", rows=50)
        shared = [Path(part.path) for part in command.rank(1).memory_maps() if part.path.startswith("/dev/shm/")]
        victim, caller = command.rank(1), psutil.Process(command.process.pid)
        # As on a busy host: MPICH's helper gets its turn only once the rank is quite dead, and psgd after that.
        late = [] if is_open_mpi() else [victim.parent(), caller]
        for process in late:
            process.suspend()
        victim.kill()
        for process in late:
            time.sleep(0.2)
            process.resume()
        assert command.finish(timeout=10) == 1
    assert shared and not any(map(Path.exists, shared))
    killed = psgd.load_run("run")
    assert "psgd: rank 1 was killed" in command.stderr and "--resume --out" in command.stderr
    assert killed.status == "failed" and killed.last_state()["server"]["version"] == killed.summary["updates"] >= 50
    updates = len(killed.ledger) + 30
    run = psgd.train("quadratic", out="run", resume=True, workers=3, updates=updates)
    audit(run, jobs=updates)
    assert psgd.replay(run).identical


@pytest.mark.parametrize(("launcher", "workers", "status"), [([], 2, 0), (mpiexec(3), 2, 0), ([], 1, 1)])
def test_a_run_goes_on_without_a_paused_worker_or_names_it(launcher, workers, status):
    words = [*ENDLESS, "--updates", "400", "--workers", workers, "--worker-timeout", "0.3", "--eval-every", "never"]
    with Command([*launcher, *PSGD, *words]) as command:
        command.until_training("run")
        command.rank(1).suspend()
        assert command.finish(timeout=30) == status, command.stderr
    assert "rank 1" in command.stderr
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["gradients_lost"] >= 1 and (status or summary["gradients_applied"] == 400)


def test_a_paused_server_is_named_and_a_killed_one_is_restarted_from_the_checkpoint():
    words = [*PSGD, *ENDLESS, "--updates", "300", "--workers", "1", "--servers", "2", "--checkpoint-every", "20"]
    with Command([*words, "--worker-timeout", "0.3", "--checkpoint-every", "1"]) as command:
        command.until_training("run", rows=50)
        command.rank(1).suspend()
        assert command.finish(timeout=30) == 1 and "no answer from the server at rank 1" in command.stderr
    rows = len(psgd.load_run("run").ledger)
    with Command([*words, "--resume"]) as command:
        command.until_training("run", rows=rows + 50)
        command.rank(1).kill()
        assert command.finish() == 0, command.stderr
    audit(run := psgd.load_run("run"), jobs=300)
    assert len(run.stages) == 3 and psgd.replay(run).identical


def test_own_ranks_see_what_the_script_set_in_its_neighbours_even_with_no_streams_and_a_long_tmpdir():
    Path("settings.py").write_text("SLOPE = 1")
    Path("toy.py").write_text("""
import numpy as np, settings
class Toy:
    samples = 1
    def initial(self, rng):
        return np.zeros(1)
    def gradient(self, x, rows, rng, out):
        out[:] = settings.SLOPE
        return 0.0
""")
    script = "import psgd, settings, toy; settings.SLOPE = 7; psgd.train(toy.Toy(), workers=1, lr=1, out='run')"
    Path("script.py").write_text(script)
    (long := Path("t" * 120).absolute()).mkdir()
    assert run_command(["sh", "-c", f"'{sys.executable}' script.py >&- 2>&-"], TMPDIR=str(long)).status == 0
    assert psgd.load_run("run").weights["x"] == -7


def test_a_rank_that_leaves_the_script_ends_the_next_run():
    script = "import psgd; psgd.train('quadratic', updates=1).is_main and psgd.train('quadratic', updates=1)"
    command = run_command([*mpiexec(2), sys.executable, "-c", script], timeout=30)
    assert command.status != 0 and "rank 1 has left the script" in command.stderr


def test_bad_input_under_mpiexec_is_one_message_and_exit_2():
    command = run_command([*mpiexec(3), *PSGD, "train", "lenet", "--data", "nowhere"])
    assert command.status == 2
    assert command.stderr.count("psgd:") == 1 and "nowhere" in command.stderr and not Path("runs").exists()


def test_a_launcher_that_does_not_match_the_library_stops_before_writing_anything():
    command = run_command([*PSGD, "train", "quadratic", "--out", "run"], SLURM_STEP_NUM_TASKS="4", SLURM_PROCID="0")
    assert command.status == 2 and not Path("run").exists()
    assert "started 4 tasks" in command.stderr and ("MPICH" in command.stderr or "Open MPI" in command.stderr)


def test_what_cannot_be_pickled_is_refused_unless_the_ranks_can_build_it_by_name():
    Path("locked.py").write_text(
        "import threading\nfrom tests.support import Line\nproblem = Line()\nproblem.lock = threading.Lock()\n"
    )
    run = psgd.train("locked.py:problem", workers=1, quiet=True)
    assert not np.array_equal(run.weights["x"], run.initial_weights["x"])
    with pytest.raises(psgd.InputError, match="cannot be sent to the workers"):
        psgd.train(sys.modules["locked"].problem)


@pytest.mark.parametrize(
    ("cores", "shares"),
    [
        ([range(16)] * 4, [4] * 4),
        ([range(2)] * 4, [1] * 4),
        ([[0], [1], [2]], [1] * 3),
        ([range(6), range(6), range(6, 12)], [3, 3, 6]),
    ],
)
def test_a_ranks_threads_are_its_share_of_the_cores_that_it_may_use(cores, shares):
    assert fair_shares([frozenset(allowed) for allowed in cores]) == shares
