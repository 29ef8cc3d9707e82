"""Any model that trains can be evaluated, for no more than a job's memory."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import psgd
from tests.pytorch.models import OneAtATime
from tests.support import Line, simulate

GENERATOR = torch.Generator().manual_seed(0)
DATA = torch.randn(41, 4, generator=GENERATOR), torch.randn(41, 1, generator=GENERATOR)


class Detaches(nn.Linear):
    def forward(self, rows):
        return super().forward(rows) if self.training else super().forward(rows).detach()


class Differentiates(nn.Linear):
    def forward(self, rows):
        rows = rows.clone().requires_grad_()
        return torch.autograd.grad(super().forward(rows).square().sum(), rows, create_graph=True)[0][:, :1]


class FullBatchesOnly(nn.Linear):
    def forward(self, rows):
        return super().forward(rows.view(8, 4) if len(rows) < 41 else rows)


class FailsOnce(nn.Linear):
    def forward(self, rows):
        if not self.training and self.faults:
            raise self.faults.pop()
        return super().forward(rows) + 9 * self.training


@pytest.mark.parametrize("kind", [Detaches, Differentiates, FullBatchesOnly, FailsOnce])
def test_the_figures_are_those_of_eval_mode(kind):
    model = kind(4, 1)
    model.faults = [OSError("passing")] * 2
    run = simulate(psgd.TorchProblem(model, nn.MSELoss(), DATA, DATA), batch_size=8, drop_last=True)
    expected = nn.functional.mse_loss(model.eval()(DATA[0]), DATA[1]).item()
    assert (run.summary["loss"], run.summary["test_loss"]) == pytest.approx((expected, expected), rel=1e-5)
    assert run.summary["grad_norm"] > 0


def test_a_short_test_batch_is_filled_without_changing_its_mean():
    model, test = FullBatchesOnly(4, 1), (DATA[0][:3], DATA[1][:3])
    run = simulate(psgd.TorchProblem(model, nn.MSELoss(), DATA, test), batch_size=8, drop_last=True)
    assert run.summary["test_loss"] == pytest.approx((model(DATA[0]) - DATA[1])[:3].square().mean().item(), rel=1e-5)


def test_a_model_that_checkpoints_only_in_training_mode_is_not_differentiated_without():
    class Thrifty(nn.Sequential):
        def forward(self, rows):
            if self.training:
                return checkpoint(super().forward, rows, use_reentrant=False)
            outputs = super().forward(rows)
            if outputs.requires_grad:
                outputs.register_hook(backward_passes.append)
            return outputs

    backward_passes, model = [], Thrifty(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 1))
    assert simulate(psgd.TorchProblem(model, nn.MSELoss(), DATA), batch_size=8).summary["grad_norm"] > 0
    assert not backward_passes


def test_a_numpy_problem_is_evaluated_in_batches_of_a_jobs_size():
    class Watched(Line):
        def gradient(self, x, rows, rng, out):
            sizes.append(len(rows))
            return super().gradient(x, rows, rng, out)

    sizes = []
    simulate(Watched(500), batch_size=5)
    assert max(sizes) == 5


def test_without_evaluations_the_first_and_last_figures_read_few_rows():
    reads, many = [], torch.utils.data.TensorDataset(torch.randn(9000, 4), torch.randn(9000, 1))
    data = OneAtATime(many, lambda row: reads.append(1) or row)
    run = simulate(
        psgd.TorchProblem(nn.Linear(4, 1), nn.MSELoss(), data), updates=100, batch_size=10, eval_every="never"
    )
    assert run.metrics.version.tolist() == [0, 100] and len(reads) < 1300


def test_a_short_batch_that_cannot_train_is_foreseen(tmp_path):
    problem = psgd.TorchProblem(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)), nn.MSELoss(), DATA)
    with pytest.raises(psgd.InputError, match=r"a batch of 1.*drop_last"):
        simulate(problem, batch_size=8)
    assert not list(tmp_path.iterdir()) and simulate(problem, batch_size=8, updates=3).status == "finished"


def test_a_metric_cannot_take_the_losss_name():
    with pytest.raises(psgd.InputError, match="cannot be named 'loss'"):
        psgd.TorchProblem(nn.Linear(4, 1), nn.MSELoss(), DATA, DATA, metrics={"loss": print})
