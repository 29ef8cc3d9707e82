"""A user's model, loss and data."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from psgd.core.metrics import checked_metrics
from psgd.errors import InputError
from psgd.pytorch.data import checked_data


class TorchProblem:
    """Train `model` to minimise `loss_fn(model(input), target)`, or else `compute_loss(model, batch)`.

    The data is any map-style Dataset, or a tuple or dict of tensors or arrays with one row for each sample.
    `collate_fn` turns a list of samples into a batch, as in a DataLoader.

    `count(batch)` is the number of terms that the loss is a mean of, such as tokens. psgd knows it for torch's losses.
    `buffers` says by name how the server merges a buffer: "last", "sum", or a moving average's decay.

    `before_job(model, data, progress)` runs on the worker before each gradient; `progress` has `job` and `epoch`.

    `metrics` maps names to functions that take the loss's arguments and return a batch's mean.
    `evaluate(model)` returns a dict of further metrics, for those that are no mean over batches.
    `defaults` holds options, such as `batch_size` and `lr`, for runs that do not give them.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        train_data: Any = None,
        test_data: Any = None,
        *,
        compute_loss: Callable[[Any, Any], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        count: Callable[[Any], Any] | None = None,
        before_job: Callable[[Any, Any, Any], object] | None = None,
        buffers: Mapping[str, str | float] | None = None,
        metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None,
        evaluate: Callable[[Any], Mapping[str, Any]] | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise InputError(f"psgd takes the place of {type(model).__name__}; pass model.module")
        if any(isinstance(module, ScriptModule) for module in model.modules()):
            raise InputError("a TorchScript module can be neither sent nor rebound; pass the model unscripted")
        if isinstance(loss_fn, nn.Module):
            known = set(map(id, model.parameters()))
            if any(parameter.requires_grad and id(parameter) not in known for parameter in loss_fn.parameters()):
                raise InputError("loss_fn has trainable parameters; make it a submodule of the model, or freeze them")
        if (loss_fn is None) == (compute_loss is None):
            raise InputError("give either loss_fn(output, target) or compute_loss(model, batch)")
        if isinstance(loss_fn, type):
            raise InputError(f"loss_fn is a class; pass an instance, as in {loss_fn.__name__}()")
        if not callable(loss_fn if compute_loss is None else compute_loss):
            raise InputError("the loss must be a function; the order is TorchProblem(model, loss_fn, train_data)")
        for name, table in (("metrics", metrics), ("buffers", buffers), ("defaults", defaults)):
            if table is not None and not isinstance(table, Mapping):
                raise InputError(f"{name} must be a dict by name, not {type(table).__name__}")
        checked_metrics("metrics", dict.fromkeys(metrics or (), 0))
        functions = {"collate_fn": collate_fn, "count": count, "before_job": before_job, "evaluate": evaluate}
        for name, function in (functions | {f"the metric {n!r}": f for n, f in (metrics or {}).items()}).items():
            if function is not None and not callable(function):
                raise InputError(f"{name} must be a function, not {type(function).__name__}")
        needs_parts = loss_fn is not None and collate_fn is None
        train_data = checked_data("train_data", train_data, needs_parts)
        test_data = None if test_data is None else checked_data("test_data", test_data, needs_parts)
        self.before_job, self.count, self.buffers = before_job, count, dict(buffers or {})
        self.model, self.loss_fn, self.compute_loss = model, loss_fn, compute_loss
        self.train_data, self.test_data, self.collate_fn = train_data, test_data, collate_fn
        self.metrics, self.evaluate, self.defaults = dict(metrics or {}), evaluate, dict(defaults or {})
