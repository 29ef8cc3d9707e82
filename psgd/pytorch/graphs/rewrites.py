"""Faster kernels for parts of a job's graph on the CPU. Each gives the same values, up to rounding."""

import functools
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from psgd.pytorch import private

LEAST_PRODUCTS = 1 << 22  # multiplications in a product of matrices; below this oneDNN costs more than it saves
LEAST_POOLED_PRODUCTS = 1 << 21  # likewise, in a convolution
_LARGEST_IMAGE = 1 << 18  # numbers; the winners' kernel reads an image once for each filter, so it must stay in cache
_SCATTERING = re.compile(r"(upsample|pad\dd|unfold).*_backward|col2im")  # Inductor makes their indices itself
_ON_INTEGERS = re.compile(r"\.(copy_|_to_copy|add_|sum|cat|stack|_unsafe_view|_local_scalar_dense|new_\w+|\w+_like)\.")
_aten = torch.ops.aten

_operators = torch.library.Library("psgd", "FRAGMENT")
_operators.define("product(Tensor left, Tensor right, Tensor? bias) -> Tensor")
_operators.define(
    "winners(Tensor grad, Tensor winners, Tensor input, Tensor weight, int[] stride, int[] padding, bool of_input) "
    "-> (Tensor, Tensor)"
)


def rewrite(module: fx.GraphModule) -> None:
    # Backwards, so that a new node, which has no shape yet, is never asked for one.
    for node in reversed(list(module.graph.nodes)):
        with module.graph.inserting_before(node):
            if node.target in (_aten.mm.default, _aten.addmm.default):
                _through_onednn(node)
            elif node.target is _aten.convolution_backward.default:
                _from_winners(node)
    module.recompile()


def loosen_views(module: fx.GraphModule) -> None:
    """A traced view suits torch's strides, and Inductor may choose others, as it does in GPT-2's attention."""
    for view in (_aten.view.default, _aten._unsafe_view.default):
        for node in module.graph.find_nodes(op="call_function", target=view):
            node.target = _aten.reshape.default
    module.recompile()


def leave_indexing_to_torch(module: fx.GraphModule) -> bool:
    """Whether that was possible for all of it.

    On several threads, Inductor's own indexing adds in an order that varies, and a bad index ends the process.
    """
    is_complete = True
    for node in filter(_indexes, module.graph.nodes):
        if private.schema_of(node.target)[1]:
            is_complete = False
        else:
            node.target = _opaque(node.target)
    module.recompile()
    return is_complete


def _indexes(node: fx.Node) -> bool:
    if getattr(node.target, "namespace", "") != "aten" or getattr(node.target, "is_view", False):
        return False
    values = [each.meta.get("val") for each in node.all_input_nodes]
    has_indices = any(isinstance(each, Tensor) and each.dtype in (torch.int64, torch.int32) for each in values)
    tags, name = getattr(node.target, "tags", ()), str(node.target)
    is_plain = torch.Tag.pointwise in tags or torch.Tag.nondeterministic_seeded in tags or _ON_INTEGERS.search(name)
    return bool((has_indices and not is_plain) or _SCATTERING.search(name))


@functools.cache
def _opaque(operator: Any) -> Any:
    """The same operator, under a name that Inductor does not know."""
    name = str(operator).replace(".", "_")
    _operators.define(name + private.schema_of(operator)[0])
    _operators.impl(name, operator, "CompositeExplicitAutograd")
    return getattr(torch.ops.psgd, name).default


