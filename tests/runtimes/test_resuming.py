import errno
import itertools
import shutil
import signal
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch

import psgd
from psgd.core.coordinator import Coordinator
from psgd.core.delay_rules import RULES
from psgd.options.declared import FORMAT_VERSION
from psgd.runs import files, logs
from psgd.runs.folder import RunFolder
from psgd.runs.writer import RunWriter
from psgd.runtimes import simulated
from psgd.training import train as training
from tests.pytorch.models import OneAtATime, blobs, small_cnn, stateful_problem
from tests.support import ROOT, Line, audit, simulate

OBJECTS = {"optimizer": torch.optim.Adam, "rule": RULES["staleness-aware"], "out": "run", "resume": True}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    "options",
    [{}, {"algorithm": "async-smg"}, {"algorithm": "smg"}, {"momentum": 0.5}, {"algorithm": "incon", "write": "block"}],
)
def test_fifty_updates_and_fifty_more_equal_a_hundred(options):
    options = options | {"workers": 1, "batch_size": 9}
    simulate(Line(), updates=50, out="run", **options)
    resumed = simulate(Line(), updates=100, out="run", resume=True, **options)
    np.testing.assert_equal(resumed.weights, simulate(Line(), updates=100, **options).weights)
    audit(resumed, jobs=100)


def test_resume_starts_an_absent_run_and_leaves_a_finished_one_untouched():
    simulate(Line(), updates=20, out="run", resume=True)
    before = contents("run")
    for options in ({"updates": 20}, {}, {"updates": 10}):
        assert simulate(Line(), out="run", resume=True, **options).summary["updates"] == 20
    assert contents("run") == before


def with_adam():
    model = small_cnn()
    return psgd.TorchProblem(model, torch.nn.CrossEntropyLoss(), blobs(32)), torch.optim.Adam(model.parameters())


def test_a_script_of_two_stages_ends_the_same_whether_the_first_was_finished_before_or_not():
    def stages(*folders, resume=True):
        problem, optimizer = with_adam()
        for out in folders:
            simulate(problem, optimizer=optimizer, batch_size=8, updates=3, out=out, resume=resume)
        return problem.model.state_dict(), optimizer.state_dict()["state"]

    straight = stages("a", "b", resume=False)
    torch.testing.assert_close(stages("a", "c"), straight, rtol=0, atol=0)


def test_a_finished_run_without_a_checkpoint_of_its_end_says_that_the_optimizer_gets_no_state(capsys):
    for options in ({"updates": 2}, {"updates": 3, "checkpoint_every": "never"}, {}):
        problem, optimizer = with_adam()
        simulate(problem, optimizer=optimizer, out="run", resume=True, **options)
    assert not optimizer.state and capsys.readouterr().err.count("the optimizer's state") == 1


def test_a_resume_that_is_refused_or_diverges_leaves_the_model_as_it_was():
    problem, optimizer = with_adam()
    trained = simulate(problem, optimizer=optimizer, updates=3, out="run").weights
    with pytest.raises(psgd.InputError, match="RAdam"):
        simulate(problem, optimizer=torch.optim.RAdam, updates=6, out="run", resume=True)
    problem.loss_fn = lambda output, target: output.mean() * np.nan
    with pytest.raises(psgd.Diverged):
        simulate(problem, optimizer=optimizer, updates=6, out="run", resume=True)
    np.testing.assert_equal({name: tensor.numpy() for name, tensor in problem.model.state_dict().items()}, trained)


def test_a_finished_run_of_real_ranks_is_not_packed_for_new_ones(monkeypatch):
    config = simulate(Line(), updates=5, out="run").folder.config
    config.write_text(config.read_text().replace('"simulate": true', '"simulate": false'))
    monkeypatch.setattr(training, "ship", lambda *arguments: pytest.fail("the problem was packed"))
    assert psgd.train(Line(), out="run", resume=True).summary["updates"] == 5


