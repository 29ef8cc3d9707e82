"""Who computes what, and which results may be applied when. Integers in, decisions out.

The caller moves the scheduler through one cycle:

    start()       a free worker gets a job, which reads the current version
    arrive(job)   its result is back; it joins the open update, is held, or is ignored
    next_held()   a held result that may join now; ask after every change
    advance()     once `update_ready`, the update is made, and late jobs are dropped

No job numbered `fence` or above starts. An update has `aggregate` results, except that the last one
before a fence may be short. A worker is free once its result has joined an update or been ignored,
and free workers restart in the order in which their results arrived.

Each job under way has a slot. Worker w has slot w, and for further jobs w + workers and so on.

A worker that loads its batches early is promised its next jobs' numbers. Once no fresh one is left, any worker may take
them. A worker whose own rows have run out is retired.

A result's delay is the version that it is applied to, minus the version that it read.
`WaitScheduler` and `DropScheduler` never let that exceed `max_delay`.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from heapq import heapify, heappop, heappush
from typing import Any

from psgd.core.job import Job


class Scheduler:
    """Keeps no bound: every result joins the open update as it arrives."""

    def __init__(self, workers: int, aggregate: int, own_rows: bool = False, spare: Sequence[int] = ()) -> None:
        """`spare` has the further slots."""
        self.workers, self.aggregate = workers, aggregate
        self.version = 0
        self.filled = 0  # results in the open update
        self.fence = 0
        self.next_number = 0
        self.undecided: dict[Job, None] = {}  # in the order that they started
        slots = [*range(workers), *spare]
        self.free = [(place - len(slots), slot) for place, slot in enumerate(slots)]  # a heap, by arrival
        self._arrivals = 0
        self._returned: deque[Job] = deque()  # to be handed out again
        self._put_off: list[Job] = []  # returned jobs that the fence has no room for
        self._just_dropped: set[int] = set()
        self._turns = [0] * workers if own_rows else None
        self._ahead, self._promised = 0, defaultdict[int, deque[int]](deque)  # by worker, and never empty
        self._last_turns: dict[int, int] = {}  # by worker, the first that it does not have
        self._retired: list[int] = []  # slots

    @property
    def drained(self) -> bool:
        """Whether every job before the fence has joined an update."""
        if self.undecided or self._returned or self._promised:
            return False
        return self.next_number >= self.fence or self.is_exhausted

    @property
    def is_exhausted(self) -> bool:
        """Whether every worker's own rows have run out."""
        return len(self._last_turns) == self.workers and all(map(self._has_run_out, range(self.workers)))

    @property
    def update_ready(self) -> bool:
        return self.filled == self.aggregate or (self.filled > 0 and self.drained)

    def move_fence(self, fence: int) -> None:
        """Between updates: let `fence` jobs be applied in all. After a resume, more may have been numbered."""
        self._returned += self._put_off
        self._put_off = [self._returned.pop() for _ in range(self.next_number - fence)][::-1]
        self.fence = fence

    def wind_down(self) -> None:
        """Start no more jobs than those under way need."""
        self.fence = min(self.fence, self.next_number)
        self._put_off += [Job(number, number, 0, 0) for numbers in self._promised.values() for number in numbers]
        self._promised.clear()

    def promise(self, jobs: int) -> None:
        """Let each worker know so many of its numbers early. The rows must be shared."""
        self._ahead = jobs

    def end_turns(self, worker: int, turns: int) -> None:
        """The worker's own rows last for so many jobs in all."""
        self._last_turns[worker] = turns
        self.reinstate()

    def retire_first(self) -> bool:
        """Take the first free slot out of use, if its worker has nothing left to do."""
        if is_done := bool(self._last_turns and self.free) and self._has_run_out(self.free[0][1] % self.workers):
            self._retired.append(self.borrow_slot())
        return is_done

    def reinstate(self) -> None:
        while self._retired:
            self.give_back(self._retired.pop())

    def first_unapplied_turns(self, open_jobs: Sequence[Job] = ()) -> list[int]:
        """By worker, where they have their own rows."""
        turns = list(self._turns or ())
        for job in (*self.undecided, *self._returned, *self._put_off, *open_jobs):
            turns[job.worker] = min(turns[job.worker], job.turn)
        return turns

    def start(self, visible: Callable[[int], int] | None = None) -> Job | None:
        """Where a read can be older than the current version, `visible` gives the one that a worker would read."""
        while self._last_turns and self.retire_first():
            pass
        if not self.free:
            return None
        again = self._job_to_repeat() if self._returned else None
        if again is None and self.next_number >= self.fence and not self._promised:
            return None
        entry = self.free[0]
        if again and self._turns:
            entry = min(entry for entry in self.free if entry[1] % self.workers == again.worker)
        worker = entry[1] % self.workers
        read_version = self.version if visible is None else visible(worker)
        if not self._may_start(read_version):
            return None
        if entry is self.free[0]:
            heappop(self.free)
        else:
            self.free.remove(entry)
            heapify(self.free)
        if again:
            self._returned.remove(again)
            number, turn = again.number, again.turn
        elif self._promised and (worker in self._promised or self.next_number >= self.fence):
            number = turn = self._take_promised(worker)
        else:
            number = turn = self.next_number
            self.next_number += 1
            if self._turns:
                turn = self._turns[worker]
                self._turns[worker] += 1
        job = Job(number, turn, worker, read_version, entry[1])
        if self._ahead and self.next_number < self.fence:
            promised = self._promised[worker]
            job.coming = range(self.next_number, min(self.fence, self.next_number + self._ahead - len(promised)))
            promised += job.coming
            self.next_number += len(job.coming)
        self.undecided[job] = None
        self._book(job)
        return job

    def arrive(self, job: Job) -> Job | None:
        """The job, if its result joins the open update now."""
        job.arrival = self._arrivals = self._arrivals + 1
        if job not in self.undecided:
            heappush(self.free, (job.arrival, job.slot))
            return None
        return self._accept(job) if self._has_place_for(job) else None

    def next_held(self) -> Job | None:
        return None

    def advance(self) -> Sequence[Job]:
        """Close the open update, and return the jobs that this drops."""
        self.version += 1
        self.filled = 0
        return ()

    def lose(self, job: Job) -> None:
        """Hand the job out again. Its worker stays out until it answers."""
        del self.undecided[job]
        self._returned.append(job)
        self._just_dropped.add(job.worker)
        self.reinstate()

    def abandon(self, accepted: Sequence[Job]) -> None:
        """As a run is cut short: the jobs of the open update are left for a resume to hand out again."""
        self._returned += accepted
        self.filled = 0

    def borrow_slot(self) -> int:
        """Take the first free one out of use, until `give_back`."""
        return heappop(self.free)[1]

    def borrow_slots_of(self, worker: int) -> list[int]:
        slots = [slot for _, slot in self.free if slot % self.workers == worker]
        self.free = sorted(entry for entry in self.free if entry[1] not in slots)
        return slots

    def give_back(self, slot: int) -> None:
        self._arrivals += 1
        heappush(self.free, (self._arrivals, slot))

    def save_state(self) -> dict[str, Any]:
        """Valid between updates. Jobs under way are saved as not yet started."""
        unapplied = [(job.number, job.turn, job.worker) for job in (*self.undecided, *self._returned, *self._put_off)]
        unapplied += [(number, number, worker) for worker, numbers in self._promised.items() for number in numbers]
        return {
            "version": self.version,
            "next": self.next_number,
            "unapplied": sorted(unapplied),
            "turns": self._turns and list(self._turns),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.version, self.next_number, self._turns = state["version"], state["next"], state["turns"]
        self._returned.extend(Job(number, turn, worker, 0) for number, turn, worker in state["unapplied"])

    def _has_run_out(self, worker: int) -> bool:
        assert self._turns
        is_past_the_end = worker in self._last_turns and self._turns[worker] >= self._last_turns[worker]
        return is_past_the_end and all(job.worker != worker for job in self._returned)

    def _take_promised(self, worker: int) -> int:
        """Its own next one, or else the one that another worker is furthest from."""
        owner = worker if worker in self._promised else max(self._promised, key=lambda w: len(self._promised[w]))
        numbers = self._promised[owner]
        number = numbers.popleft() if owner == worker else numbers.pop()
        if not numbers:
            del self._promised[owner]
        return number

    def _job_to_repeat(self) -> Job | None:
        first = self.free[0][1] % self.workers
        fresh_remain = self.next_number < self.fence
        if self._turns:
            takers = {first} if fresh_remain else {slot % self.workers for _, slot in self.free}
            return next((job for job in self._returned if job.worker in takers), None)
        # A slow worker would get the same job back for ever, so it takes a fresh one, unless that
        # lets the backlog grow without limit.
        if first in self._just_dropped and fresh_remain and len(self._returned) <= self.workers:
            return None
        return self._returned[0]

    def _accept(self, job: Job) -> Job:
        del self.undecided[job]
        self._unbook(job)
        self.filled += 1
        self._just_dropped.discard(job.worker)
        heappush(self.free, (job.arrival, job.slot))
        return job

    def _may_start(self, read_version: int) -> bool:
        return True

    def _has_place_for(self, job: Job) -> bool:
        return True

    def _book(self, job: Job) -> None:
        pass

    def _unbook(self, job: Job) -> None:
        pass


class WaitScheduler(Scheduler):
    """Keeps the bound without wasting a gradient.

    Jobs take consecutive tickets, and ticket t reserves a place in update t // aggregate, the last one
    that may take the job. A job starts only if that update is within the bound of its read. A result may
    join an earlier update that has a place which nobody has reserved; otherwise it is held.
    """

    def __init__(
        self, workers: int, aggregate: int, own_rows: bool, max_delay: int, lag: int = 0, spare: Sequence[int] = ()
    ) -> None:
        """`lag` is how far a read may usually trail the version without making its job wait."""
        super().__init__(workers, aggregate, own_rows, spare)
        self.max_delay = max_delay
        # The latest first ticket that still lets all workers start, so that each has the most time.
        self._ticket = max(0, (max_delay - lag) * aggregate - len(self.free) + 1)
        self._reserved: dict[int, int] = {}  # places, by update
        self._held: OrderedDict[Job, None] = OrderedDict()  # in order of arrival
        self._held_by_update: defaultdict[int, dict[Job, None]] = defaultdict(dict)

    def next_held(self) -> Job | None:
        if not self._held:
            return None
        if self.filled + self._reserved.get(self.version, 0) < self.aggregate:
            job = next(iter(self._held))
        elif self.version in self._held_by_update:
            job = next(iter(self._held_by_update[self.version]))
        else:
            return None
        del self._held[job]
        _discard(self._held_by_update, job.ticket // self.aggregate, job)
        return self._accept(job)

    def advance(self) -> Sequence[Job]:
        self._ticket += self.aggregate - self.filled
        self.version += 1
        self.filled = 0
        return ()

    def lose(self, job: Job) -> None:
        super().lose(job)
        self._held.pop(job, None)
        self._ticket -= 1
        self._reserved.clear()
        self._held_by_update.clear()
        for other in self.undecided:
            other.ticket -= other.ticket > job.ticket
            due = other.ticket // self.aggregate
            self._reserved[due] = self._reserved.get(due, 0) + 1
        for other in self._held:
            self._held_by_update[other.ticket // self.aggregate][other] = None

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self._ticket += self.version * self.aggregate

    def _may_start(self, read_version: int) -> bool:
        return self._ticket // self.aggregate <= read_version + self.max_delay

    def _has_place_for(self, job: Job) -> bool:
        due = job.ticket // self.aggregate
        if due == self.version or self.filled + self._reserved.get(self.version, 0) < self.aggregate:
            return True
        self._held[job] = self._held_by_update[due][job] = None
        return False

    def _book(self, job: Job) -> None:
        job.ticket = self._ticket
        self._ticket += 1
        due = job.ticket // self.aggregate
        self._reserved[due] = self._reserved.get(due, 0) + 1

    def _unbook(self, job: Job) -> None:
        due = job.ticket // self.aggregate
        if (left := self._reserved.pop(due) - 1) > 0:
            self._reserved[due] = left


class DropScheduler(Scheduler):
    """Keeps the bound without stalling a fast worker: a job is dropped once it could only arrive too late."""

    def __init__(self, workers: int, aggregate: int, own_rows: bool, max_delay: int, spare: Sequence[int] = ()) -> None:
        super().__init__(workers, aggregate, own_rows, spare)
        self.max_delay = max_delay
        self._readers: defaultdict[int, dict[Job, None]] = defaultdict(dict)  # by version read

    def advance(self) -> Sequence[Job]:
        super().advance()
        late = list(self._readers.get(self.version - self.max_delay - 1, ()))
        for job in late:
            self.lose(job)
        return late

    def lose(self, job: Job) -> None:
        super().lose(job)
        self._unbook(job)

    def _may_start(self, read_version: int) -> bool:
        return self.version <= read_version + self.max_delay

    def _book(self, job: Job) -> None:
        self._readers[job.read_version][job] = None

    def _unbook(self, job: Job) -> None:
        _discard(self._readers, job.read_version, job)


class RoundScheduler(Scheduler):
    """For synchronous runs on shards: an update takes one result from each, or else none.

    Results are held until the round is complete, since a part of one would favour its shards.
    """

    def __init__(self, workers: int) -> None:
        super().__init__(workers, workers, own_rows=True)
        self._held: dict[int, Job] = {}  # by worker

    @property
    def update_ready(self) -> bool:
        return self.filled > 0 and not self.undecided

    def arrive(self, job: Job) -> Job | None:
        super().arrive(job)
        return self.next_held()

    def next_held(self) -> Job | None:
        all_started = self.filled or self.next_number >= self.fence or not self._yet_to_start()
        if self._held and all_started and not self._returned and len(self._held) == len(self.undecided):
            return self._accept(self._held.popitem()[1])
        return None

    def lose(self, job: Job) -> None:
        super().lose(job)
        self._held.pop(job.worker, None)

    def wind_down(self) -> None:
        is_under_way = self.undecided or self._returned
        self.fence = min(self.fence, self.next_number + (self._yet_to_start() if is_under_way else 0))

    def _yet_to_start(self) -> int:
        """Workers, in this round."""
        started = {job.worker for job in (*self.undecided, *self._returned)}
        return self.workers - self.filled - len(started | set(filter(self._has_run_out, self._last_turns)))

    def _has_place_for(self, job: Job) -> bool:
        self._held[job.worker] = job
        return False


def _discard(groups: dict[int, dict[Job, None]], key: int, job: Job) -> None:
    del groups[key][job]
    if not groups[key]:
        del groups[key]