@functools.cache
def onednn_pays() -> bool:
    """Torch multiplies matrices with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is twice as fast."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not private.onednn_linear():
        return False
    processors = Path("/proc/cpuinfo")
    return torch.backends.mkl.is_available() and processors.exists() and "AuthenticAMD" in processors.read_text()


def _value(node: Any) -> Tensor:
    return node.meta["val"]


def _are_plain(*nodes: Any) -> bool:
    return all(_value(node).dtype == torch.float32 and _value(node).is_cpu for node in nodes)


def _through_onednn(node: fx.Node) -> None:
    *bias, left, right = node.args
    is_large = private.usual_size(_value(left).numel() * _value(right).shape[1]) >= LEAST_PRODUCTS
    is_linear = not node.kwargs and all(_value(each).shape == _value(node).shape[1:] for each in bias)
    if is_large and is_linear and _are_plain(*node.args) and onednn_pays() and torch.backends.mkldnn.enabled:
        node.target, node.args = torch.ops.psgd.product.default, (left, right, *(bias or [None]))


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    linear: Any = private.onednn_linear()
    weight = right.t() if right.is_contiguous() or right.t().is_contiguous() else right.t().contiguous()
    return linear(left, weight, bias if bias is None else bias.contiguous(), "none", [], "")


def _from_winners(node: fx.Node) -> None:
    """A convolution that is max-pooled, perhaps after a ReLU, has a grad only at each window's winner."""
    arguments: Any = node.args
    grad, image, weight, _, stride, padding, dilation, is_transposed, _, groups, wanted = arguments
    has_relu = grad.target is _aten.threshold_backward.default and grad.args[2] == 0
    unpooling = grad.args[0] if has_relu else grad
    if unpooling.target is not _aten.max_pool2d_with_indices_backward.default:
        return
    pooled_grad, unpooled, *_, gaps, _, winners = unpooling.args
    shapes = [_value(each).shape for each in (image, weight, pooled_grad, unpooled)]
    if not all(len(shape) == 4 and all(isinstance(size, int) for size in shape) for shape in shapes):
        return
    is_usual = (
        not is_transposed and groups == 1 and {*dilation, *gaps} == {1} and _are_plain(image, weight, pooled_grad)
    )  # a dilated window can lie wholly in the padding, and torch then names a winner outside the image
    pays = (
        torch.get_num_threads() == 1  # the kernel has one thread, so torch's own overtakes it with more
        and 3 * shapes[2].numel() <= shapes[3].numel()
        and shapes[0][1:].numel() <= _LARGEST_IMAGE
        and shapes[3].numel() * shapes[1][1:].numel() >= LEAST_POOLED_PRODUCTS
    )
    pooled = next((user for user in winners.args[0].users if user.args[1] == 0), None)
    if not (is_usual and pays and pooled) or (has_relu and _source(grad.args[1]) is not _source(unpooled)):
        return
    call = node.graph.call_function
    if has_relu:
        pooled_grad = call(_aten.threshold_backward.default, (pooled_grad, pooled, 0))
    geometry = [[*setting, *setting][:2] for setting in (stride, padding)]
    both = call(torch.ops.psgd.winners.default, (pooled_grad, winners, image, weight, *geometry, wanted[0]))
    for user in list(node.users):
        is_bias = user.args[1] == 2
        user.replace_all_uses_with(
            call(_aten.sum.dim_IntList, (pooled_grad, [0, 2, 3]))
            if is_bias
            else call(user.target, (both, user.args[1]))  # type: ignore[arg-type]
        )
        node.graph.erase_node(user)
    for unused in dict.fromkeys((node, grad, unpooling)):
        if not unused.users:
            node.graph.erase_node(unused)


def _source(node: Any) -> fx.Node:
    while node.target in (_aten.detach.default, _aten.alias.default):
        node = node.args[0]
    return node


def _winners(*arguments: Any) -> tuple[Tensor, Tensor]:
    from psgd.pytorch.graphs.winners import gradients  # Numba takes half a second to load

    return gradients(*arguments)


def _shapes_of_winners(grad: Tensor, winners: Tensor, image: Tensor, weight: Tensor, *settings: Any) -> Any:
    of_image = torch.empty_like(image, memory_format=torch.channels_last) if settings[-1] else image.new_empty(0)
    return of_image, torch.empty_like(weight, memory_format=torch.channels_last)


_operators.impl("product", _product, "CPU")
_operators.impl("product", lambda left, right, bias: left.new_empty(left.shape[0], right.shape[1]), "Meta")
_operators.impl("winners", _winners, "CPU")
_operators.impl("winners", _shapes_of_winners, "Meta")
