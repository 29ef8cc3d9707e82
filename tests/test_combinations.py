"""In the simulator. on_ranks/ draws further combinations for real ranks."""

import pytest

from tests.combinations import try_combination


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_features_work_together_or_are_refused_at_once(first, without_inductor):
    clock = {"simulate": True, "worker_time": "exponential:1"}
    assert sum(try_combination(seed, str(seed), **clock) for seed in range(first, first + 20)) >= 6
