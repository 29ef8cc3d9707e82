"""A recipe under DistributedDataParallel, on the ranks of a gloo group that the caller has started."""

import math
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from recipes import Recipe
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

HOOKS = ("plain", "fp16", "PowerSGD")
EVALUATIONS = 20


def wrapped(model: nn.Module, hook: str) -> nn.Module:
    # Four buckets overlap best. PowerSGD's collectives keep their order on gloo only within one.
    megabytes = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=megabytes * (2 if hook == "PowerSGD" else 0.25))
    if hook == "fp16":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook == "PowerSGD":
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return ddp


class Training:
    def __init__(self, recipe: Recipe, hook: str, lr_factor: float, seed: int) -> None:
        torch.manual_seed(seed)
        self._recipe, self._problem = recipe, recipe.problem()
        self._model, self.steps = self._problem.model, recipe.gradients // dist.get_world_size()
        self._ddp, self._optimizer = wrapped(self._model, hook), recipe.optimizer(self._model, recipe.lr * lr_factor)
        self._scheduler, self._batches = recipe.scheduler(self._optimizer, self.steps), self._own_batches(seed)

    def test_losses(self) -> list[float]:
        """After each twentieth of the run."""
        losses: list[float] = []
        for step in range(1, self.steps + 1):
            self._step()
            if step * EVALUATIONS // self.steps > len(losses):
                losses.append(self._test_loss())
        return losses

    def seconds_of_a_step(self, paddings: Iterator[float], steps: int) -> float:
        """Each gradient takes its padding: a third forwards, and the rest backwards, while DDP sends its buckets."""
        parameters, deadlines = list(self._model.parameters()), list[float]()
        for parameter in parameters:
            parameter.register_hook(lambda _: time.sleep(max(0.0, deadlines.pop() - time.perf_counter())))
        for count in (3, steps):  # the first are to warm up
            dist.barrier()
            began = time.perf_counter()
            for _ in range(count):
                now, padding = time.perf_counter(), next(paddings)
                deadlines[:] = [
                    now + padding * (1 - 2 / 3 * place / len(parameters)) for place in range(len(parameters))
                ]
                self._step()
        dist.barrier()
        return (time.perf_counter() - began) / steps

    def _step(self) -> None:
        inputs, targets = next(self._batches)
        self._optimizer.zero_grad()
        self._loss(self._ddp(inputs), targets).backward()
        if self._recipe.clip_grad_norm:
            nn.utils.clip_grad_norm_(self._model.parameters(), self._recipe.clip_grad_norm)
        self._optimizer.step()
        self._scheduler.step()

    def _loss(self, outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        assert self._problem.loss_fn
        return self._problem.loss_fn(outputs, targets)

    def _own_batches(self, seed: int) -> Iterator[list[torch.Tensor]]:
        source, data = torch.Generator().manual_seed(seed), self._problem.train_data
        while True:
            order = torch.randperm(len(data[0]), generator=source)[dist.get_rank() :: dist.get_world_size()]
            yield from ([part[rows] for part in data] for rows in order.split(self._recipe.batch_size)[:-1])

    @torch.no_grad()
    def _test_loss(self) -> float:
        """The ranks share the rows, under rank 0's statistics."""
        for buffer in self._model.buffers():
            dist.broadcast(buffer, 0)
        inputs, targets = (part[dist.get_rank() :: dist.get_world_size()] for part in self._problem.test_data)
        total = self._loss(self._model.eval()(inputs), targets) * len(inputs) / len(self._problem.test_data[0])
        self._model.train()
        dist.all_reduce(total)
        return total.item() if total.isfinite() else math.inf
