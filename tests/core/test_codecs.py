import numpy as np
import pytest

from psgd.core.codecs import CODECS, HeldCopies

WIRES = pytest.mark.parametrize(("wire", "levels"), [("int8", 127), ("int4", 7)])


def rounded(codec, values, job):
    codec.round(copy := values.copy(), job)
    return copy


@WIRES
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_block_has_its_own_scale_and_rounding_is_right_on_average(wire, levels, dtype):
    codec, scales = CODECS[wire](0), np.repeat([1e-20, 1, 1e20], [256, 256, 77])
    values = (np.random.default_rng(0).standard_normal(len(scales)) * scales).astype(dtype)
    values[::9] = 0
    steps = np.concatenate([np.full(len(b), abs(b).max() / levels) for b in np.split(values, [256, 512])])
    errors = np.array([(rounded(codec, values, job) - values) / steps for job in range(1500)])
    assert abs(errors).max() < 1.001 and abs(errors.mean(0)).max() < 0.06 and not errors[:, ::9].any()
    assert abs(np.corrcoef(errors[:, 1], errors[:, 2])[0, 1]) < 0.1
    assert codec.nbytes(values) == 3 * (values.itemsize + (256 if wire == "int8" else 128))


@WIRES
def test_the_rounding_depends_on_the_seed_and_the_job_alone(wire, levels):
    values = np.random.default_rng(0).standard_normal(300).astype(np.float32)
    first, again, other_job, other_seed = (
        rounded(CODECS[wire](seed), values, job).tobytes() for seed, job in ((0, 5), (0, 5), (0, 6), (1, 5))
    )
    assert first == again and len({first, other_job, other_seed}) == 3


@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e-44, 0.0])
def test_a_value_that_is_not_finite_stays_so_and_a_tiny_one_harms_nothing(odd):
    values = np.zeros(300, np.float32)
    values[3], values[256:] = odd, 7
    after = rounded(CODECS["int4"](0), values, 0)
    assert np.isfinite(after[3]) == np.isfinite(odd) and (after[256:] == 7).all()


@WIRES
def test_the_errors_of_reads_do_not_add_up_and_both_ends_hold_the_same_bits(wire, levels):
    codec, rng = CODECS[wire](0), np.random.default_rng(0)
    x = (100 * rng.standard_normal(1000)).astype(np.float32)
    copies, held, room = HeldCopies(codec, x, 0), x.copy(), codec.room_for(x)
    for version in range(1, 400):
        x += rng.uniform(-1, 1, 1000).astype(np.float32)
        codec.add_change(copies.read(3, version, seen := x.copy(), room), held)
        assert seen.tobytes() == held.tobytes() and abs(seen - x).max() < 0.6 / levels
        assert not len(copies.read(3, version, again := x.copy(), room)) and again.tobytes() == held.tobytes()
