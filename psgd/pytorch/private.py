"""The names of torch's that the gradient engine needs, and that torch does not promise to keep.

Each is looked up when it is used. Whoever uses one is ready for an exception, and then leaves the job to autograd.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx, nn


def has_compiled_parts(model: nn.Module) -> bool:
    return any(
        hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None
        for module in model.modules()
    )


def has_gradient_hooks(parameter: Tensor) -> bool:
    return any(getattr(parameter, kind, True) for kind in ("_backward_hooks", "_post_accumulate_grad_hooks"))


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation may be at work."""
    try:
        return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    except AttributeError:
        return True


def is_ordinary(tensor: Tensor) -> bool:
    """Of no subclass, unless that only stands for an ordinary tensor while a graph is traced."""
    stand_in = getattr(getattr(torch, "_subclasses", None), "FakeTensor", None)
    return type(tensor) in (Tensor, nn.Parameter, stand_in)


def usual_size(size: Any) -> int:
    """Of a size that may vary, in the trial batch. Asking for its value would fix it."""
    return size if isinstance(size, int) else size.node.hint or 0


def copy_all(targets: list[Tensor], sources: Sequence[Any]) -> None:
    if hasattr(torch, "_foreach_copy_"):
        torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def safe_softmax() -> Callable[[Tensor, int], Tensor] | None:
    """It gives zeros for a row of −∞, where the plain softmax gives NaN."""
    return getattr(torch.ops.aten, "_safe_softmax", None)


def onednn_linear() -> Callable[..., Tensor] | None:
    return getattr(torch.ops.mkldnn, "_linear_pointwise", None)


def let_vary(tensor: Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """It runs a graph that `function` has, if Dynamo's guards hold, and otherwise runs as it is."""
    return torch._dynamo.run(function)


def forget_graphs(function: Callable[..., Any]) -> None:
    torch._dynamo.eval_frame.remove_from_cache(function.__code__)


def examples_of(graph: fx.GraphModule) -> list[Any]:
    """Dynamo's stand-ins for the graph's inputs, which have shapes and no values."""
    return [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]


def examples_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Within a backend of Dynamo's."""
    mode = torch._guards.TracingContext.get().fake_mode
    return [mode.from_tensor(tensor, static_shapes=True) for tensor in tensors]  # type: ignore[union-attr]


def draws_in_python() -> bool:
    """Within a backend of Dynamo's: whether the captured code calls `random`, which Dynamo does outside the graph."""
    return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.random_calls)


def recomputes(graph: fx.GraphModule) -> bool:
    """Whether it has a checkpointed part, whose saving of memory one joint graph would undo."""
    parts = (part for part in graph.modules() if isinstance(part, fx.GraphModule))
    return any("checkpoint" in str(node.target) for part in parts for node in part.graph.nodes if callable(node.target))


def traced(function: Callable[..., Any], examples: Sequence[Any]) -> fx.GraphModule:
    """Down to ATen's operators, through autograd."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="symbolic")(*examples)


def schema_of(operator: Any) -> tuple[str, bool]:
    """Its signature without its name, and whether it writes to or returns a view of an argument."""
    schema = operator._schema
    return str(schema)[str(schema).index("(") :], any(argument.alias_info for argument in schema.arguments)


def ignoring_loggers() -> AbstractContextManager[Any]:
    """Dynamo would give up at a logger's call, such as Hugging Face's models make."""
    config, methods = torch._dynamo.config, set(filter(callable, vars(logging.Logger).values()))
    names = [name for name in ("ignore_logging_functions", "ignore_logger_methods") if hasattr(config, name)]
    return config.patch({name: methods | getattr(config, name) for name in names[:1]})


def by_inductor(
    graph: fx.GraphModule, examples: Sequence[Any], in_cpp: bool, on_one_thread: bool
) -> Callable[..., Any]:
    """Its random numbers are torch's usual ones, and no choice of its own depends on timing."""
    from torch._inductor import compile as inductor

    options = {"cpp_wrapper": in_cpp, "fallback_random": True, "shape_padding": False, "compile_threads": 1}
    return inductor(
        graph, list(examples), options | {"size_asserts": False} | ({"cpp.threads": 1} if on_one_thread else {})
    )
