"""A device's own copies of the read and the result, and the transfers between those and the host's."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import numpy as np
import torch

from psgd.core.layout import Vector


class DeviceCopies:
    """The host's memory is pinned, so no transfer blocks, and a job waits for the device only at its end.

    Given an upcoming read, it sends that on a second stream, while the device computes and the result comes back.
    """

    def __init__(self, read: Vector, result: Vector, device: torch.device) -> None:
        layout, self._is_cuda = read.layout, device.type == "cuda"
        self._pins, self._pinned = ExitStack(), set[int]()
        self.read = torch.zeros(layout.value_region.stop, dtype=torch.uint8, device=device)
        self.result = torch.zeros(layout.state_region.stop, dtype=torch.uint8, device=device)
        for vector in (read, result):
            self._pin(vector.raw, vector.values)
        self._state = self.result[layout.state_region], torch.from_numpy(result.state)
        dtype = torch.from_numpy(result.values).dtype
        self._values, self._gradient = self.read.view(dtype), self.result[layout.value_region].view(dtype)
        self._landing: torch.Tensor | None = None
        self._landed: np.ndarray | None = None  # the read that it holds
        self._beside: Any = torch.cuda.Stream(device) if self._is_cuda else None
        self.use(read.values, result.values, lambda: None)

    def use(self, read: np.ndarray, result: np.ndarray, upcoming: Callable[[], np.ndarray | None]) -> None:
        self._source, self._sink, self._upcoming = self._pin(read), self._pin(result), upcoming

    def upload(self) -> None:
        if self._landing is not None and self._landed is self._source:
            self._landed = None
            if self._beside:
                torch.cuda.current_stream().wait_stream(self._beside)
            self._values.copy_(self._landing)
            if self._beside:  # the next read must not land before this one has left
                self._beside.wait_stream(torch.cuda.current_stream())
        else:
            self._values.copy_(torch.from_numpy(self._source), non_blocking=True)
        self._state[0].copy_(self._state[1], non_blocking=True)

    def download(self) -> float:
        """Returns the square of the gradient's norm, once all has arrived."""
        torch.from_numpy(self._sink).copy_(self._gradient, non_blocking=True)
        self._state[1].copy_(self._state[0], non_blocking=True)
        with torch.autocast(self._gradient.device.type, enabled=False):
            square = torch.linalg.vector_norm(self._gradient).square()
        if self._landed is None and (upcoming := self._upcoming()) is not None:
            with self._on_second_stream():
                self._landing = torch.empty_like(self._values) if self._landing is None else self._landing
                self._landing.copy_(torch.from_numpy(self._pin(upcoming)), non_blocking=True)
            self._landed = upcoming
        return square.item()

    def wait(self) -> None:
        """Until the host may write to its vectors."""
        if self._is_cuda:
            torch.cuda.current_stream().synchronize()

    def close(self) -> None:
        if self._is_cuda:
            torch.cuda.synchronize()
        self._pins.close()

    def _on_second_stream(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._beside) if self._beside else nullcontext()

    def _pin(self, memory: np.ndarray, *within: np.ndarray) -> np.ndarray:
        if self._is_cuda and memory.size and id(memory) not in self._pinned:
            self._pinned.update(map(id, (memory, *within)))
            runtime: Any = torch.cuda.cudart()
            if int(runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, 0)) == 0:
                self._pins.callback(runtime.cudaHostUnregister, memory.ctypes.data)
            else:  # the copies then block, and the next kernel would report the error
                with suppress(RuntimeError):
                    self.read[:1].add_(0)
        return memory
