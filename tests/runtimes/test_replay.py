import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import psgd
from psgd.cli import main
from tests.pytorch.models import OneAtATime, blobs, small_cnn
from tests.support import Line, simulate


@pytest.fixture
def run():
    np.savetxt("rows.csv", np.random.default_rng(0).standard_normal((40, 4)), delimiter=",")
    return simulate("least-squares", data="rows.csv", worker_time="exponential:1", batch_size=4, updates=60, out="run")


def edit_ledger(change):
    table = pd.read_csv("run/ledger.csv")
    change(table)
    table.to_csv("run/ledger.csv", index=False, lineterminator="\r\n", encoding="utf-8-sig")


def edit_config(change):
    config = json.loads(Path("run/config.json").read_text())
    change(config)
    Path("run/config.json").write_text(json.dumps(config))


def nudge_data():
    rows = np.loadtxt("rows.csv", delimiter=",")
    rows[3, 3] += 1e-9
    np.savetxt("rows.csv", rows, delimiter=",")


def test_the_command_exits_0_only_if_the_weights_match(run, capsys):
    assert main(["replay", "run"]) == 0
    assert "bit for bit" in capsys.readouterr().out
    nudge_data()
    assert main(["replay", "run"]) == 1
    assert "the data has changed (labels from" in capsys.readouterr().err
    assert main(["replay", "run", "--rtol", "1e-6"]) == 0
    assert main(["replay", "run", "--rtol", "1e-15"]) == 1


def test_a_ledger_that_was_only_saved_again_still_replays(run):
    edit_ledger(lambda table: None)
    assert psgd.replay("run").identical


@pytest.mark.parametrize(
    ("column", "value"),
    [("read_version", 1), ("read_version", 99), ("job", 3), ("job", 5000), ("version", 7), ("outcome", "dropped"),
     ("delay", 77), ("worker", -1), ("seconds", 0.5)],
)  # fmt: skip
def test_a_tampered_ledger_fails_and_is_named(run, column, value):
    edit_ledger(lambda table: table.__setitem__(column, table[column].where(table.index != 30, value)))
    with pytest.raises(psgd.ReplayMismatch, match=r"ledger\.csv has changed"):
        psgd.replay("run", rtol=10)


def test_a_shortened_ledger_fails(run):
    run.folder.ledger.write_text("".join(run.folder.ledger.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(psgd.ReplayMismatch, match=r"ledger\.csv has changed"):
        psgd.replay("run")


def test_another_library_or_processor_is_named_when_the_weights_differ(run):
    edit_config(lambda config: [config["libraries"].update(numpy="1.0"), config["ranks"][0].update(processor="Z80")])
    assert psgd.replay("run").identical
    nudge_data()
    with pytest.raises(psgd.ReplayMismatch, match=r"numpy was 1\.0 and is .*Z80.*--rtol"):
        psgd.replay("run")


def test_data_that_has_moved_can_be_pointed_to(run):
    Path("rows.csv").rename("moved.csv")
    assert main(["replay", "run"]) == 2
    assert main(["replay", "run", "--data", "moved.csv"]) == 0
    with pytest.raises(psgd.InputError, match="--data must be a path"):
        psgd.replay("run", data=np.ones((40, 4)))


def test_a_config_without_options_is_refused(run):
    edit_config(lambda config: config.update(options=None))
    with pytest.raises(psgd.InputError, match="not written by psgd"):
        psgd.replay("run")


def test_changed_code_is_found_at_its_first_job():
    class Changed(Line):
        def gradient(self, x, rows, rng, out):
            return super().gradient(x, rows[:-1] if 63 in rows else rows, rng, out)

    run = simulate(Line(), sampling="ig", batch_size=8, epochs=2)
    with pytest.raises(psgd.InputError, match=r"psgd.replay\(run, problem\)"):
        psgd.replay(run)
    with pytest.raises(psgd.ReplayMismatch, match="starting at job 7: the problem's code"):
        psgd.replay(run, Changed())


@pytest.mark.parametrize(
    "options", [{}, {"algorithm": "incon"}, {"algorithm": "sync"}, {"wire": "bfloat16", "rule": "dc-asgd"}]
)
def test_dropout_batchnorm_augmentation_and_adam_replay_on_a_model_that_is_left_alone(options):
    def problem(seed):
        model = small_cnn(seed=seed)
        model[1].requires_grad_(False)
        data = OneAtATime(blobs(40), lambda image: image + random.random() + np.random.rand() + torch.rand(()))
        return psgd.TorchProblem(model, torch.nn.CrossEntropyLoss(), data)

    run = simulate(problem(0), optimizer="adam", worker_time="exponential:1", updates=20, batch_size=8, **options)
    other = problem(1)
    assert psgd.replay(run, other).identical
    torch.testing.assert_close(other.model.state_dict(), problem(1).model.state_dict(), rtol=0, atol=0)
