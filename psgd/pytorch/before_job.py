"""The user's `before_job`, which may change the model's and the data's settings on a worker."""

from collections.abc import Iterator
from contextlib import contextmanager

from psgd.core.objective import JobProgress, attributes_kept
from psgd.errors import InputError
from psgd.pytorch.data import TorchData
from psgd.pytorch.problem import TorchProblem


class BeforeJob:
    def __init__(self, problem: TorchProblem, data: TorchData) -> None:
        self._problem, self._owners = problem, [*problem.model.modules(), problem.loss_fn, *data.owners()]
        self._data = data
        self._frozen = {name: p for name, p in problem.model.named_parameters() if not p.requires_grad}

    def __call__(self, progress: JobProgress) -> None:
        assert self._problem.before_job
        self._problem.before_job(self._problem.model, self._data.users, progress)
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise InputError(
                    f"before_job unfreezes {name}, which the server does not have; "
                    "leave it trainable, and let before_job freeze it for the earlier jobs"
                )

    @contextmanager
    def undone(self) -> Iterator[None]:
        """A simulation or a replay then leaves the user's objects as a run on other ranks does."""
        flags = [(parameter, parameter.requires_grad) for parameter in self._problem.model.parameters()]
        try:
            with attributes_kept(self._owners, fresh_generators=False):
                yield
        finally:
            for parameter, flag in flags:
                parameter.requires_grad_(flag)
