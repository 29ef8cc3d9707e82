"""A torch problem's gradients: by autograd, or by a layer stack where one can stand in for it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from psgd.core.layout import Vector
from psgd.core.objective import Engine, JobProgress
from psgd.core.sampling import Rows, evaluation_rows, numbers_of
from psgd.errors import InputError
from psgd.options.declared import Options
from psgd.pytorch import faster_kernels
from psgd.pytorch.before_job import BeforeJob
from psgd.pytorch.binding import CPU, Binding, lent
from psgd.pytorch.counting import Count
from psgd.pytorch.data import TorchData, batch_of
from psgd.pytorch.evaluation import Evaluation
from psgd.pytorch.lookups import Lookups
from psgd.pytorch.loss import Loss
from psgd.pytorch.modes import for_training, in_modes, modes_of, on_trial
from psgd.pytorch.problem import TorchProblem
from psgd.pytorch.settings import applied
from psgd.pytorch.stacks.stack import LayerStack, layer_stack
from psgd.pytorch.state import TorchState
from psgd.pytorch.tensors import backpropagate, is_finite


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
        self._loss = Loss(problem, counts_rows=options.format_version == 1)
        if place is not None and options.device == "cuda":
            self._loss.device = _gpu(place)
        self.device, self.evaluation_batch = str(self._loss.device), max(1, min(options.batch_size, data.samples))
        self._takes_shortcuts = place is not None and self._loss.device is CPU
        self._is_counting = options.aggregate > 1 and not options.steps_locally  # only then has a job's count a use
        self._stack: LayerStack | None = None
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
        model, problem = self._model, self._problem
        criterion = problem.loss_fn if isinstance(problem.loss_fn, nn.Module) else nn.Module()
        self.before_job = before_job = BeforeJob(problem, self._data) if problem.before_job else None
        with (
            for_training(model),
            lent(model),
            lent(criterion),
            torch.random.fork_rng(devices=[]),
            torch.enable_grad(),
            applied(self._settings),
            before_job.undone() if before_job else nullcontext(),
        ):
            criterion.to(self._loss.device)
            self._training_modes, self._result = modes_of(model), result
            self._binding = Binding(self._state.flat, read, result, self._loss.device)
            try:
                if before_job:  # for the first evaluation
                    before_job(JobProgress(0, 0))
                may_record = self._takes_shortcuts and not (self._state.flat.tables or before_job)
                self._stack = self._layer_stack() if may_record else None
                self._has_faster_kernels = self._takes_shortcuts and self._gains_by_faster_kernels()
                runs_users_code = not self._data.is_plain or bool(problem.metrics or problem.evaluate)
                self.uses_global_generators = runs_users_code or not self._stack or self._stack.may_drop_out
                self._state.fixed.note()
                if tables := list(self._state.flat.tables.values()):
                    self.lookups = Lookups(tables, read, self._loss.device)
                yield
            finally:
                self._binding.hooks.close()
                del self._binding, self._result
                self._stack = self.lookups = None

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
            with in_modes(self._model, [(self._model, False)]):
                yield
        finally:
            torch.backends.cudnn.enabled, self._evaluation = cudnn, None
        self._state.fixed.note()

    def seed(self, seed: int) -> None:
        # torch.manual_seed would visit every kind of device, and take 100 times as long.
        torch.default_generator.manual_seed(seed)
        if self._loss.device is not CPU:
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
            loss = self._job(batch_of(self._data.train, rows), len(rows))
            if self._is_counting:
                self._result.count[:] = self._count.weight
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
        if self._stack and (steps := self._stack.steps_for(batch)):
            self._binding.mark_all_dense()  # an evaluation, or a batch of another shape, may have left a layer unused
            loss = self._stack.gradient(steps, *batch)
            if self._is_counting:
                self._count = self._loss.count(batch, rows)
        elif self._is_counting or self._problem.count:
            loss, self._count = self._counted_job(batch, rows)
        else:
            self._begin_pass(batch)
            with self._kernels():
                loss = self._backward(self._loss(batch))
        self._state.fixed.after_job()
        if math.isnan(loss):  # as the mean of no terms is
            self._binding.undo_pass()
            loss, self._count = self._counted_job(batch, rows)
        return loss

    def _counted_job(self, batch: Any, rows: int) -> tuple[float, Count]:
        self._begin_pass(batch)
        with self._kernels():
            tensor, count = self._loss.counted(batch, rows, self._loss.arguments(batch))
            loss = self._backward(tensor, may_be_constant=not count.weight)
        if count.weight:
            return loss, count
        self._result.parameters.fill(0)
        for part in self._result.rows:
            part.values.fill(0)
        return 0.0, count

    def _begin_pass(self, batch: Any) -> None:
        self._binding.before_job()
        if self.lookups:
            self.lookups.begin(batch)

    def _backward(self, loss: torch.Tensor, may_be_constant: bool = False) -> float:
        if loss.requires_grad:
            backpropagate(loss)
        elif not may_be_constant:
            raise InputError("the loss does not depend on any trainable parameter; was it detached?")
        self._binding.after_job()
        if self.lookups:
            self._result.rows = self.lookups.gradients()
        return loss.item()

    def _kernels(self) -> AbstractContextManager[Any]:
        return faster_kernels.FasterKernels(torch.get_num_threads()) if self._has_faster_kernels else nullcontext()

    def _gains_by_faster_kernels(self) -> bool:
        """Their mode slows every other call, so it is entered only for a model whose trial batch uses one."""
        if not faster_kernels.IS_AVAILABLE or any(map(is_compiled, self._model.modules())):
            return False
        kernels = faster_kernels.FasterKernels(threads=1)
        # A job will meet an exception again, and report it.
        with suppress(Exception), on_trial(self._model, self._options.seed), self._state.traceless():
            batch = self._trial_batch(self.evaluation_batch)
            with kernels:
                self._loss(batch)
        return kernels.was_used

    def _layer_stack(self) -> LayerStack | None:
        gradients = dict(zip(map(id, self._state.flat.parameters), self._binding.gradients, strict=True))
        stack = layer_stack(self._model, self._problem.loss_fn, gradients)
        if stack:
            with suppress(Exception):  # a job will meet it again and report it
                # Whatever the steps need is loaded now, before the clock starts.
                stack.steps_for(self._trial_batch(self.evaluation_batch))
        return stack

    def _trial_batch(self, rows: int) -> Any:
        return self._data.trial_batch(rows, self._options.seed)

    def _error_on(self, rows: int) -> str | None:
        try:
            with on_trial(self._model, self._options.seed), self._state.traceless():
                self._loss(self._trial_batch(rows))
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
    torch.cuda.set_device(device := torch.device("cuda", place % torch.cuda.device_count()))
    return device


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None
