"""The torch functions that one forward pass calls."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# They tell of a tensor's shape, on which alone the calls may depend.
QUERIES = ("size", "shape", "dim", "ndim", "numel", "__len__")


class Call(NamedTuple):
    """The arguments are those after the first, which is the result of the call before."""

    name: str
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    input_shape: torch.Size
    output_shape: torch.Size

    def on(self, x: Tensor) -> Tensor:
        return self.function(x, *self.arguments, **self.keywords)

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in (*self.arguments, *self.keywords.values()) if isinstance(value, Tensor)]


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.last: Tensor | None = inputs  # None once a call has left the chain

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in QUERIES:
            return result
        last = self.last
        if args and last is not None and args[0] is last and type(result) is Tensor and result.dtype == last.dtype:
            # Each result has one use, so no call needs to work in place.
            keywords = {key: value for key, value in (kwargs or {}).items() if key != "inplace"}
            self.calls.append(Call(name, function, tuple(args[1:]), keywords, last.shape, result.shape))
            self.last = result
        else:
            self.last = None
        return result


def record(model: nn.Module, inputs: Tensor) -> list[Call] | None:
    """None unless each call takes the result of the one before, and the model returns the last."""
    inputs = inputs.clone()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), _Recorder(inputs) as recorder:
            outputs = model(inputs)
    except Exception:  # it comes up again under autograd, with the user's own traceback
        return None
    return recorder.calls if outputs is not None and outputs is recorder.last else None
