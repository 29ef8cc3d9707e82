"""When a faster kernel may stand in for torch's own."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def are_plain(*tensors: Tensor) -> bool:
    """Dense float32 on the CPU, and no transform that would have to see the stock operator."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    if torch.is_autocast_enabled("cpu") or torch.jit.is_tracing() or torch.overrides.has_torch_function(tensors):
        return False
    kinds = {(type(t) in (Tensor, torch.nn.Parameter), t.dtype, t.is_cpu, t.layout, t.is_nested) for t in tensors}
    return kinds == {(True, torch.float32, True, torch.strided, False)}
