"""In the simulator. on_ranks/ draws further combinations for real ranks."""

from tests.combinations import run_combinations


def test_features_work_together_or_are_refused_at_once(without_inductor):
    run_combinations(8, first_seed=0, simulate=True, worker_time="exponential:1")
