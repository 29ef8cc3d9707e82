"""The alternatives to psgd, as PyTorch's own docs write them: one thread a worker, on loopback, after a warm-up.

serial    a plain loop in one process
hogwild   processes that step one model in shared memory, with no bound and no record
ddp       DistributedDataParallel on gloo, or on NCCL where each worker has a GPU
rpc       a parameter server on torch.distributed.rpc; one call a step carries one flat tensor each way
ceiling   workers that compute gradients and neither send nor apply them
"""

import dataclasses
import itertools
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed import rpc
from torch.utils.data import DataLoader, TensorDataset
from workloads import Workload, build


@dataclasses.dataclass(frozen=True)
class Trial:
    peer: str
    workload: str
    seconds: float
    workers: int = 2
    lr: float = 0.01
    seed: int = 0
    adam: bool = False
    channels_last: bool = False
    device: str = "cpu"
    step_seconds: tuple[float, ...] = ()  # emulated compute, for each worker


def gradients_per_second(trial: Trial) -> float:
    trial = dataclasses.replace(trial, workers=1) if trial.peer == "serial" else trial
    spawning = torch.multiprocessing.get_context("spawn")
    shared = _workload(trial).model.share_memory() if trial.peer == "hogwild" else None
    rates, barrier = torch.zeros(trial.workers).share_memory_(), spawning.Barrier(trial.workers)
    with tempfile.TemporaryDirectory() as folder:
        arguments = (trial, shared, f"file://{folder}/meeting", barrier, rates)
        torch.multiprocessing.spawn(_process, arguments, trial.workers + (trial.peer == "rpc"))
    return rates.sum().item()


def _workload(trial: Trial) -> Workload:
    workload = build(trial.workload, trial.seed)
    if trial.channels_last:
        workload.model.to(memory_format=torch.channels_last)
    return workload


def _batches(workload: Workload) -> Iterator[Any]:
    """Tensors are indexed directly, which is much faster than a DataLoader over them."""
    data, size = workload.data, workload.batch_size
    while isinstance(data, TensorDataset):
        yield from map(data.__getitem__, torch.randperm(len(data)).split(size))
    while True:
        yield from DataLoader(data, size, shuffle=True)


_served: dict[str, torch.Tensor] = {}


def _exchange(gradient: torch.Tensor, lr: float) -> torch.Tensor:
    return _served["x"].sub_(gradient, alpha=lr)


def _process(rank: int, trial: Trial, shared: Any, meeting: str, barrier: Any, rates: torch.Tensor) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    workload = _workload(trial)
    model = workload.model if shared is None else shared
    torch.manual_seed(1000 * trial.seed + rank)
    if trial.device == "cuda":
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        torch.cuda.set_device(rank % torch.cuda.device_count())
        model.cuda()
    if trial.peer == "rpc":
        _served["x"] = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        options = rpc.TensorPipeRpcBackendOptions(init_method=meeting)
        rpc.init_rpc(str(rank), rank=rank, world_size=trial.workers + 1, rpc_backend_options=options)
    elif trial.peer == "ddp":
        has_own_gpu = trial.device == "cuda" and trial.workers <= torch.cuda.device_count()
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if has_own_gpu else "gloo", meeting, rank=rank, world_size=trial.workers
        )
    if rank < trial.workers:
        rates[rank] = _time(_stepper(rank, trial, workload, model), trial, barrier)
        barrier.wait()
    if trial.peer == "rpc":
        rpc.shutdown()
    os._exit(0)  # gloo may abort in its own teardown


def _stepper(rank: int, trial: Trial, workload: Workload, model: torch.nn.Module) -> Callable[[], None]:
    batches, parameters = _batches(workload), list(model.parameters())
    forward = (
        torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True) if trial.peer == "ddp" else model
    )
    optimizer = torch.optim.Adam(parameters) if trial.adam else workload.optimizer(parameters, lr=trial.lr)  # type: ignore[call-arg]

    def through_server() -> None:
        gradient = torch.nn.utils.parameters_to_vector(parameter.grad for parameter in parameters)  # type: ignore[misc]
        x = rpc.rpc_sync(str(trial.workers), _exchange, (gradient, trial.lr))
        torch.nn.utils.vector_to_parameters(x, parameters)

    update = {"rpc": through_server, "ceiling": lambda: None}.get(trial.peer, optimizer.step)

    def step() -> None:
        began = time.perf_counter()
        inputs, targets = next(batches)
        if trial.device == "cuda":
            inputs, targets = inputs.cuda(), targets.cuda()
        for parameter in parameters:
            parameter.grad = None
        loss = workload.loss(forward(inputs), targets)
        if trial.step_seconds:  # before the backward pass, where DDP's workers meet
            time.sleep(max(0.0, began + trial.step_seconds[rank] - time.perf_counter()))
        loss.backward()
        update()
        if trial.device == "cuda":  # as psgd does, and so that the clock sees the work
            loss.item()

    return step


def _time(step: Callable[[], None], trial: Trial, barrier: Any) -> float:
    steps: Any = itertools.count()
    for count in (3, 3 if trial.step_seconds else 10):
        began = time.perf_counter()
        for _ in range(count):
            step()
    if trial.peer == "ddp":  # all must take the same number of steps
        planned = torch.tensor(int(count * trial.seconds / (time.perf_counter() - began)) + 1)
        dist.broadcast(planned, 0)
        steps = range(int(planned))
    barrier.wait()
    began, done = time.perf_counter(), 0
    for _ in steps:
        step()
        done, elapsed = done + 1, time.perf_counter() - began
        if elapsed > trial.seconds and trial.peer != "ddp":
            break
    return done / elapsed
