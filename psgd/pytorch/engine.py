"""A torch problem's gradients: by autograd, or by one graph where that has been shown to do the same."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from psgd.core.fingerprint import digest
from psgd.core.layout import Vector
from psgd.core.objective import EAGER, Choice, Engine, JobProgress
from psgd.core.sampling import Rows, evaluation_rows, numbers_of
from psgd.errors import InputError
from psgd.options.declared import Options
from psgd.pytorch import private
from psgd.pytorch.before_job import BeforeJob
from psgd.pytorch.binding import CPU, Binding, lent
from psgd.pytorch.counting import Count
from psgd.pytorch.data import TorchData, batch_of
from psgd.pytorch.evaluation import Evaluation
from psgd.pytorch.fast_dropout import FastDropout
from psgd.pytorch.flat_model import sparse_weights
from psgd.pytorch.lookups import Lookups
from psgd.pytorch.loss import Loss
from psgd.pytorch.modes import for_training, in_modes, modes_of, on_trial
from psgd.pytorch.pickling import FROM_A_DEVICE
from psgd.pytorch.problem import TorchProblem
from psgd.pytorch.seeding import seeded
from psgd.pytorch.settings import applied
from psgd.pytorch.state import TorchState
from psgd.pytorch.tensors import is_finite, to_array

if TYPE_CHECKING:
    from psgd.pytorch.graphs.choice import Outcome
    from psgd.pytorch.graphs.job_graph import JobGraph


class TorchEngine(Engine):
    def __init__(
        self,
        problem: TorchProblem,
        options: Options,
        data: TorchData,
        state: TorchState,
        settings: Mapping[str, Any],
        place: int | None,
    ) -> None:
        """`place` is as for `Objective.engine`."""
        self._problem, self._model, self._options = problem, problem.model, options
        self._data, self._state, self._settings = data, state, settings
        self._loss, self._is_a_workers = Loss(problem, counts_rows=options.format_version == 1), place is not None
        self._device = _gpu(place) if place is not None and options.device == "cuda" else CPU
        self.device, self.evaluation_batch = str(self._device), max(1, min(options.batch_size, data.samples))
        self._is_counting = options.aggregate > 1 and not options.steps_locally  # only then has a job's count a use
        self._graph: JobGraph | None = None
        self._graphs: dict[tuple[str, int], JobGraph | None] = {}  # by kind and threads
        self._evaluation: Evaluation | None = None
        self.lookups: Lookups | None = None  # while it is bound, if the model has tables

    def check_batch_size(self, rows: int) -> None:
        short, usual = (self._error_on(size) for size in (rows, self.evaluation_batch))
        if short and not usual:
            raise InputError(
                f"each epoch would end with a batch of {rows}, which the model cannot take ({short}); "
                "leave it out with drop_last=True (--drop-last), or choose another batch size"
            )

    @contextmanager
    def bound(self, read: Vector, result: Vector) -> Iterator[None]:
        model, problem, device = self._model, self._problem, self._device
        criterion = problem.loss_fn if isinstance(problem.loss_fn, nn.Module) else nn.Module()
        self.before_job = before_job = BeforeJob(problem, self._data) if problem.before_job else None
        own = set(map(id, model.parameters()))
        strays = [tensor for tensor in FROM_A_DEVICE.values() if id(tensor) not in own] if device != CPU else []
        with (
            for_training(model),
            lent(model, strays),
            lent(criterion),
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            torch.random.fork_rng(devices=[device] * (device.type == "cuda")),
            torch.enable_grad(),
            applied(self._settings),
            before_job.undone() if before_job else nullcontext(),
        ):
            criterion.to(device)
            for tensor in strays:
                tensor.data = tensor.data.to(device)
            self._training_modes, self._result = modes_of(model), result
            self._state.pack(read)  # for trials
            self._binding = Binding(self._state.flat, read, result, device)
            self._loss.device, self.staging = device, self._binding.copies
            try:
                if before_job:  # for the first evaluation
                    before_job(JobProgress(0, 0))
                self._has_fast_dropout = self._is_a_workers and device == CPU and self._gains_by_fast_dropout()
                self._state.fixed.note()
                if tables := list(self._state.flat.tables.values()):
                    self.lookups = Lookups(tables, read, device)
                yield
            finally:
                self._binding.hooks.close()
                for graph in filter(None, self._graphs.values()):
                    graph.close()
                del self._binding, self._result
                self._graph = self.lookups = self.staging = None
                self._graphs.clear()
                self.seeds_itself = False

    def choose(self, kind: str, is_proven: bool = False, must_pay: bool = False) -> Choice:
        key, choice = (kind, torch.get_num_threads()), Choice(kind)
        if kind != EAGER and key not in self._graphs:
            if why := self._obstacle_to_graphs():
                return Choice(EAGER, why)
            from psgd.pytorch.graphs.choice import chosen_graph

            with self._trying():
                self._graphs[key], choice = chosen_graph(self, kind, is_proven, must_pay)
        self._graph = self._graphs.get(key)
        if self._graph:
            self._marks = self._binding.marks_for(self._graph.used)
        runs_users_code = not self._data.is_plain or self.before_job or self._problem.count
        self.seeds_itself = bool(self._graph and not self._graph.is_random and not runs_users_code)
        return choice

    def seconds_of_a_job(self) -> float:
        from psgd.pytorch.graphs.choice import seconds_of

        if not self._obstacle_to_graphs():
            with suppress(Exception), self._trying():  # a job will meet it again, and report it
                return seconds_of(self, None, timings=2)
        return 0.0

    def trial_batch(self, number: int) -> Any:
        with seeded(number):
            return self._loss.moved(self._data.trial_batch(self.evaluation_batch, number))

    def trial_job(self, graph: "JobGraph | None", batch: Any, seed: int = 0) -> "Outcome | None":
        from psgd.pytorch.graphs.choice import Outcome

        rows = self.evaluation_batch
        self._binding.undo_pass()
        with seeded(seed):
            self.seed(seed)
            if graph is None:
                loss, count = self._counted_job(batch, rows)
            elif (tensor := graph(batch)) is None:
                return None
            else:
                self._result.marks[:] = self._binding.marks_for(graph.used)
                self._binding.finish()
                loss, count = tensor.item(), self._loss.count_after(tensor, graph.loss_calls, batch, rows)
            draws = digest([random.random(), np.random.random(), torch.rand(()).item()])
        buffers = [to_array(buffer.tensor).astype(np.float64).ravel() for buffer in self._state.flat.buffers]
        weight, gradient, marks = (
            count.weight * self._is_counting,
            self._result.values.copy(),
            self._result.marks.copy(),
        )
        return Outcome(loss, weight, marks, gradient, np.concatenate([np.zeros(0), *buffers]), draws)

    def new_graph(self, kind: str) -> "JobGraph":
        from psgd.pytorch.graphs.job_graph import JobGraph

        return JobGraph(
            self._loss.of_moved,
            self._state.flat.parameters,
            self._binding.gradients,
            self._kernels,
            kind,
            self._is_counting,
        )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if self._evaluation:
            yield
            return
        self._state.fixed.check()
        cudnn = torch.backends.cudnn.enabled
        # cuDNN's recurrent layers have no backward pass in eval mode.
        recurrent = any(isinstance(module, nn.RNNBase) for module in self._model.modules())
        torch.backends.cudnn.enabled = cudnn and not recurrent
        self._evaluation = Evaluation(self._loss, self._binding, self._counted_job, self._as_job, self.evaluation_batch)
        try:
            with self._leaving_the_guards(), in_modes(self._model, [(self._model, False)]):
                yield
        finally:
            torch.backends.cudnn.enabled, self._evaluation = cudnn, None
        self._state.fixed.note()

    def seed(self, seed: int) -> None:
        super().seed(seed)
        # torch.manual_seed would visit every kind of device, and take 100 times as long.
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def gradient(self, rows: Rows, rng: np.random.Generator) -> float:
        if self.lookups is None:
            return self._gradient(rows)
        with self.lookups:
            return self._gradient(rows)

    def _gradient(self, rows: Rows) -> float:
        if self._evaluation:
            loss, self._count = self._evaluation.gradient(self._data.train, rows)
        else:
            self._binding.before_job()  # a device's copy travels while the batch is made
            loss = self._job(batch_of(self._data.train, rows), len(rows))
            if self._is_counting:
                self._result.count[:] = self._count.weight
        self.square = self._binding.square
        if not math.isfinite(loss) and self._data.train.has_rows and (numbers := numbers_of(rows)) is not None:
            self._blame_the_data(numbers)
        return loss

    def batches_of(self, rows: np.ndarray) -> Iterable[Rows]:
        return self._data.train.split(rows, self.evaluation_batch)

    def count(self, rows: Rows) -> float:
        return self._count.weight

    def measure(self, rows: np.ndarray, briefly: bool) -> Mapping[str, float]:
        assert self._evaluation
        test_rows = evaluation_rows(self._data.test.samples, len(rows), 0) if briefly and self._data.test else None
        with self.lookups or nullcontext():
            return self._evaluation.metrics(self._data.train, rows, self._data.test, test_rows)

    @contextmanager
    def _as_job(self) -> Iterator[None]:
        with in_modes(self._model, self._training_modes), self._state.traceless():
            yield

    def _job(self, batch: Any, rows: int) -> float:
        if not self._graph:
            loss = self._by_autograd(batch, rows)
        elif (tensor := self._by_graph(self._graph, batch := self._loss.moved(batch))) is None:
            if self.seeds_itself:
                self.seed(self.pending_seed)
            with self._leaving_the_guards():
                loss = self._by_autograd(batch, rows)
        else:
            self._result.marks[:] = self._marks
            self._binding.finish()
            loss = tensor.item()
            if self._is_counting or self._problem.count:
                self._count = self._loss.count_after(tensor, self._graph.loss_calls, batch, rows)
                loss = loss if self._count.weight else math.nan
        self._state.fixed.after_job()
        if math.isnan(loss):  # as the mean of no terms is
            self._binding.undo_pass()
            loss, self._count = self._counted_job(batch, rows)
        return loss

    def _by_graph(self, graph: "JobGraph", batch: Any) -> torch.Tensor | None:
        try:
            return graph(batch)
        except RuntimeError:
            self._binding.undo_pass()
            self._loss(batch)  # for torch's own words, such as which label is out of range
            raise

    def _by_autograd(self, batch: Any, rows: int) -> float:
        if self._is_counting or self._problem.count:
            loss, self._count = self._counted_job(batch, rows)
            return loss
        self._begin_pass(batch)
        with self._kernels():
            return self._backward(self._loss(batch))

    def _counted_job(self, batch: Any, rows: int) -> tuple[float, Count]:
        self._begin_pass(batch)
        with self._kernels():
            tensor, count = self._loss.counted(batch, rows, self._loss.arguments(batch))
            loss = self._backward(tensor, may_be_constant=not count.weight)
        if count.weight:
            return loss, count
        self._binding.clear_gradient()
        for part in self._result.rows:
            part.values.fill(0)
        return 0.0, count

    def _begin_pass(self, batch: Any) -> None:
        if self.lookups:
            self.lookups.begin(batch)

    def _backward(self, loss: torch.Tensor, may_be_constant: bool = False) -> float:
        if loss.requires_grad:
            loss.backward()
        elif not may_be_constant:
            raise InputError("the loss does not depend on any trainable parameter; was it detached?")
        self._binding.after_job()
        if self.lookups:
            self._result.rows = self.lookups.gradients()
        return loss.item()

    def _kernels(self) -> AbstractContextManager[Any]:
        return FastDropout(torch.get_num_threads()) if self._has_fast_dropout else nullcontext()

    def _gains_by_fast_dropout(self) -> bool:
        """Its mode slows every other call, so it is entered only for a model whose trial batch uses it."""
        if private.has_compiled_parts(self._model):
            return False
        kernels = FastDropout(threads=1)
        with suppress(Exception):  # a job will meet it again, and report it
            self._try_forward(self.evaluation_batch, kernels)
        return kernels.was_used

    def _obstacle_to_graphs(self) -> str:
        obstacles = {
            "it is compiled already": private.has_compiled_parts(self._model),
            "it has sparse gradients": bool(sparse_weights(self._model)),
            "a parameter's gradient has a hook": any(map(private.has_gradient_hooks, self._state.flat.parameters)),
        }
        return next(filter(obstacles.get, obstacles), "")

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """Trials see the model as the first job would, and leave no trace."""
        if self.before_job:
            self.before_job(JobProgress(0, 0))
        self._binding.undo_pass()
        try:
            with self._state.unsaved_state_kept(), seeded(0):
                yield
        finally:
            self._binding.undo_pass()

    def _leaving_the_guards(self) -> AbstractContextManager[None]:
        """Around autograd. If a cache grew in Python, the graph would cease to hold, but on this worker alone."""
        return self._state.python_state_kept() if self._graph else nullcontext()

    def _try_forward(self, rows: int, kernels: AbstractContextManager[Any]) -> None:
        with on_trial(self._model, self._options.seed), self._state.traceless():
            batch = self._data.trial_batch(rows, self._options.seed)
            with kernels:
                self._loss(batch)

    def _error_on(self, rows: int) -> str | None:
        try:
            self._try_forward(rows, nullcontext())
        except Exception as error:
            return str(error).partition("\n")[0] or type(error).__name__
        return None

    def _blame_the_data(self, rows: np.ndarray) -> None:
        """A model may mask values that are not finite. So those are the cause only if the other rows do well."""
        is_clean = np.array([is_finite(self._data.train[row]) for row in rows[:, None]])
        if is_clean.all():
            return
        self._binding.undo_pass()
        with suppress(Exception):
            if is_clean.any() and not self._loss(self._data.train[np.resize(rows[is_clean], len(rows))]).isfinite():
                return
        raise InputError(f"row {rows[~is_clean][0]} of train_data holds NaN or infinity, and so does its loss")


def _gpu(place: int) -> torch.device:
    if not torch.cuda.is_available():
        cause = "finds no GPU on this host" if torch.backends.cuda.is_built() else "was built without CUDA"
        raise InputError(f"--device cuda needs a GPU, and torch {torch.__version__} {cause}")
    return torch.device("cuda", place % torch.cuda.device_count())
