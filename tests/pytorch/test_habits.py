"""What a long run's script does around its steps: averages, best weights, curricula, schedulers and frozen bases."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn, optim

import psgd
from psgd.core.objective import JobProgress
from psgd.runs import files
from tests.pytorch.models import shop_problem
from tests.support import Line, simulate

IN_ORDER = {"workers": 1, "batch_size": 8, "sampling": "ig"}


def problem_of(model=None, **more):
    torch.manual_seed(0)
    data = torch.randn(32, 3), torch.randn(32, 2)
    return psgd.TorchProblem(model or nn.Sequential(nn.Linear(3, 2), nn.LeakyReLU(0.5)), nn.MSELoss(), data, **more)


def plain_loop(problem, optimizer, steps, before=lambda step: None, after=lambda: None):
    for step in range(steps):
        before(step)
        inputs, targets = (part[step % 4 * 8 :][:8] for part in problem.train_data)
        optimizer.zero_grad()
        problem.loss_fn(problem.model(inputs), targets).backward()
        optimizer.step()
        after()
    return problem.model.state_dict()


def test_the_moving_average_is_torchs_own_across_a_resume_and_a_replay_checks_it():
    simulate(problem_of(), ema=0.8, lr=0.1, updates=5, out="run", **IN_ORDER)
    run, plain = simulate(trained := problem_of(), updates=12, out="run", resume=True), problem_of()
    averaged = optim.swa_utils.AveragedModel(plain.model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.8))
    plain_loop(
        plain, optim.SGD(plain.model.parameters(), 0.1), 12, after=lambda: averaged.update_parameters(plain.model)
    )
    torch.testing.assert_close(
        {n: torch.tensor(a) for n, a in run.ema_weights.items()}, dict(averaged.module.state_dict())
    )
    torch.testing.assert_close(trained.model.state_dict(), plain.model.state_dict())
    assert psgd.replay(run, problem_of()).identical
    shutil.copy(run.folder.model, run.folder.ema)
    with pytest.raises(psgd.ReplayMismatch, match="the average of"):
        psgd.replay(run, problem_of())


class Peaked(Line):
    """Its metric is best halfway."""

    def evaluate(self, x):
        return {"nearness": -abs(x[4] - 2)}


def test_the_best_weights_are_those_of_the_best_row_and_a_resume_disowns_what_came_after_its_checkpoint():
    options = {"keep_best": "max:nearness", "eval_every": 1, "lr": 0.02, "workers": 1}
    whole = simulate(Peaked(), updates=120, **options)
    best = whole.metrics.loc[whole.metrics.nearness.idxmax()]
    assert 5 < whole.summary["best_version"] == best.version < 120
    assert (
        Peaked().evaluate(whole.best_weights["x"])["nearness"]
        == whole.summary["best_value"]
        == pytest.approx(best.nearness)
    )

    first = simulate(Peaked(), updates=2, out="run", **options)
    later = {"best": json.dumps({"best_version": 3, "best_value": 0.0})}
    files.write_weights(first.folder.best_since_checkpoint, {"x": np.zeros(5)}, metadata=later)
    for updates in (100, 120):
        resumed = simulate(Peaked(), updates=updates, out="run", resume=True)
        assert np.array_equal(resumed.best_weights["x"], whole.best_weights["x"])
        assert resumed.summary["best_version"] == best.version and not resumed.folder.best_since_checkpoint.exists()


def test_a_run_that_diverged_has_its_best_weights_and_a_resume_goes_back_to_its_checkpoints():
    class Failing(Peaked):
        def gradient(self, x, rows, rng, out):
            return super().gradient(x, rows, rng, out) * (np.nan if x[4] > 1.5 else 1)

    options = {
        "keep_best": "max:nearness",
        "eval_every": 1,
        "checkpoint_every": 7,
        "lr": 0.02,
        "workers": 1,
        "out": "run",
    }
    with pytest.raises(psgd.Diverged) as caught:
        simulate(Failing(), updates=99, **options)
    saved = caught.value.run.last_state()["server"]["version"]
    assert caught.value.run.summary["best_version"] > saved + 1 and caught.value.run.best_weights["x"][4] > 1.4
    resumed = simulate(Failing(), updates=saved + 1, resume=True, out="run")
    assert resumed.summary["best_version"] == saved + 1 and (resumed.path / "best-before-resume.safetensors").exists()


def test_a_resume_refuses_a_scheduler_whose_numbers_it_would_overwrite():
    def train(length):
        options = {"lr_scheduler_interval": "update", "updates": length, "out": "run", "resume": True}
        simulate(
            problem_of(), lr_scheduler=lambda built: optim.lr_scheduler.CosineAnnealingLR(built, length), **options
        )

    train(10)
    with pytest.raises(psgd.InputError, match="T_max was 10 and is 20"):
        train(20)


def test_the_best_weights_of_a_model_with_tables_have_their_loss():
    run = simulate(shop_problem(), keep_best="test_loss", lr=1.0, epochs=9, batch_size=8)
    (problem := shop_problem()).model.load_state_dict({name: torch.tensor(a) for name, a in run.best_weights.items()})
    ids, labels = problem.test_data
    assert problem.loss_fn(problem.model(ids), labels).item() == pytest.approx(run.metrics.test_loss.min(), rel=1e-5)


@pytest.mark.parametrize(("goal", "message"), [("nearness", "min:NAME or max:NAME"), ("min:f1", "no metric 'f1'")])
def test_a_goal_without_a_direction_or_a_metric_is_refused(goal, message):
    with pytest.raises(psgd.InputError, match=message):
        simulate(Peaked(), keep_best=goal)


def anneal(model, data, progress):
    model[1].negative_slope = 1 / (1 + progress.job)
    model[0].bias.requires_grad_(progress.epoch > 0)


def test_before_job_acts_as_in_a_plain_loop_replays_and_leaves_the_model_as_it_was():
    problem, plain = problem_of(before_job=anneal), problem_of()
    run = simulate(problem, lr=0.1, updates=10, callback=lambda row: None, **IN_ORDER)
    optimizer = optim.SGD(plain.model.parameters(), 0.1)
    expected = plain_loop(plain, optimizer, 10, lambda step: anneal(plain.model, None, JobProgress(step, step // 4)))
    torch.testing.assert_close(problem.model.state_dict(), expected)
    assert problem.model[1].negative_slope == 0.5 and problem.model[0].bias.requires_grad
    assert psgd.replay(run, problem).identical
    assert psgd.replay(simulate(problem, workers=3, epochs=3, batch_size=4), problem).identical
    problem.model[0].bias.requires_grad_(False)
    with pytest.raises(psgd.InputError, match=r"unfreezes 0\.bias"):
        simulate(problem, epochs=2)


def test_a_built_scheduler_goes_on_from_where_it_is_and_gets_its_state_back():
    def built():
        optimizer = optim.Adam((problem := problem_of()).model.parameters(), 0.1)
        parts = [
            optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3),
            optim.lr_scheduler.StepLR(optimizer, 2, 0.7),
        ]
        return problem, optimizer, optim.lr_scheduler.SequentialLR(optimizer, parts, [3])

    (problem, optimizer, scheduler), plain = built(), built()
    for updates in (4, 8):
        before = copy.deepcopy(problem)
        options = {"optimizer": optimizer, "lr_scheduler": scheduler, "lr_scheduler_interval": "update"}
        run = simulate(problem, updates=updates, **options, **IN_ORDER)
    torch.testing.assert_close(problem.model.state_dict(), plain_loop(*plain[:2], 12, after=plain[2].step))
    assert scheduler.last_epoch == 12 and scheduler.get_last_lr() == plain[2].get_last_lr()
    assert psgd.replay(run, before).identical
    with pytest.raises(psgd.InputError, match="needs its optimizer"):
        simulate(problem, lr_scheduler=scheduler, lr_scheduler_interval="update")


def test_a_folder_holds_a_frozen_base_once_and_still_resumes_and_replays():
    def tuned(seed):
        torch.manual_seed(seed)
        base = nn.Sequential(nn.Linear(3, 600), nn.Linear(600, 600)).requires_grad_(False)
        return problem_of(nn.Sequential(base, nn.Linear(600, 2)))

    first = {name: tensor.numpy() for name, tensor in tuned(1).model.state_dict().items()}
    for updates, seed in ((3, 1), (6, 2)):
        run = simulate(tuned(seed), updates=updates, lr=1e-3, out="run", resume=True)
        assert sum(path.stat().st_size for path in run.path.iterdir()) < 1.1 * 4 * 600**2
        np.testing.assert_equal(run.initial_weights, first)
    assert run.weights.keys() == first.keys() and psgd.replay(run, tuned(3)).identical
    files.write_weights(run.folder.model, {name: 2 * array for name, array in run.weights.items()})
    with pytest.raises(psgd.InputError, match="only copy of its frozen weights"):
        simulate(tuned(1), updates=9, out="run", resume=True)
