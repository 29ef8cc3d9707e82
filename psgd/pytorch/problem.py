"""A user's model, loss and data."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule
from torch.utils.data import DataLoader, Dataset

from psgd.core.metrics import checked_metrics
from psgd.errors import InputError
from psgd.pytorch.batches import checked_data
from psgd.pytorch.loaders import Loader, taken_apart
from psgd.pytorch.streams import is_stream


class TorchProblem:
    """Train `model` to minimise `loss_fn(model(input), target)`, or else `compute_loss(model, batch)`.

    The data is a DataLoader, a map-style Dataset, or a tuple or dict of tensors or arrays with a row for each sample.
    `train_data(shard, shards)` may instead open each worker's own data, which may be a stream. So may `test_data` be.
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
        self.needs_parts = loss_fn is not None and collate_fn is None  # so a batch is no single stack of samples
        self.has_own_shards = callable(train_data) and not isinstance(train_data, Iterable | Dataset | Sized)
        self.train_loader = self.test_loader = None
        if self.has_own_shards:
            _check_opener(train_data, model)
            defaults = {"partition": "own", **(defaults or {})}
        elif is_stream(train_data):
            raise InputError(
                "train_data is a stream, and every worker would read all of it; pass a function that opens one "
                "worker's part, as in train_data=lambda shard, shards: Stream(files[shard::shards])"
            )
        else:
            train_data, self.train_loader = self._checked("train_data", train_data, collate_fn)
            defaults = {**(self.train_loader.defaults if self.train_loader else {}), **(defaults or {})}
        if isinstance(test_data, Iterator):
            raise InputError("test_data can be read only once; pass an IterableDataset, or list(test_data)")
        if test_data is not None and not is_stream(test_data):
            test_data, self.test_loader = self._checked("test_data", test_data, collate_fn)
        self.before_job, self.count, self.buffers = before_job, count, dict(buffers or {})
        self.model, self.loss_fn, self.compute_loss = model, loss_fn, compute_loss
        self.train_data, self.test_data, self.collate_fn = train_data, test_data, collate_fn
        self.metrics, self.evaluate, self.defaults = dict(metrics or {}), evaluate, dict(defaults or {})

    @property
    def float_dtype(self) -> torch.dtype:
        return next((p.dtype for p in self.model.parameters() if p.is_floating_point()), torch.float32)

    def _checked(self, name: str, data: Any, collate_fn: Any) -> tuple[Any, Loader | None]:
        if not isinstance(data, DataLoader):
            return checked_data(name, data, self.needs_parts), None
        loader, dataset = taken_apart(name, data), data.dataset
        if isinstance(dataset, Sized) and not len(dataset):
            raise InputError(f"{name} is empty")
        # To a DataLoader, a tuple holds samples and not columns.
        dataset = list(dataset) if isinstance(dataset, tuple) else dataset
        return dataset, loader._replace(collate_fn=loader.collate_fn or collate_fn)


def _check_opener(opener: Callable[..., Any], model: nn.Module) -> None:
    try:
        inspect.signature(opener).bind(0, 1)
    except (TypeError, ValueError):
        raise InputError("a function as train_data must take two arguments, shard and shards") from None
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise InputError(
            "the server sees no data to give lazy layers their sizes; pass a batch through the model first"
        )
