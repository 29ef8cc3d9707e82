"""State that a forward pass changes, under a delay."""

import copy

import pytest
import torch
from torch import nn

import psgd
from tests.support import simulate

ROWS = torch.randn(96, 4, 6, generator=torch.Generator().manual_seed(0)) + torch.linspace(2, 8, 96)[:, None, None]
IN_ORDER = {"sampling": "ig", "batch_size": 8, "epochs": 2, "lr": 1e-3, "eval_every": "never"}


def problem_of(model, **more):
    return psgd.TorchProblem(model, train_data=ROWS, compute_loss=lambda m, rows: m(rows).square().mean(), **more)


class Twice(nn.Sequential):
    def forward(self, rows):
        return self[1](self[0](rows) + self[0](2 * rows))


@pytest.mark.parametrize(
    ("layer", "kind", "options"),
    [
        (nn.BatchNorm1d(4, momentum=0.3), nn.Sequential, {"workers": 7}),
        (nn.BatchNorm1d(4, momentum=0.3), Twice, {"algorithm": "sync"}),
        (nn.BatchNorm1d(4, momentum=None), nn.Sequential, {"workers": 5, "aggregate": 3}),
        (nn.BatchNorm1d(4, momentum=None), Twice, {"workers": 7}),
        (nn.InstanceNorm1d(4, track_running_stats=True), nn.Sequential, {"algorithm": "sync"}),
        (nn.InstanceNorm1d(4, track_running_stats=True), Twice, {"workers": 5, "aggregate": 3}),
        (nn.InstanceNorm1d(4, momentum=None, track_running_stats=True), Twice, {"workers": 7}),
    ],
)
def test_a_normalisation_layer_ends_with_a_serial_runs_statistics(layer, kind, options):
    model = kind(copy.deepcopy(layer), nn.Linear(6, 1))
    serial = copy.deepcopy(model)
    run = simulate(problem := problem_of(model), **IN_ORDER, **options)
    for job in run.ledger.job:
        serial(ROWS.split(8)[job % 12])
    torch.testing.assert_close(dict(model.named_buffers()), dict(serial.named_buffers()), rtol=1e-4, atol=1e-4)
    assert psgd.replay(run, problem).identical


class Keeps(nn.Linear):
    def __init__(self):
        super().__init__(6, 1)
        for name in ("flag", "steps", "rare"):
            self.register_buffer(name, torch.tensor(0))
        self.register_buffer("level", torch.tensor(0.0))

    def forward(self, rows):
        if self.training:
            self.flag.fill_(1)
            self.steps += 1
            self.level.lerp_(rows.mean(), 0.25)
            if rows.equal(ROWS[8:16]):
                self.rare.fill_(7)
        return super().forward(rows)


def test_other_buffers_hold_what_a_job_wrote_and_are_named_once(capsys):
    simulate(problem_of(model := Keeps(), buffers={"flag": "last"}), workers=6, **IN_ORDER)
    assert (model.flag, model.rare) == (1, 7) and 1 <= model.steps < 24
    said = capsys.readouterr().err
    assert [said.count(name) for name in ("flag", "steps", "rare", "level")] == [0, 1, 1, 1]


@pytest.mark.parametrize("aggregate", [1, 4])
def test_chosen_merges_give_the_serial_values(aggregate):
    model, serial = Keeps(), Keeps()
    simulate(problem_of(model, buffers={"steps": "sum", "level": 0.75}), workers=6, aggregate=aggregate, **IN_ORDER)
    for rows in ROWS.split(8) * 2:
        serial(rows)
    assert model.steps == 24 and model.level.item() == pytest.approx(serial.level.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("buffers", "message"),
    [({"step": "sum"}, "did you mean 'steps'"), ({"steps": 0.5}, "floating point"), ({"level": "max"}, "choose")],
)
def test_a_merge_that_cannot_work_is_refused(buffers, message):
    with pytest.raises(psgd.InputError, match=message):
        simulate(problem_of(Keeps(), buffers=buffers))


class Late(nn.Linear):
    """From its 20th job on, it changes state that no job returns."""

    def __init__(self, change):
        super().__init__(6, 1)
        self.teacher, self.notes = nn.Parameter(torch.zeros(1), requires_grad=False), []
        self.change, self.jobs = change, 0

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes

    def forward(self, rows):
        self.jobs += self.training
        if self.training and self.jobs == 20:
            self.change(self)
        return super().forward(rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda m: m.teacher.data.add_(1), "frozen parameter teacher"), (lambda m: m.notes.append(1), "extra state")],
)
def test_a_late_change_to_state_that_stays_on_a_worker_is_refused(change, message):
    with pytest.raises(psgd.InputError, match=message):
        simulate(problem_of(Late(change)), **IN_ORDER)


def test_a_buffer_may_take_its_shape_from_the_first_batch():
    class Observes(nn.Linear):
        def forward(self, rows):
            self.largest.resize_(rows.shape[-1]).copy_(rows.amax((0, 1)))
            return super().forward(rows)

    (model := Observes(6, 1)).register_buffer("largest", torch.zeros(1))
    simulate(problem_of(model), workers=1, **IN_ORDER)
    assert model.largest.equal(ROWS[-8:].amax((0, 1)))


def test_a_list_of_like_tensors_is_parts_or_else_refused():
    assert simulate(psgd.TorchProblem(nn.Linear(6, 6), nn.MSELoss(), [ROWS + 1, ROWS]), lr=1e-3).config["samples"] == 96
    with pytest.raises(psgd.InputError, match="pass a tuple for parts"):
        psgd.TorchProblem(nn.Linear(6, 6), train_data=[ROWS + 1, ROWS], compute_loss=print)
