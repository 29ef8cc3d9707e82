import numpy as np
import pytest

from psgd.core.partition import partition
from psgd.core.sampling import Sampler
from tests.support import Counting, applied, audit, simulate

LABELS = np.arange(600) % 6


def epochs_of(sampling, seed=0):
    sampler = Sampler([np.arange(103)], 10, sampling, seed)
    return [np.concatenate([sampler.rows(0, 11 * epoch + batch) for batch in range(11)]).tolist() for epoch in range(3)]


@pytest.mark.parametrize(("sampling", "orders"), [("rr", 3), ("so", 1), ("ig", 1)])
def test_each_epoch_covers_each_row_once(sampling, orders):
    epochs = epochs_of(sampling)
    assert all(sorted(epoch) == list(range(103)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == orders
    assert (epochs[0] == sorted(epochs[0])) == (epochs == epochs_of(sampling, seed=1)) == (sampling == "ig")


def test_iid_draws_full_batches_evenly_with_replacement():
    sampler = Sampler([np.arange(10)], 8, "iid", 0)
    batches = np.array([sampler.rows(0, turn) for turn in range(1000)])
    assert any(len(set(batch)) < 8 for batch in batches)
    assert abs(np.bincount(batches.ravel()) - 800).max() < 100


@pytest.mark.parametrize("sampling", ["rr", "iid"])
def test_a_jobs_rows_do_not_depend_on_what_was_drawn_before(sampling):
    forwards, backwards = (Sampler([np.arange(50)], 7, sampling, 3) for _ in range(2))
    drawn = [forwards.rows(0, turn).tolist() for turn in range(200)]
    assert drawn == [backwards.rows(0, turn).tolist() for turn in reversed(range(200))][::-1]


def test_a_short_batch_is_weighted_by_its_size():
    run = simulate(Counting(103), workers=4, batch_size=10, aggregate=11, max_delay=0, epochs=2, lr=1)
    assert sorted(applied(run).samples) == [3] * 2 + [10] * 20
    np.testing.assert_allclose(run.weights["x"], 2 / 103)


def test_fewer_samples_than_workers():
    run = simulate(Counting(3), workers=4, batch_size=1, aggregate=4, epochs=4, lr=1)
    audit(run, jobs=12)
    np.testing.assert_allclose(run.weights["x"], 4 / 4)


@pytest.mark.parametrize("spec", ["iid", "label", "dirichlet:0.01", "dirichlet:100"])
def test_shards_split_the_rows(spec):
    shards = partition(spec, 600, 6, lambda: LABELS, 0)
    assert len(shards) == 6 and all(map(len, shards))
    assert sorted(np.concatenate(shards)) == list(range(600))
    purity = sum(np.bincount(LABELS[shard]).max() for shard in shards) / 600
    assert purity < 0.3 if spec in ("iid", "dirichlet:100") else purity >= 0.45


class TwoCamps:
    """Half of the rows pull x to 0 and half to 1, so the minimiser is 1/2."""

    samples, labels = 20, np.arange(20) % 2

    def initial(self, rng):
        return np.zeros(1)

    def gradient(self, x, rows, rng, out):
        out[:] = x - self.labels[rows].mean()
        return 0.0


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 0.5), ({"partition": "label"}, 0.2), ({"partition": "label", "algorithm": "sync"}, 0.5)],
)
def test_owning_rows_biases_the_result_towards_fast_workers(options, expected):
    run = simulate(TwoCamps(), workers=2, worker_time=[1, 4], batch_size=2, lr=0.01, updates=1500, **options)
    assert run.weights["x"][0] == pytest.approx(expected, abs=0.02)
