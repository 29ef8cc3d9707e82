import json
import os
import time

import pytest

from psgd import cli
from psgd.runs import status
from tests.support import PSGD, Command, Line, simulate


def status_of(path, capsys):
    assert cli.main(["status", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_run_under_way_shows_its_pace_and_a_silent_worker(capsys):
    options = ["--workers", "2", "--worker-time", "0.02,60", "--max-delay", "none", "--updates", "1000", "--out", "run"]
    with Command([*PSGD, "train", "quadratic", *options]) as command:
        command.until_training("run", rows=40)
        found = status_of("run", capsys)
        assert cli.main(["status", "run"]) == 0 and " left\n" in capsys.readouterr().out
        command.until_training("run", rows=found["updates"] + 10)
    fast, slow = found["workers"]
    assert found["status"] == "running" and 40 <= found["updates"] < found["total_updates"] == 1000
    assert found["seconds_left"] == pytest.approx((1000 - found["updates"]) / fast["jobs_per_second"])
    assert fast["jobs_per_second"] <= 50 and slow["jobs_per_second"] == 0
    assert slow["silent_seconds"] == found["train_seconds"] > fast["silent_seconds"] and found["evaluation"]["loss"] > 0

    os.utime("run/ledger.csv", (time.time() - 3600,) * 2)
    assert cli.main(["status", "run"]) == 0 and "may have been killed" in capsys.readouterr().out


def test_only_the_ledgers_end_is_read_and_half_a_line_is_left_out(capsys, monkeypatch):
    monkeypatch.setattr(status, "_TAIL", 5000)
    run = simulate(Line(), workers=2, worker_time=[1, 4], updates=500)
    with run.folder.ledger.open("a") as ledger:
        ledger.write("500,0,49")
    found = status_of(run.path, capsys)
    assert (found["status"], found["updates"], found["seconds_left"]) == ("finished", 500, None)
    assert [worker["jobs_per_second"] for worker in found["workers"]] == pytest.approx([1, 0.25], rel=0.1)
    assert found["evaluation"]["loss"] == run.summary["loss"]
    assert cli.main(["status", "nowhere"]) == 2
