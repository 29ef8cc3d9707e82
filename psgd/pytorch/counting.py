"""What torch's own losses are a mean of. That is the batch's rows only for some."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class Count(NamedTuple):
    weight: float  # what the loss divides its sum by
    terms: float  # the same without the classes' weights, as a metric would count


def _labels(target: Tensor, settings: Mapping[str, Any]) -> Count:
    if target.is_floating_point():  # probabilities, with the classes along the second axis
        return _elements(target[:, 0] if target.ndim > 1 else target[0], settings)
    labels, weights = target[target != settings.get("ignore_index", -100)], settings.get("weight")
    return Count(len(labels) if weights is None else weights[labels.to(weights.device)].sum().item(), len(labels))


def _elements(target: Tensor, settings: Mapping[str, Any]) -> Count:
    return Count(target.numel(), target.numel())


_LOSSES: list[tuple[type, Callable[..., Tensor], Callable[[Tensor, Mapping[str, Any]], Count]]] = [
    (nn.CrossEntropyLoss, functional.cross_entropy, _labels),
    (nn.NLLLoss, functional.nll_loss, _labels),
    (nn.MSELoss, functional.mse_loss, _elements),
    (nn.L1Loss, functional.l1_loss, _elements),
    (nn.SmoothL1Loss, functional.smooth_l1_loss, _elements),
    (nn.HuberLoss, functional.huber_loss, _elements),
    (nn.BCELoss, functional.binary_cross_entropy, _elements),
    (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits, _elements),
    (nn.KLDivLoss, functional.kl_div, _elements),
    (nn.PoissonNLLLoss, functional.poisson_nll_loss, _elements),
    (nn.GaussianNLLLoss, functional.gaussian_nll_loss, _elements),
    (nn.SoftMarginLoss, functional.soft_margin_loss, _elements),
    (nn.HingeEmbeddingLoss, functional.hinge_embedding_loss, _elements),
]
_COUNTERS: dict[Any, Any] = {form: counter for *forms, counter in _LOSSES for form in forms}


def is_known(loss_fn: Any) -> bool:
    return (loss_fn if inspect.isfunction(loss_fn) else type(loss_fn)) in _COUNTERS


def known_count(loss_fn: Any, target: Any, settings: Mapping[str, Any] | None = None) -> Count | None:
    """For a loss that `is_known`. None unless it takes a mean."""
    if isinstance(loss_fn, nn.Module):
        names = ("reduction", "weight", "ignore_index")
        settings, loss_fn = {name: getattr(loss_fn, name) for name in names if hasattr(loss_fn, name)}, type(loss_fn)
    settings = settings or {}
    return _COUNTERS[loss_fn](target, settings) if settings.get("reduction", "mean") == "mean" else None


class LossCalls(TorchFunctionMode):
    """Notes the calls of torch's losses within a user's own, which may scale their result or add a penalty."""

    def __init__(self, calls: Sequence[tuple[Any, Any, Any]] = ()) -> None:
        super().__init__()
        self.calls = list(calls)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in _COUNTERS and len(args) > 1:  # each hands its settings on as keywords
            self.calls.append((function, args[1], kwargs))
        return result

    def count_of(self, loss: Tensor) -> Count | None:
        """None unless they all agree on it. A loss that is finite with nothing counted has terms of its own."""
        counts = {known_count(*call) for call in self.calls}
        count = counts.pop() if len(counts) == 1 else None
        return None if count and not count.weight and not loss.isnan() else count
