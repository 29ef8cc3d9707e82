"""A TorchProblem as the worker sees it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from psgd.core.layout import Vector
from psgd.core.objective import Objective, Weights
from psgd.errors import InputError
from psgd.pytorch.batches import Batches
from psgd.pytorch.binding import CPU, Binding, cutter, lent
from psgd.pytorch.flat_model import FlatModel
from psgd.pytorch.problem import TorchProblem
from psgd.pytorch.tensors import to_array, to_arrays, to_device, to_tensor


class TorchObjective(Objective):
    def __init__(self, problem: TorchProblem, batch_size: int, channels_last: bool, device: str) -> None:
        self.problem, self.model = problem, problem.model
        self.evaluation_batch = batch_size
        self._wanted_device, self._device = device, CPU
        float_dtype = next((p.dtype for p in self.model.parameters() if p.is_floating_point()), torch.float32)
        self._train = Batches(problem.train_data, problem.collate_fn, float_dtype)
        self._test = None if problem.test_data is None else Batches(problem.test_data, problem.collate_fn, float_dtype)
        self.samples = self._train.samples
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            self._materialise()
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
            self._device = torch.device("cuda", worker_on_host % torch.cuda.device_count())
            torch.cuda.set_device(self._device)
        return str(self._device)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        criterion = self.problem.loss_fn if isinstance(self.problem.loss_fn, nn.Module) else nn.Module()
        with lent(self.model), lent(criterion), torch.random.fork_rng(devices=[]), torch.enable_grad():
            # A model in training mode may hold layers that its owner put in eval mode, such as frozen BatchNorm.
            if not self.model.training:
                self.model.train()
            criterion.to(self._device)
            try:
                yield
            finally:
                vars(self).pop("_binding", None)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.model.modules()]
        cudnn = torch.backends.cudnn.enabled
        # cuDNN's recurrent layers have no backward pass in eval mode.
        torch.backends.cudnn.enabled = cudnn and not any(isinstance(module, nn.RNNBase) for module, _ in modes)
        self.model.eval()
        try:
            yield
        finally:
            torch.backends.cudnn.enabled = cudnn
            for module, training in modes:
                module.training = training

    def bind(self, read: Vector, result: Vector) -> None:
        self._binding = Binding(self.flat, read, result, self._device)

    def seed(self, seed: int) -> None:
        # torch.manual_seed would visit every kind of device, and take 100 times as long.
        torch.default_generator.manual_seed(seed)
        if self._device is not CPU:
            torch.cuda.manual_seed(seed)

    def gradient(self, rows: np.ndarray, rng: np.random.Generator) -> float:
        self._binding.before_job()
        loss = self._loss(*self._loss_arguments(self._train[rows]))
        if not loss.requires_grad:
            raise InputError("the loss does not depend on any trainable parameter; was it detached?")
        loss.backward()
        self._binding.after_job()
        return loss.item()

    def measure(self, rows: np.ndarray) -> Mapping[str, float]:
        with torch.no_grad():
            if self._test is not None:
                means = self._means(self._test, np.arange(self._test.samples))
                figures = {f"test_{name}": mean for name, mean in means.items()}
            elif self.problem.metrics:
                means = self._means(self._train, rows)
                figures = {name: means[name] for name in self.problem.metrics}
            else:
                figures = {}
            return figures | to_arrays(self.problem.evaluate(self.model) if self.problem.evaluate else {})

    def _means(self, batches: Batches, rows: np.ndarray) -> dict[str, float]:
        sums: defaultdict[str, float] = defaultdict(float)
        for start in range(0, len(rows), self.evaluation_batch):
            part = rows[start : start + self.evaluation_batch]
            arguments = self._loss_arguments(batches[part])
            figures = {"loss": self._loss(*arguments)} | _accuracy(*arguments)
            figures |= {name: metric(*arguments) for name, metric in self.problem.metrics.items()}
            for name, figure in figures.items():
                sums[name] += len(part) * float(figure)
        return {name: total / len(rows) for name, total in sums.items()}

    def _loss_arguments(self, batch: Any) -> tuple[Any, Any]:
        """(model, batch) for `compute_loss`, and (output, target) for `loss_fn`."""
        if self._device is not CPU:
            batch = to_device(batch, self._device)
        if self.problem.compute_loss is not None:
            return self.model, batch
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise InputError(
                f"loss_fn needs batches of (input, target), not a {type(batch).__name__}; "
                "use compute_loss=lambda model, batch: ..."
            )
        if len(batch) == 2 and not isinstance(batch[0], torch.Tensor) and isinstance(batch[0], Mapping):
            return self.model(**batch[0]), batch[1]
        return self.model(*batch[:-1]), batch[-1]

    def _loss(self, first: Any, second: Any) -> torch.Tensor:
        function = self.problem.loss_fn if self.problem.compute_loss is None else self.problem.compute_loss
        loss = function(first, second)  # type: ignore[misc]
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise InputError(f"the loss must be a tensor of one number, the batch's mean, not {found}")
        return loss

    def _pairs(self, x: Vector) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        own = [tensor.detach() for tensor in (*self.flat.parameters, *(b.tensor for b in self.flat.buffers))]
        cut = cutter(x.raw)
        return zip(own, self.flat.parameter_views(cut) + self.flat.buffer_views(cut, x.layout), strict=True)

    def _materialise(self) -> None:
        """Lazy layers learn their shapes from a first batch."""
        with torch.no_grad(), self.evaluating():
            self._loss(*self._loss_arguments(self._train[np.arange(min(2, self.samples))]))


def _accuracy(output: Any, target: Any) -> dict[str, torch.Tensor]:
    """Where the output scores each class and the target names one, as for cross-entropy."""
    if not (isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor)) or target.is_floating_point():
        return {}
    if output.ndim < 2 or output.shape[1] < 2 or output.shape[:1] + output.shape[2:] != target.shape:
        return {}
    counted = target >= 0  # cross-entropy's ignore_index is negative
    return {"accuracy": (output.argmax(1) == target).sum().double() / counted.sum().clamp(min=1)}