@pytest.mark.parametrize(
    "options",
    [
        {"rule": "delay-adaptive", "lr_schedule": "cosine"},
        {"algorithm": "sync"},
        {"algorithm": "incon", "aggregate": 3},
    ],
)
def test_a_run_that_changed_its_workers_and_length_replays_whole(options):
    simulate(Line(), workers=5, epochs=7, worker_time="exponential:1", out="run", **options)
    simulate(Line(), workers=2, epochs=20, out="run", resume=True)
    run = simulate(Line(), workers=3, epochs=31, out="run", resume=True)
    assert sorted(run.ledger.job) == list(range(62))
    assert sum(worker["gradients"] for worker in run.summary["workers"]) == 62
    assert [stage["options"]["workers"] for stage in run.config["earlier_stages"]] == [5, 2]
    assert psgd.replay(run, Line()).identical


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (Line(seed=1), {}, r"the data has changed \(inputs, labels\)"),
        (Line(dimension=6), {}, r"the model has changed; x was float64\[5\] and is float64\[6\]"),
        (Line(), {"batch_size": 5}, "--batch-size was 32 and cannot become 5"),
        (Line(), {"seed": 5}, "--seed was 0"),
        (Line(), {"workers": 3}, "--workers was 4"),
    ],
)
def test_a_change_is_refused_by_name_and_nothing_is_lost(problem, options, message):
    simulate(Line(), updates=5, partition="iid", out="run")
    before = contents("run")
    with pytest.raises(psgd.InputError, match=message):
        simulate(problem, updates=10, out="run", resume=True, **options)
    assert contents("run") == before


def interrupted(version, **options):
    def interrupt(row):
        if row["version"] == version:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        simulate(Line(), callback=interrupt, eval_every=1, out="run", **options)


@pytest.fixture
def prompt(monkeypatch):
    monkeypatch.setattr(simulated, "TICK", 0)


def test_an_interrupt_within_a_round_never_merges_a_part_of_it(prompt, monkeypatch):
    options = {"algorithm": "local-smg", "workers": 3, "worker_time": [1, 2, 3], "epochs": 6}
    straight, arrivals, arrive = simulate(Line(), **options), itertools.count(1), Coordinator.arrived

    def arrive_and_interrupt(*arguments):
        if next(arrivals) == 8:
            signal.raise_signal(signal.SIGINT)
        return arrive(*arguments)

    monkeypatch.setattr(Coordinator, "arrived", arrive_and_interrupt)
    interrupted(None, **options)
    assert psgd.load_run("run").summary["gradients_applied"] == 6
    np.testing.assert_equal(simulate(Line(), out="run", resume=True).weights, straight.weights)


class Tallying(psgd.Rule):
    updates = 0

    def initial_state(self, x):
        return {"seen": deque(maxlen=3), "draws": np.random.default_rng(0)}

    def scale(self, arrival):
        self.state["seen"].append(arrival.version + 1)
        return self.state["draws"].random() / sum(self.state["seen"])

    def step(self, x, gradient, update):
        self.updates += 1
        x -= update.lr * gradient / self.updates


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "sync"},
        {"aggregate": 3, "max_delay": 0, "rule": Tallying},
        {"algorithm": "auto", "partition": "iid", "aggregate": 3, "max_delay": 0},
    ],
)
def test_an_interrupt_within_an_update_leaves_no_short_one(options, prompt, monkeypatch):
    options = options | {"workers": 3, "updates": 6}
    straight, arrivals, arrive = simulate(Line(), **options), itertools.count(1), Coordinator.arrived
    monkeypatch.setattr(
        Coordinator,
        "arrived",
        lambda *given: [arrive(*given), next(arrivals) == 8 and signal.raise_signal(signal.SIGINT)][0],
    )
    interrupted(None, **options)
    assert psgd.load_run("run").summary["gradients_applied"] == 6
    resumed = simulate(Line(), out="run", resume=True, **options)
    np.testing.assert_equal(resumed.weights, straight.weights)
    assert psgd.replay(resumed, Line(), rule=options.get("rule")).identical


def test_an_exception_in_a_job_loses_no_update():
    class Failing(Line):
        def gradient(self, x, rows, rng, out):
            return super().gradient(x, rows, rng, out) + 0 / next(calls)

    calls = itertools.count(-40)
    with pytest.raises(ZeroDivisionError):
        simulate(Failing(), updates=60, aggregate=2, eval_every="never", out="run")
    made = psgd.load_run("run").summary["updates"]
    run = simulate(Line(), out="run", resume=True)
    assert run.config["earlier_stages"][0]["until_version"] == made > 10
    audit(run, jobs=120)
    assert psgd.replay(run, Line()).identical


def test_weights_that_are_later_than_the_checkpoint_are_kept():
    class Failing(psgd.Rule):
        def scale(self, arrival):
            return 1 + 0 / (arrival.version - faults[0])

    faults, options = [17], {"rule": Failing, "updates": 30, "checkpoint_every": 10, "out": "run", "resume": True}
    with pytest.raises(ZeroDivisionError):
        simulate(Line(), **options)
    later, faults[0] = Path("run/model.safetensors").read_bytes(), -1
    audit(simulate(Line(), **options), jobs=30)
    assert Path("run/model-before-resume-1.safetensors").read_bytes() == later


