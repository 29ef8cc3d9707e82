import functools
import itertools
import json
import random
from collections import Counter

import pytest

from psgd.core.scheduler import DropScheduler, RoundScheduler, Scheduler, WaitScheduler

POLICIES = {"wait": WaitScheduler, "drop": DropScheduler}


class Drive:
    """Takes a scheduler to its fence, with arrivals and losses in a seeded order, and checks each decision."""

    def __init__(self, scheduler, max_delay, rng, speeds, losses=0.0, depth=1, rebuild=None):
        """With `rebuild`, which makes a new scheduler, the run is now and then killed and resumed from JSON."""
        self.depth, self.rebuild, self.longest_delay = depth, rebuild, 0
        self.scheduler, self.max_delay, self.rng, self.speeds, self.losses = scheduler, max_delay, rng, speeds, losses
        self.running, self.applied, self.dropped, self.update_sizes = [], [], [], []

    def to(self, fence):
        scheduler = self.scheduler
        scheduler.move_fence(fence)
        for _ in range(1000 * (fence + 1)):
            if self.rebuild and not scheduler.filled and self.rng.random() < 0.05:
                state, scheduler = json.dumps(scheduler.save_state()), self.rebuild()
                scheduler.load_state(json.loads(state))
                scheduler.move_fence(fence)
                self.scheduler, self.running = scheduler, []
            self.running += iter(scheduler.start, None)
            if scheduler.drained:
                assert scheduler.filled == 0
                return
            assert self.running, "nothing is running, and nothing may start"
            assert max(Counter(job.worker for job in self.running).values()) <= self.depth
            if scheduler.undecided and self.rng.random() < self.losses:
                job = self.rng.choice(list(scheduler.undecided))
                scheduler.lose(job)
                if job not in self.running:  # it was held, so its worker has answered already
                    scheduler.give_back(job.slot)
                self.settle(scheduler.next_held())
            else:
                (job,) = self.rng.choices(self.running, [self.speeds[job.worker] for job in self.running])
                self.running.remove(job)
                self.settle(scheduler.arrive(job))
        pytest.fail("no progress")

    def settle(self, job):
        scheduler = self.scheduler
        while job is not None:
            assert 0 <= scheduler.version - job.read_version <= self.max_delay
            self.longest_delay = max(self.longest_delay, scheduler.version - job.read_version)
            self.applied.append(job)
            if scheduler.update_ready:
                assert scheduler.filled == scheduler.aggregate or len(self.applied) == scheduler.fence
                self.update_sizes.append(scheduler.filled)
                for late in scheduler.advance():
                    assert scheduler.version == late.read_version + self.max_delay + 1
                    self.dropped.append(late)
            job = scheduler.next_held()


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("own_rows", [False, True])
@pytest.mark.parametrize(
    ("losses", "resumes", "depth"), [(0, False, 1), (0.1, False, 1), (0.1, True, 1), (0.1, True, 2)]
)
def test_bound_is_kept_and_every_job_applied_once(policy, own_rows, losses, resumes, depth):
    for seed in range(100):
        rng = random.Random(seed)
        workers, aggregate, max_delay = rng.randint(1, 9), rng.choice([1, 1, 2, 3, 7]), rng.choice([0, 1, 2, 3, 8, 20])
        speeds = [rng.choice([1, 1, 1, 0.2, 0.01]) for _ in range(workers)]
        build = functools.partial(
            POLICIES[policy], workers, aggregate, own_rows, max_delay, spare=range(workers, depth * workers)
        )
        drive = Drive(build(), max_delay, rng, speeds, losses, depth, build if resumes else None)
        for fence in itertools.accumulate(rng.randint(1, 40) for _ in range(3)):
            drive.to(fence)
            assert sorted(job.number for job in drive.applied) == list(range(fence)), seed
        assert policy == "drop" or not drive.dropped
        if own_rows:
            for worker in range(workers):
                turns = [job.turn for job in drive.applied if job.worker == worker]
                assert (turns if depth == 1 else sorted(turns)) == list(range(len(turns))), seed


@pytest.mark.parametrize("losses", [0.0, 0.2])
def test_each_round_takes_one_result_from_each_shard(losses):
    for seed in range(200):
        rng = random.Random(seed)
        workers = rng.randint(2, 6)
        build, speeds = functools.partial(RoundScheduler, workers), [rng.choice([1, 0.05]) for _ in range(workers)]
        drive = Drive(build(), 0, rng, speeds, losses, rebuild=build if losses else None)
        drive.to(5 * workers)
        assert sorted((job.read_version, job.turn, job.worker) for job in drive.applied) == [
            (version, version, worker) for version in range(5) for worker in range(workers)
        ]


def test_without_a_bound_a_straggler_goes_far_past_any():
    drive = Drive(Scheduler(4, 1), 500, random.Random(0), [1, 1, 1, 0.01])
    drive.to(500)
    assert drive.longest_delay > 100 and sorted(job.number for job in drive.applied) == list(range(500))


@pytest.mark.parametrize(("workers", "aggregate", "max_delay"), [(8, 1, 2), (8, 2, 1), (3, 1, 9), (4, 4, 0)])
def test_as_many_workers_start_as_the_bound_allows(workers, aggregate, max_delay):
    scheduler = WaitScheduler(workers, aggregate, False, max_delay)
    scheduler.move_fence(100)
    assert len(list(iter(scheduler.start, None))) == min(workers, (max_delay + 1) * aggregate)


def test_wait_holds_a_fast_result_for_a_straggler_and_restarts_in_order_of_arrival():
    scheduler = WaitScheduler(2, 1, False, max_delay=1)
    scheduler.move_fence(10)
    slow, fast = scheduler.start(), scheduler.start()
    assert scheduler.arrive(fast) is None  # update 0 is the slow job's last chance
    assert scheduler.start() is None
    assert scheduler.arrive(slow) is slow
    scheduler.advance()
    assert scheduler.next_held() is fast
    scheduler.advance()
    assert [job.worker for job in iter(scheduler.start, None)] == [fast.worker, slow.worker]


def test_a_dropped_job_goes_to_another_worker_and_its_late_reply_is_ignored():
    scheduler = DropScheduler(2, 1, False, max_delay=0)
    scheduler.move_fence(10)
    slow, fast = scheduler.start(), scheduler.start()
    assert scheduler.arrive(fast) is fast
    assert scheduler.advance() == [slow]
    assert scheduler.arrive(slow) is None
    again, fresh = scheduler.start(), scheduler.start()
    assert (again.number, again.worker) == (slow.number, fast.worker)
    assert (fresh.number, fresh.worker) == (2, slow.worker)


def test_dropped_jobs_do_not_pile_up():
    scheduler = DropScheduler(8, 1, False, max_delay=0)
    scheduler.move_fence(10**9)
    for _ in range(2000):
        first, *others = iter(scheduler.start, None)
        scheduler.arrive(first)
        scheduler.advance()
        for job in others:
            scheduler.arrive(job)
    assert scheduler.next_number - scheduler.version <= 3 * 8
