"""One graph for a whole job.

Dynamo captures the loss, and its guards say for which batches and settings the capture holds. Autograd is then traced
through it. The graph is made once, from a trial batch. So whether a job takes it never depends on earlier jobs, and
nothing is compiled twice.
"""

import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx, nn

from psgd.core.objective import COMPILED
from psgd.pytorch import private
from psgd.pytorch.counting import LossCalls
from psgd.pytorch.graphs.rewrites import leave_indexing_to_torch, loosen_views, rewrite
from psgd.pytorch.tensors import map_leaves


class Untraceable(Exception):
    pass


def _guarded(loss: Callable[[Any], Tensor], batch: Any) -> Tensor | None:
    """Where no guard holds, this runs as it is."""
    return loss(batch).reshape(()) if torch.compiler.is_compiling() else None


class JobGraph:
    def __init__(
        self,
        loss: Callable[[Any], Tensor],
        parameters: Sequence[nn.Parameter],
        gradients: Sequence[Tensor],
        kernels: Callable[[], AbstractContextManager[Any]],
        kind: str,
        notes_losses: bool,
    ) -> None:
        """The forward pass runs within `kernels`, as it does under autograd."""
        self._loss, self._parameters, self._gradients = loss, parameters, gradients
        self._kernels, self.kind, self._notes_losses = kernels, kind, notes_losses
        # Dynamo keeps its graphs with a function's code, so each of these has code of its own.
        self._function = types.FunctionType(_guarded.__code__.replace(), globals())
        self.used: list[bool] = []  # whether each parameter has a gradient
        self.is_random = False
        self._calls: list[Any] = []
        self._counted: Sequence[Tensor] = ()

    def capture(self, batch: Any) -> None:
        """This also runs it once."""
        with private.ignoring_loggers():
            torch.compile(self._function, backend=self._backend, fullgraph=True, dynamic=False)(self._loss, batch)
        if not self.used:
            raise Untraceable("torch.compile is turned off")
        self._run = private.without_compiling(self._function)

    def __call__(self, batch: Any) -> Tensor | None:
        """The loss, with the gradient written. None, and nothing done, if the graph does not hold for this batch."""
        return self._run(self._loss, batch)

    def loss_calls(self) -> LossCalls:
        """Those of the last run."""
        tensors = iter(self._counted)
        return LossCalls(map_leaves(self._calls, Tensor, lambda _: next(tensors)))

    def close(self) -> None:
        private.forget_graphs(self._function)

    def _backend(self, forward: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if private.recomputes(forward):
            raise Untraceable("the model checkpoints its activations")
        places = {id(parameter): place for place, parameter in enumerate(self._parameters)}
        trained = {at: places.get(id(each)) for at, each in enumerate(inputs) if getattr(each, "requires_grad", False)}
        if None in trained.values():
            raise Untraceable("a tensor that is no parameter requires a gradient")
        *_, loss, output = forward.graph.nodes
        outputs = len(output.args[0])
        output.args = ((*output.args[0], loss),)
        forward.recompile()
        gradients = list(self._gradients)
        examples = [each.detach() if isinstance(each, Tensor) else each for each in private.examples_of(forward)]
        examples += private.examples_like(gradients)
        joint = private.traced(lambda *arguments: self._job(forward, trained, arguments), examples)
        rewrite(joint)
        tags = (getattr(node.target, "tags", ()) for node in joint.graph.nodes)
        self.is_random = private.draws_in_python() or any(torch.Tag.nondeterministic_seeded in each for each in tags)
        run = self._runnable(joint, examples, gradients[0].device.type)

        def job(*arguments: Any) -> Sequence[Any]:
            results = run(*arguments, *gradients)
            self._counted = results[outputs:]
            return results[:outputs]

        return job

    def _job(self, forward: fx.GraphModule, trained: dict[int, Any], arguments: Sequence[Any]) -> list[Any]:
        inputs, gradients = list(arguments[: -len(self._gradients)]), arguments[-len(self._gradients) :]
        for at in trained:
            inputs[at] = inputs[at].detach().requires_grad_()
        with torch.enable_grad(), LossCalls() as calls, self._kernels():
            *outputs, loss = forward(*inputs)
        found = torch.autograd.grad(loss, [inputs[at] for at in trained], allow_unused=True)
        by_place = dict(zip(trained.values(), found, strict=True))
        self.used = [by_place.get(place) is not None for place in range(len(gradients))]
        for place, gradient in enumerate(gradients):
            if self.used[place]:
                gradient.copy_(by_place[place])
            else:
                gradient.zero_()
        self._calls = calls.calls * self._notes_losses
        map_leaves(self._calls, Tensor, outputs.append)
        return map_leaves(outputs, Tensor, Tensor.detach)

    def _runnable(self, joint: fx.GraphModule, examples: list[Any], device: str) -> Callable[..., Any]:
        """Autocast's casts are in the graph by now."""
        was_cast, uncast = torch.is_autocast_enabled(device), torch.autocast(device, enabled=False)
        run: Callable[..., Any] = torch.no_grad()(joint)
        if self.kind == COMPILED:
            is_threaded = device == "cpu" and torch.get_num_threads() > 1
            on_one_thread = is_threaded and not leave_indexing_to_torch(joint)
            loosen_views(joint)
            with uncast, torch.no_grad():
                run = private.by_inductor(joint, examples, device == "cpu", on_one_thread)
        return uncast(run) if was_cast else run