def relabel(problem):
    problem.train_data.data.tensors[1][1] = 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda problem: setattr(problem.loss_fn, "label_smoothing", 0.1), "the loss, the layers"),
        (lambda problem: problem.model.__setitem__(2, torch.nn.GELU()), "the loss, the layers"),
        (lambda problem: setattr(problem.model[3], "p", 0.5), "the loss, the layers"),
        (lambda problem: setattr(problem.model[0], "momentum", 0.5), "running_mean was merged by 0.9"),
        (relabel, r"train_data\.data\.tensors"),
    ],
)
def test_another_function_of_the_same_shapes_is_refused(change, message):
    first, second = (psgd.TorchProblem(small_cnn(), torch.nn.CrossEntropyLoss(), OneAtATime(blobs(96))) for _ in "12")
    simulate(first, updates=2, out="run")
    change(second)
    for updates in (2, 4):  # as a finished run, and as a longer one
        with pytest.raises(psgd.InputError, match=message):
            simulate(second, updates=updates, out="run", resume=True)


def test_another_built_in_problem_and_a_strangers_folder_are_refused():
    simulate("logistic", updates=2, out="run")
    with pytest.raises(psgd.InputError, match="its problem is logistic"):
        simulate("least-squares", updates=4, out="run", resume=True)
    for ledger, other in (("date,amount\n", "notes"), ("", "metrics.csv")):
        Path(folder := f"with-{other}").mkdir()
        Path(folder, "ledger.csv").write_text(ledger)
        Path(folder, other).write_text("mine")
        with pytest.raises(psgd.InputError, match="not empty"):
            simulate(Line(), out=folder, resume=True)


def flip_last_byte(path):
    content = bytearray(Path(path).read_bytes())
    content[-1] ^= 1
    Path(path).write_bytes(content)


def test_a_resume_keeps_the_bound_and_stops_at_its_limit_with_more_jobs_outstanding(prompt):
    interrupted(50, workers=32, updates=1000, lr=0.001, worker_time="exponential:1")
    bound = psgd.load_run("run").config["options"]["max_delay"]
    assert simulate(Line(), out="run", resume=True, updates=55).summary["updates"] == 55
    run = simulate(Line(), out="run", resume=True, updates=200, workers=64)
    assert run.config["options"]["max_delay"] == bound
    audit(run, jobs=200)
    assert psgd.replay(run, Line()).identical


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda: Path("run/metrics.csv").unlink(), {}, "metrics.csv is missing"),
        (lambda: Path("run/metrics.csv").write_text("version\n0\n"), {}, "metrics.csv is not as it was"),
        (lambda: Path("run/ledger.csv").write_text("job\n" + "1\n" * 999), {}, "ledger.csv is not as it was"),
        (lambda: Path("run/summary.json").write_text("{}"), {}, "has no 'status'"),
        (lambda: Path("run/checkpoint.safetensors").write_text("?"), {}, "cannot be read"),
        (
            lambda: flip_last_byte("run/checkpoint.safetensors"),
            {},
            "checkpoint.safetensors cannot be read: it is damaged",
        ),
        (lambda: flip_last_byte("run/initial.safetensors"), {}, "initial.safetensors has changed"),
        (lambda: files.write_weights(Path("run/initial.safetensors"), {"y": np.ones(1)}), {}, "does not fit"),
        (lambda: None, {"optimizer": torch.optim.RAdam}, "RAdam"),
        (lambda: None, {"optimizer": lambda parameters: torch.optim.Adam(parameters, 0.5)}, "lr was 0.001 and is 0.5"),
        (lambda: None, {"rule": RULES["dc-asgd"]}, "--rule was <StalenessAware>"),
        (lambda: simulate(Line(), updates=7, checkpoint_every="never", **OBJECTS), {}, "no checkpoint of its end"),
    ],
)
def test_a_resume_that_would_go_wrong_is_refused_and_changes_nothing(damage, options, message):
    simulate(Line(), updates=5, **OBJECTS)
    damage()
    before = contents("run")
    with pytest.raises(psgd.InputError, match=message):
        simulate(Line(), updates=10, **OBJECTS | options)
    assert contents("run") == before


def test_a_run_that_is_in_use_is_not_resumed():
    simulate(Line(), updates=5, out="run")
    folder = RunFolder("run")
    folder.claim(resume=True)
    with pytest.raises(psgd.InputError, match="in use"):
        simulate(Line(), updates=10, out="run", resume=True)
    folder.release()


