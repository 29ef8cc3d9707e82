"""A TorchProblem as the worker sees it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from psgd.core.layout import Vector
from psgd.core.objective import Objective, Weights, attributes_kept
from psgd.core.sampling import evaluation_rows
from psgd.errors import InputError
from psgd.options.declared import Options
from psgd.pytorch import faster_kernels, settings
from psgd.pytorch.backward import backpropagate
from psgd.pytorch.batches import Batches
from psgd.pytorch.binding import CPU, Binding, cutter, lent
from psgd.pytorch.counting import Count
from psgd.pytorch.evaluation import Evaluation
from psgd.pytorch.first_pass import first_pass, on_trial
from psgd.pytorch.fixed_state import FixedState
from psgd.pytorch.flat_model import FlatModel
from psgd.pytorch.loss import Loss
from psgd.pytorch.modes import for_training, in_modes, modes_of
from psgd.pytorch.problem import TorchProblem
from psgd.pytorch.stacks.stack import LayerStack, layer_stack
from psgd.pytorch.tensors import is_finite, plain_name, to_array, to_tensor


class TorchObjective(Objective):
    def __init__(self, problem: TorchProblem, options: Options, channels_last: bool, sets_up: bool) -> None:
        """Under `sets_up`, the model first gets the chance to set itself up."""
        if options.format_version == 1 and (problem.buffers or problem.count):
            raise InputError("a run of format version 1 had no buffers= or count=, and cannot go on with them")
        self.problem, self.model, self._options = problem, problem.model, options
        self._loss = Loss(problem, counts_rows=options.format_version == 1)
        self.settings = settings.present()
        self._stack: LayerStack | None = None
        self._evaluation: Evaluation | None = None
        float_dtype = next((p.dtype for p in self.model.parameters() if p.is_floating_point()), torch.float32)
        self._train = Batches(problem.train_data, problem.collate_fn, float_dtype)
        self._test = None if problem.test_data is None else Batches(problem.test_data, problem.collate_fn, float_dtype)
        self.samples = self._train.samples
        self.evaluation_batch = min(options.batch_size, self.samples)
        if sets_up:
            first_pass(self.model, lambda: self._loss(self._trial_batch(self.evaluation_batch)), options.seed)
        self.flat = FlatModel(self.model, channels_last, problem.buffers, options.format_version)
        self.layout = self.flat.layout

    def weights(self) -> Weights:
        state = self.model.state_dict().items()
        return {plain_name(name): to_array(tensor) for name, tensor in state if isinstance(tensor, torch.Tensor)}

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        state = self.model.state_dict()
        for name, own in list(state.items()):
            if (array := weights.get(plain_name(name))) is not None:
                tensor = to_tensor(array)
                state[name] = tensor.to_sparse(layout=own.layout) if own.layout != tensor.layout else tensor
        self.model.load_state_dict(state)

    def unsaved_state(self) -> Weights:
        """Buffers that are not persistent, and tensors that are plain attributes, such as random features."""
        arrays = {}
        for prefix, module in self.model.named_modules():
            buffers = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
            for name, tensor in (vars(module) | buffers).items():
                if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.requires_grad:
                    arrays[f"{prefix}.{name}"] = to_array(tensor)
        return arrays

    def load_unsaved_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, to_tensor(array).clone())

    def pack(self, x: Vector) -> None:
        for own, view in self._pairs(x):
            view.copy_(own)

    def unpack(self, x: Vector) -> None:
        for own, view in self._pairs(x):
            own.copy_(view)

    def fingerprint(self) -> dict[str, str]:
        digests = {}
        for name, batches in (("train_data", self._train), ("test_data", self._test)):
            if batches is not None:
                digests[name] = batches.fingerprint()
                if self._options.format_version > 1 and (stored := batches.stored_rows()):
                    digests[f"the rows of {name}"] = stored
        return digests

    def structure(self) -> dict[str, str]:
        roles = {
            plain_name(name): "trained" if p.requires_grad else "frozen" for name, p in self.model.named_parameters()
        }
        return roles | {buffer.name: f"merged by {buffer.merge!r}" for buffer in self.flat.buffers}

    def check_batch_size(self, rows: int) -> None:
        short, usual = (self._error_on(size) for size in (rows, self.evaluation_batch))
        if short and not usual:
            raise InputError(
                f"each epoch would end with a batch of {rows}, which the model cannot take ({short}); "
                "leave it out with drop_last=True (--drop-last), or choose another batch size"
            )

    def labels(self) -> np.ndarray:
        return self._train.labels()

    def place(self, worker_on_host: int) -> str:
        if self._options.device == "cuda":
            if not torch.cuda.is_available():
                cause = "finds no GPU on this host" if torch.backends.cuda.is_built() else "was built without CUDA"
                raise InputError(f"--device cuda needs a GPU, and torch {torch.__version__} {cause}")
            self._loss.device = torch.device("cuda", worker_on_host % torch.cuda.device_count())
            torch.cuda.set_device(self._loss.device)
        return str(self._loss.device)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        criterion = self.problem.loss_fn if isinstance(self.problem.loss_fn, nn.Module) else nn.Module()
        with (
            for_training(self.model),
            lent(self.model),
            lent(criterion),
            torch.random.fork_rng(devices=[]),
            torch.enable_grad(),
            settings.applied(self.settings),
            ExitStack() as self._on_return,
        ):
            self._training_modes = modes_of(self.model)
            criterion.to(self._loss.device)
            try:
                yield
            finally:
                vars(self).pop("_binding", None)
                self._stack = None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if self._evaluation:
            yield
            return
        self._fixed.check()
        cudnn = torch.backends.cudnn.enabled
        # cuDNN's recurrent layers have no backward pass in eval mode.
        recurrent = any(isinstance(module, nn.RNNBase) for module in self.model.modules())
        torch.backends.cudnn.enabled = cudnn and not recurrent
        self._evaluation = Evaluation(self._loss, self._binding, self._counted_job, self._as_job, self.evaluation_batch)
        try:
            with in_modes(self.model, [(self.model, False)]):
                yield
        finally:
            torch.backends.cudnn.enabled, self._evaluation = cudnn, None
        self._fixed.note()

    @contextmanager
    def showing(self) -> Iterator[None]:
        with in_modes(self.model, [(self.model, False)]):
            yield
        if "_binding" in vars(self):
            self._fixed.note()

    def traceless(self) -> AbstractContextManager[None]:
        return attributes_kept(self.model.modules())

    def bind(self, read: Vector, result: Vector) -> None:
        self._binding, self._result = Binding(self.flat, read, result, self._loss.device), result
        self._on_return.push(self._binding.hooks)
        has_shortcuts = self.takes_shortcuts and self._loss.device is CPU
        self._stack = self._layer_stack() if has_shortcuts else None
        self._has_faster_kernels = has_shortcuts and self._gains_by_faster_kernels()
        runs_users_code = not self._train.is_plain or bool(self.problem.metrics or self.problem.evaluate)
        self.uses_global_generators = runs_users_code or not self._stack or self._stack.may_drop_out
        self._fixed = FixedState(self.model)
        self._fixed.note()

    def seed(self, seed: int) -> None:
        # torch.manual_seed would visit every kind of device, and take 100 times as long.
        torch.default_generator.manual_seed(seed)
        if self._loss.device is not CPU:
            torch.cuda.manual_seed(seed)

    def gradient(self, rows: np.ndarray, rng: np.random.Generator) -> float:
        if self._evaluation:
            loss, self._count = self._evaluation.gradient(self._train, rows)
        else:
            loss = self._job(self._train[rows], len(rows))
        if not math.isfinite(loss):
            self._blame_the_data(rows)
        return loss

    def count(self, rows: np.ndarray) -> float:
        return self._count.weight

    def measure(self, rows: np.ndarray, briefly: bool) -> Mapping[str, float]:
        assert self._evaluation
        test_rows = evaluation_rows(self._test.samples if self._test else 0, len(rows) if briefly else "all", 0)
        return self._evaluation.figures(self._train, rows, self._test, test_rows)

    @contextmanager
    def _as_job(self) -> Iterator[None]:
        with in_modes(self.model, self._training_modes), self.traceless():
            yield

    def _job(self, batch: Any, rows: int) -> float:
        if self._stack and (steps := self._stack.steps_for(batch)):
            self._binding.mark_all_dense()  # an evaluation, or a batch of another shape, may have left a layer unused
            loss = self._stack.gradient(steps, *batch)
            if self.is_counting:
                self._count = self._loss.count(batch, rows)
        elif self.is_counting or self.problem.count:
            loss, self._count = self._counted_job(batch, rows)
        else:
            self._binding.before_job()
            with self._kernels():
                loss = self._backward(self._loss(batch))
        self._fixed.after_job()
        if math.isnan(loss):  # as the mean of no terms is
            self._binding.undo_pass()
            loss, self._count = self._counted_job(batch, rows)
        return loss

    def _counted_job(self, batch: Any, rows: int) -> tuple[float, Count]:
        self._binding.before_job()
        with self._kernels():
            tensor, count = self._loss.counted(batch, rows, self._loss.arguments(batch))
            loss = self._backward(tensor, may_be_constant=not count.weight)
        if count.weight:
            return loss, count
        self._result.parameters.fill(0)
        return 0.0, count

    def _backward(self, loss: torch.Tensor, may_be_constant: bool = False) -> float:
        if loss.requires_grad:
            backpropagate(loss)
        elif not may_be_constant:
            raise InputError("the loss does not depend on any trainable parameter; was it detached?")
        self._binding.after_job()
        return loss.item()

    def _kernels(self) -> AbstractContextManager[Any]:
        return faster_kernels.FasterKernels(torch.get_num_threads()) if self._has_faster_kernels else nullcontext()

    def _gains_by_faster_kernels(self) -> bool:
        """Their mode slows every other call, so it is entered only for a model whose trial batch uses one."""
        if not faster_kernels.IS_AVAILABLE or any(map(_is_compiled, self.model.modules())):
            return False
        kernels = faster_kernels.FasterKernels(threads=1)
        # A job will meet an exception again, and report it.
        with suppress(Exception), on_trial(self.model, self._options.seed), self.traceless():
            batch = self._trial_batch(self.evaluation_batch)
            with kernels:
                self._loss(batch)
        return kernels.was_used

    def _layer_stack(self) -> LayerStack | None:
        gradients = dict(zip(map(id, self.flat.parameters), self._binding.gradients, strict=True))
        stack = layer_stack(self.model, self.problem.loss_fn, gradients)
        if stack:
            with suppress(Exception):  # a job will meet it again and report it
                # Whatever the steps need is loaded now, before the clock starts.
                stack.steps_for(self._trial_batch(self.evaluation_batch))
        return stack

    def _trial_batch(self, rows: int) -> Any:
        return self._train[evaluation_rows(self.samples, rows, self._options.seed)]

    def _error_on(self, rows: int) -> str | None:
        try:
            with on_trial(self.model, self._options.seed), self.traceless():
                self._loss(self._trial_batch(rows))
        except Exception as error:
            return str(error).partition("\n")[0] or type(error).__name__
        return None

    def _blame_the_data(self, rows: np.ndarray) -> None:
        """A model may mask values that are not finite. So those are the cause only if the other rows do well."""
        is_clean = np.array([is_finite(self._train[row]) for row in rows[:, None]])
        if is_clean.all():
            return
        self._binding.undo_pass()
        with suppress(Exception):
            if is_clean.any() and not self._loss(self._train[np.resize(rows[is_clean], len(rows))]).isfinite():
                return
        raise InputError(f"row {rows[~is_clean][0]} of train_data holds NaN or infinity, and so does its loss")

    def _pairs(self, x: Vector) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        own = [tensor.detach() for tensor in (*self.flat.parameters, *(b.tensor for b in self.flat.buffers))]
        cut = cutter(x.raw)
        return zip(own, self.flat.parameter_views(cut) + self.flat.buffer_views(cut, x.layout), strict=True)


def _is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None
