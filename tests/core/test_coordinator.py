"""Scripted runs of the coordinator alone: events in, actions out, with no server and no vector."""

import math

from psgd.core import actions
from psgd.core.coordinator import Coordinator
from psgd.core.limits import Budget, Interval
from psgd.core.scheduler import DropScheduler, WaitScheduler
from psgd.options.parsing import parse_span

NAMES = {number: name.lower() for name, number in vars(actions).items() if name.isupper()}


class Script:
    """Gives each event's actions as text, and remembers the jobs that they hand out."""

    def __init__(self, scheduler, updates, evaluations="never", checkpoints="never", state=None):
        budget = Budget(updates=updates, epochs=None, seconds=None, aggregate=scheduler.aggregate, jobs_per_epoch=100)
        intervals = (Interval(parse_span(span), 100) for span in (evaluations, checkpoints))
        self.coordinator, self.jobs = Coordinator(scheduler, budget, *intervals, lends_workers=True), {}
        if state:
            self.coordinator.load_state(state)
        if self.tell("begin"):
            self.measured(self.coordinator.version)

    def tell(self, event, *arguments):
        return ", ".join(self.word(*action) for action in getattr(self.coordinator, event)(*arguments))

    def word(self, kind, subject):
        if kind in (actions.READ, actions.COMPUTE, actions.TAKE):
            self.jobs[subject.number] = subject
            return f"{NAMES[kind]} {subject.number}"
        if kind in (actions.UPDATE, actions.RECORD):
            return f"{NAMES[kind]} ({' '.join(f'{job.number}:{outcome}' for job, _, outcome, _ in subject)})"
        if kind == actions.EVALUATE:
            self.lent = subject[1]
            return f"evaluate {subject[0]}"
        self.last_subject = subject
        return f"report {subject[0]['version']}" if kind == actions.REPORT else NAMES[kind]

    def hand_out(self):
        return self.tell("hand_out", 0.0)

    def arrives(self, number, loss=1.0, samples=8):
        job = self.jobs[number]
        job.samples, job.loss = samples, loss
        return self.tell("arrived", job, 1.0)

    def measured(self, version, loss=1.0):
        self.coordinator.returned(self.lent, 1.0)
        return self.tell("evaluated", version, {"loss": loss})


def test_a_held_result_follows_the_straggler_and_the_last_version_is_evaluated():
    run = Script(WaitScheduler(2, 1, False, max_delay=1), updates=2)
    assert run.hand_out() == "read 0, read 1"
    first = min(run.jobs.values(), key=lambda job: job.ticket).number
    assert run.arrives(1 - first) == ""
    assert run.arrives(first) == "take 0, update (0:applied), take 1, update (1:applied)"
    assert run.hand_out() == "evaluate 2" and not run.coordinator.done
    assert run.measured(2) == "report 2" and run.coordinator.done and run.coordinator.status == "finished"


def test_a_late_job_is_dropped_with_the_update_and_never_computed():
    run = Script(DropScheduler(2, 1, False, max_delay=0), updates=5)
    run.hand_out()
    assert run.arrives(1, samples=0) == "compute 1"
    run.jobs[1].samples = 8
    assert run.tell("computed", run.jobs[1], 1.0) == "take 1, update (1:applied 0:dropped)"
    assert run.arrives(0, samples=0) == ""
    assert run.hand_out() == "read 0, read 2"


def test_an_interrupt_gives_up_the_open_update_and_a_resume_hands_its_jobs_out_again():
    run = Script(WaitScheduler(2, 2, False, max_delay=0), updates=3)
    run.hand_out()
    assert run.arrives(0) == "take 0"
    assert run.tell("halt", "interrupted", "", 2.0) == "discard, record (0:lost 1:lost)"
    resumed = Script(WaitScheduler(2, 2, False, max_delay=0), updates=3, state=run.coordinator.save_state())
    assert resumed.hand_out() == "read 0, read 1"
    assert [resumed.arrives(1), resumed.arrives(0)] == ["take 1", "take 0, update (1:applied 0:applied)"]


def test_a_result_that_is_not_finite_is_never_taken():
    run = Script(WaitScheduler(2, 1, False, max_delay=9), updates=9)
    run.hand_out()
    assert run.arrives(1, loss=math.nan) == "discard, record (1:dropped 0:lost)"
    assert run.coordinator.status == "diverged" and run.coordinator.done


def test_evaluations_are_reported_in_order_and_a_checkpoint_repeats_those_that_are_out():
    run = Script(WaitScheduler(3, 1, False, max_delay=9), updates=9, evaluations="1", checkpoints="2")
    run.hand_out()
    assert run.arrives(0) == "take 0, update (0:applied), evaluate 1"
    assert run.arrives(1) == "take 1, update (1:applied), evaluate 2, save"
    assert run.last_subject["last_evaluated"] == -1 and run.hand_out() == ""
    assert run.measured(2) == ""
    assert run.tell("evaluated", 1, {"loss": 1.0}) == "report 1, report 2"


def test_a_stop_applies_the_jobs_under_way_and_a_lost_job_goes_to_another_worker():
    run = Script(WaitScheduler(2, 1, False, max_delay=9), updates=9)
    run.hand_out()
    assert run.tell("stop", "stopped") == ""
    assert run.tell("lost", silent := run.jobs[0], 1.0) == "record (0:lost)"
    run.arrives(1)
    assert run.hand_out() == "read 0" and run.jobs[0].worker != silent.worker
    assert run.arrives(0) == "take 0, update (0:applied)" and run.coordinator.status == "stopped"