def test_a_run_that_is_interrupted_before_its_first_job_lets_go_of_its_folder(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("psgd.training.setup.choose_here", interrupt)
        simulate(Line(), updates=5, out="run")
    assert psgd.load_run("run").status == "interrupted"
    audit(simulate(Line(), out="run", resume=True), jobs=5)


class Unsavable(psgd.Rule):
    def initial_state(self, x):
        return {"thing": object()}


@pytest.mark.parametrize(
    ("options", "message"), [({"keep_best": "max:f1"}, "no metric 'f1'"), ({"rule": Unsavable}, "cannot hold")]
)
def test_a_refused_start_leaves_nothing_in_the_way_of_the_mended_one(options, message):
    Path("mine").mkdir()
    for out in ("mine", "new"):
        with pytest.raises(psgd.InputError, match=message):
            simulate(Line(), out=out, **options)
    assert list(Path().rglob("*")) == [Path("mine")]


@pytest.mark.parametrize(("every", "least", "most"), [("1e-9s", 5, 6), ("999s", 1, 1), ("never", 0, 0)])
def test_checkpoints_follow_the_wall_clock(every, least, most, prompt, monkeypatch):
    saved = []
    monkeypatch.setattr(RunWriter, "checkpoint", lambda writer, state: saved.append(state))
    simulate(Line(), updates=5, checkpoint_every=every)
    assert least <= len(saved) <= most


@pytest.mark.parametrize("writes_left", range(12))
def test_a_disk_that_fills_at_any_write_loses_no_checkpoint(writes_left, monkeypatch):
    """From some write on, each one leaves half of its bytes and fails."""
    budget, append, save = iter(range(writes_left)), logs.Log.write, files.safetensors.numpy.save_file

    def append_until_full(log, data):
        if next(budget, None) is None:
            append(log, data[: len(data) // 2])
            with files.writing(log.path):
                raise OSError(errno.ENOSPC, "No space left on device")
        append(log, data)

    def save_until_full(arrays, path, metadata):
        if next(budget, None) is None:
            Path(path).write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(arrays, path, metadata)

    options = {"updates": 30, "checkpoint_every": 7, "eval_every": 5, "partition": "iid", "out": "run", "resume": True}
    with monkeypatch.context() as patch:
        patch.setattr(logs.Log, "write", append_until_full)
        patch.setattr(files.safetensors.numpy, "save_file", save_until_full)
        with pytest.raises(psgd.RunFailed, match="cannot be written: No space"):
            simulate(Line(), worker_time="exponential:1", **options)
    assert not Path("run/summary.json").exists() or files.read_json(Path("run/summary.json"))["status"] == "failed"
    run = simulate(Line(), **options)
    audit(run, jobs=30)
    assert run.metrics.version.tolist() == list(range(0, 31, 5))
    assert psgd.replay(run, Line()).identical


def test_a_folder_of_format_version_1_opens_resumes_and_replays():
    shutil.copytree(ROOT / "tests/data/format-1", "run")
    run = psgd.load_run("run")
    assert (run.config["format_version"], run.status, run.weights["x"].shape) == (1, "interrupted", (6,))
    assert len(run.ledger[run.ledger.outcome == "applied"]) == run.summary["gradients_applied"]
    assert psgd.replay(run, rtol=1e-9).updates == run.summary["updates"]
    resumed = psgd.train("quadratic", out="run", resume=True, quiet=True, worker_time=0)
    audit(resumed, jobs=199)  # the interrupt made one short update
    assert psgd.replay(resumed, rtol=1e-9).updates == 100


@pytest.mark.parametrize("version", [1, 2])
def test_a_torch_run_of_each_format_version_replays_and_resumes(version):
    """Its model is compiled, its buffers are of every kind, and its loss ignores some labels."""
    folder = ROOT / f"tests/data/format-{version}-torch"
    shutil.copytree(folder, "run")
    assert psgd.load_run("run").config["format_version"] == version

    def replays_up_to(updates):
        """One norm follows another, so the first one's gradient is rounding noise, which Adam makes into steps."""
        replayed, saved = psgd.replay("run", stateful_problem(), rtol=100), psgd.load_run("run")
        for name, expected in saved.weights_like(replayed.weights).items():
            is_noisy = name in ("norms.1.weight", "norms.1.bias", "norms.2.running_mean", "norms.2.running_var")
            np.testing.assert_allclose(replayed.weights[name], expected, 1e-4, 0.01 if is_noisy else 1e-6)
        return replayed.updates == updates

    assert replays_up_to(6)
    resumed = simulate(stateful_problem(), optimizer=torch.optim.Adam, updates=9, out="run", resume=True)
    assert resumed.config["format_version"] == version and replays_up_to(9)


def test_a_folder_from_a_newer_release_is_refused():
    config = simulate(Line(), out="run").folder.config
    config.write_text(config.read_text().replace(f'"format_version": {FORMAT_VERSION}', '"format_version": 99'))
    with pytest.raises(psgd.InputError, match="newer psgd"):
        psgd.load_run("run")
