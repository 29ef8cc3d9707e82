"""Both papers' formulas, against values worked by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from psgd.core.step_sizes import after_knee, decay_power
from psgd.options.declared import Options
from psgd.theorems import asynchronous, smg

DELAYED = asynchronous.Setting(
    gap=3, variance=9, smoothness=2, coordinate_smoothness=0.5, dimension=16, samples_per_update=5, max_delay=6
)
SHUFFLED = smg.Setting(
    samples=8, beta=0.75, sample_smoothness=2, sample_gap=5, growth_factor=3.25, growth_offset=3, initial_grad_norm=2
)


def test_theorem1_cap_is_where_the_condition_is_tight():
    cap = asynchronous.theorem1_cap(DELAYED)
    assert cap == approx(2 / (10 * (1 + 17)))
    assert asynchronous.theorem1_condition(DELAYED, np.full(20, cap)) == approx(1)


def test_theorem1_with_varying_steps():
    setting, steps = replace(DELAYED, max_delay=2), np.array([0.4, 0.3, 0.2, 0.1])
    assert asynchronous.theorem1_condition(setting, steps) == approx(4 + 2 * 2 * 4 * (3 + 2))
    bounds = asynchronous.theorem1_bound(setting, asynchronous.running_sums(steps, 2))
    overlaps = 0.3 * 0.16 + 0.2 * (0.16 + 0.09) + 0.1 * (0.09 + 0.04)
    assert bounds[[0, -1]] == approx([(6 + 9 * 10 * 0.16) / 2, (6 + 9 * (10 * 0.3 + 200 * overlaps)) / 5])


@pytest.mark.parametrize("max_delay", [0, 1, 4, 50])
def test_the_sums_of_equal_steps_in_closed_form(max_delay):
    closed = asynchronous.constant_sums(0.3, np.arange(1, 11), max_delay)
    assert np.array(closed) == approx(np.array(asynchronous.running_sums(np.full(10, 0.3), max_delay)))


def test_corollary2():
    assert asynchronous.corollary2_least_updates(DELAYED) == approx(4 * 5 * 2 * 3 * 64 / 9)
    assert asynchronous.corollary2_step(DELAYED, 3000) == approx(1 / 300)
    assert asynchronous.corollary2_bound(DELAYED, 3000) == approx(4 * 3 * 0.02)
    assert [asynchronous.corollary2_largest_delay(DELAYED, k) for k in (53, 54, 853, 854)] == [None, 0, 5, 6]


def test_theorem3():
    step = asynchronous.theorem3_cap(DELAYED)
    assert 2 * 25 * 6 * 4 * (4 + 5) * step**2 / 64 + 2 * 5 * 0.5 * step == approx(1)
    assert asynchronous.theorem3_bound(DELAYED, 0.01, 100) == approx(19.2 + 0.0135 + 0.045)


def test_corollary4():
    assert asynchronous.corollary4_least_updates(DELAYED) == approx(16 * 3 * 2 * 5 * (64 + 144) / (4 * 9))
    assert asynchronous.corollary4_step(DELAYED, 9600) == approx(math.sqrt(1 / 9000))
    assert asynchronous.corollary4_bound(DELAYED, 9600) == approx(3 * math.sqrt(0.144))
    assert [asynchronous.corollary4_largest_delay(DELAYED, k) for k in (853, 854, 2773, 2774)] == [None, 0, 5, 6]


@pytest.mark.parametrize(("variance", "updates"), [(9, 100), (0, 10**9)])
def test_the_corollaries_cap_the_step_of_a_short_or_noiseless_run(variance, updates):
    setting = replace(DELAYED, variance=variance)
    assert asynchronous.corollary2_step(setting, updates) == approx(1 / 160)
    assert asynchronous.corollary4_step(setting, updates) == approx(1 / (10 * math.sqrt(26)))
    assert asynchronous.corollary2_largest_delay(replace(setting, variance=0), updates) is None


@pytest.mark.parametrize("dimension", [1, 16, 10**6])
@pytest.mark.parametrize("max_delay", [0, 1, 6, 300])
def test_each_corollary_follows_from_its_theorem(dimension, max_delay):
    setting = replace(DELAYED, dimension=dimension, max_delay=max_delay, coordinate_smoothness=2)
    updates = math.ceil(asynchronous.corollary2_least_updates(setting))
    step = asynchronous.corollary2_step(setting, updates)
    assert step <= asynchronous.theorem1_cap(setting)
    bound = asynchronous.theorem1_bound(setting, asynchronous.constant_sums(step, updates, max_delay))
    assert 0.7 < bound / asynchronous.corollary2_bound(setting, updates) <= 1
    updates = math.ceil(asynchronous.corollary4_least_updates(setting))
    step = asynchronous.corollary4_step(setting, updates)
    assert step <= asynchronous.theorem3_cap(setting)
    bound = asynchronous.theorem3_bound(setting, step, updates)
    assert 0.3 < bound / asynchronous.corollary4_bound(setting, updates) <= 1


@pytest.mark.parametrize("delay", [0, 1, 7])
def test_the_stability_limit_puts_a_root_on_the_unit_circle(delay):
    polynomial = np.polyadd([1, -1, *[0] * delay], [3 * asynchronous.stability_limit(3, delay)])
    assert np.abs(np.roots(polynomial)).max() == approx(1)


def test_smg_cap():
    assert smg.cap(SHUFFLED) == approx(1 / (16 * 12))
    assert smg.cap(replace(SHUFFLED, beta=0, growth_factor=0)) == approx(1 / (16 * math.sqrt(2)))


def test_smg_theorem4():
    step = smg.theorem4_step(0.5, 8, 27)
    assert step == approx(0.5 / 12)
    start = 10 + 2.5 * 2 * 4 / 0.5 + 3 * 0.75 * 4 / 1
    assert smg.theorem4_bound(SHUFFLED, step, 27) == approx((6 * start / 0.5 + 36 * 4 * 0.25 * 3 / 0.25) / 18)
    gamma = smg.theorem4_cap(SHUFFLED) * 12
    assert 54 * math.sqrt(2) * 8 * gamma**3 * 8 * 21**1.5 == approx(27)


def test_smg_theorem4_best_step_is_the_least_bound_under_the_cap():
    assert smg.theorem4_best_step(SHUFFLED, 27) == smg.theorem4_cap(SHUFFLED)
    best = smg.theorem4_best_step(SHUFFLED, 10**7)
    below, at, above = (smg.theorem4_bound(SHUFFLED, best * factor, 10**7) for factor in (0.99, 1, 1.01))
    assert at < min(below, above)


def test_the_powers_that_each_smg_theorem_covers():
    ranges = (smg.THEOREM1_POWERS, smg.THEOREM2_POWERS, smg.THEOREM3_POWERS, smg.theorem5_powers(0.5))
    covered = [[p for p in (1 / 3, 0.6, 0.7, 1, 2) if powers.admits(p)] for powers in ranges]
    assert covered == [[0.6, 0.7, 1, 2], [0.6, 0.7, 1], [0.6, 0.7], [0.7, 1]]
    assert smg.theorem3_rate(0.75) == -0.25
    assert smg.theorem6_first_step(smg.kl_constant_of_strong_convexity(0.5), 8) == approx(5)


def test_a_theorems_numbers_are_recorded_after_its_schedule():
    options = Options(lr_schedule="theorem6:c=2", theorem_step={"lr": 1e-5, "knee": 2.5})
    assert options.record()["lr_schedule"] == "theorem6:c=2,lr=1e-05,knee=2.5"
    assert Options(**options.record()) == options
    assert [after_knee(2.5)(0, epoch) for epoch in (0, 1, 4)] == [1, 1, 0.5]
    specs = ("constant", "power:0.5", "theorem6:c=2", "exponential:0.9", "cosine")
    assert list(map(decay_power, specs)) == [0, 0.5, 1, math.inf, None]
