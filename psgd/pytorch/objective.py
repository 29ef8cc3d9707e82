"""A TorchProblem as the worker sees it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from psgd.core.fingerprint import differences, digest
from psgd.core.layout import Vector
from psgd.core.objective import Objective, Weights
from psgd.core.sampling import evaluation_rows
from psgd.errors import InputError
from psgd.pytorch.backward import backpropagate
from psgd.pytorch.batches import Batches
from psgd.pytorch.binding import CPU, Binding, cutter, lent
from psgd.pytorch.figures import figures
from psgd.pytorch.first_pass import first_pass
from psgd.pytorch.flat_model import FlatModel
from psgd.pytorch.loss import Loss
from psgd.pytorch.modes import for_training, in_modes, modes_of
from psgd.pytorch.problem import TorchProblem
from psgd.pytorch.stacks.stack import LayerStack, layer_stack
from psgd.pytorch.substitutes import faster_functions
from psgd.pytorch.tensors import to_array, to_tensor

_CHECKED_JOB = 3  # by when a moving average of the weights has begun to move


class TorchObjective(Objective):
    def __init__(
        self, problem: TorchProblem, batch_size: int, channels_last: bool, device: str, seed: int | None
    ) -> None:
        """With a `seed`, the model first gets the chance to set itself up."""
        self.problem, self.model = problem, problem.model
        self.evaluation_batch = batch_size
        self._wanted_device, self._loss = device, Loss(problem)
        self._stack: LayerStack | None = None
        self.tries_stack, self._evaluating = True, False
        float_dtype = next((p.dtype for p in self.model.parameters() if p.is_floating_point()), torch.float32)
        self._train = Batches(problem.train_data, problem.collate_fn, float_dtype)
        self._test = None if problem.test_data is None else Batches(problem.test_data, problem.collate_fn, float_dtype)
        self.samples = self._train.samples
        if seed is not None:
            rows = evaluation_rows(self.samples, batch_size, seed)
            first_pass(self.model, lambda: self._loss(self._train[rows]), seed)
        self.flat = FlatModel(self.model, channels_last)
        self.layout = self.flat.layout

    def weights(self) -> Weights:
        state = self.model.state_dict()
        return {name: to_array(tensor) for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        state = self.model.state_dict()
        for name, array in weights.items():
            tensor = to_tensor(array)
            state[name] = tensor.to_sparse(layout=state[name].layout) if state[name].layout != tensor.layout else tensor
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
        parts = {"train_data": self._train, "test_data": self._test}
        return {name: batches.fingerprint() for name, batches in parts.items() if batches is not None}

    def labels(self) -> np.ndarray:
        return self._train.labels()

    def place(self, worker_on_host: int) -> str:
        if self._wanted_device == "cuda" and torch.cuda.is_available():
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
            faster_functions(),
        ):
            self._training_modes, self._jobs = modes_of(self.model), 0
            criterion.to(self._loss.device)
            try:
                yield
            finally:
                vars(self).pop("_binding", None)
                self._stack = None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        cudnn = torch.backends.cudnn.enabled
        # cuDNN's recurrent layers have no backward pass in eval mode.
        recurrent = any(isinstance(module, nn.RNNBase) for module in self.model.modules())
        torch.backends.cudnn.enabled, self._evaluating = cudnn and not recurrent, True
        try:
            with in_modes(self.model, [(self.model, False)]):
                yield
        finally:
            torch.backends.cudnn.enabled, self._evaluating = cudnn, False

    def bind(self, read: Vector, result: Vector) -> None:
        self._binding = Binding(self.flat, read, result, self._loss.device)
        self._stack = self._layer_stack() if self.tries_stack and self._loss.device is CPU else None
        runs_users_code = not self._train.is_plain or bool(self.problem.metrics or self.problem.evaluate)
        self.uses_global_generators = runs_users_code or not self._stack or self._stack.may_drop_out

    def seed(self, seed: int) -> None:
        # torch.manual_seed would visit every kind of device, and take 100 times as long.
        torch.default_generator.manual_seed(seed)
        if self._loss.device is not CPU:
            torch.cuda.manual_seed(seed)

    def gradient(self, rows: np.ndarray, rng: np.random.Generator) -> float:
        batch = self._train[rows]
        if self._stack and not self._evaluating and (steps := self._stack.steps_for(batch)):
            self._binding.mark_all_dense()  # an evaluation, or a batch of another shape, may have left a layer unused
            return self._stack.gradient(steps, *batch)
        self._binding.before_job()
        loss = self._evaluated_loss(batch) if self._evaluating else self._training_loss(batch)
        if not loss.requires_grad:
            raise InputError("the loss does not depend on any trainable parameter; was it detached?")
        backpropagate(loss)
        self._binding.after_job()
        return loss.item()

    def measure(self, rows: np.ndarray) -> Mapping[str, float]:
        return figures(self._loss, self._train, rows, self._test, self.evaluation_batch)

    def _layer_stack(self) -> LayerStack | None:
        gradients = dict(zip(map(id, self.flat.parameters), self._binding.gradients, strict=True))
        stack = layer_stack(self.model, self.problem.loss_fn, gradients)
        if stack:
            with suppress(Exception):  # a job will meet it again and report it
                # Whatever the steps need is loaded now, before the clock starts.
                stack.steps_for(self._train[np.arange(min(self.evaluation_batch, self.samples))])
        return stack

    def _training_loss(self, batch: Any) -> torch.Tensor:
        self._jobs += 1
        frozen = self._jobs == _CHECKED_JOB and self._frozen_digests()
        loss = self._loss(batch)
        if frozen and (changed := differences(frozen, self._frozen_digests())):
            raise InputError(
                f"the forward pass changes the frozen parameter {changed[0]}, which stays on each worker; "
                "register it as a buffer, so that it reaches the server"
            )
        return loss

    def _evaluated_loss(self, batch: Any) -> torch.Tensor:
        """Detectors, and nets with an auxiliary head, give what their loss needs only in training mode."""
        if not self._loss.needs_training_mode:
            with suppress(Exception):  # any other fault comes up again just below
                return self._loss(batch)
        with in_modes(self.model, self._training_modes):
            loss = self._loss(batch)
        self._loss.needs_training_mode = True
        return loss

    def _frozen_digests(self) -> dict[str, str]:
        return {name: digest(to_array(p)) for name, p in self.model.named_parameters() if not p.requires_grad}

    def _pairs(self, x: Vector) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        own = [tensor.detach() for tensor in (*self.flat.parameters, *(b.tensor for b in self.flat.buffers))]
        cut = cutter(x.raw)
        return zip(own, self.flat.parameter_views(cut) + self.flat.buffer_views(cut, x.layout), strict=True)
