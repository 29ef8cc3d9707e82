"""How long a worker may take before its job goes to another."""

from collections import defaultdict

_LEAST = 60.0  # seconds
_PACE_FACTOR = 20  # times the worker's longest job so far
_FIRST_JOB = 1800.0  # seconds, while nothing is known of how long a job takes


class Deadlines:
    """Giving up too early costs only the job. A worker that then answers gets twice as long from there on."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self.longest: defaultdict[int, float] = defaultdict(float)  # by worker
        self.longest_evaluation = 0.0
        self._leeway: defaultdict[int, int] = defaultdict(lambda: 1)

    def for_job(self, worker: int) -> float:
        return self._leeway[worker] * (self._timeout or _by_pace(self.longest[worker] or max(self.longest.values())))

    def for_evaluation(self, worker: int) -> float:
        if not self.longest_evaluation:
            return _FIRST_JOB * 4
        return max(self.for_job(worker), self._leeway[worker] * _PACE_FACTOR * self.longest_evaluation)

    def answered_late(self, worker: int) -> None:
        self._leeway[worker] *= 2


def _by_pace(longest: float) -> float:
    return max(_LEAST, _PACE_FACTOR * longest) if longest else _FIRST_JOB
