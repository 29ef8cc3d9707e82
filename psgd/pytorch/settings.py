"""Torch's global settings that change what a model computes. Ranks and replays take over the caller's."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import backends

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]  # how to get it, as JSON, and how to set it


def _attribute(owner: Any, name: str) -> Setting:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _dtype(get: Callable[..., torch.dtype], put: Callable[..., None], *device: str) -> Setting:
    return lambda: str(get(*device)).removeprefix("torch."), lambda name: put(*device, getattr(torch, name))


def _autocast(device: str) -> Setting:
    return lambda: torch.is_autocast_enabled(device), lambda enabled: torch.set_autocast_enabled(device, enabled)


_SETTINGS: dict[str, Setting] = {
    "default_dtype": _dtype(torch.get_default_dtype, torch.set_default_dtype),
    "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "float32_matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "flush_denormal": (lambda: torch.tensor(1e-39, dtype=torch.float32).mul(1).item() == 0, torch.set_flush_denormal),
    "detect_anomaly": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "mha.fastpath": (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
    **{f"autocast.{device}": _autocast(device) for device in ("cpu", "cuda")},
    **{
        f"autocast.{device}.dtype": _dtype(torch.get_autocast_dtype, torch.set_autocast_dtype, device)
        for device in ("cpu", "cuda")
    },
    **{
        f"attention.{kind}": (
            getattr(backends.cuda, f"{kind}_sdp_enabled"),
            getattr(backends.cuda, f"enable_{kind}_sdp"),
        )
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
    **{
        f"{label}.{name}": _attribute(owner, name)
        for label, owner, names in (
            ("cudnn", backends.cudnn, "enabled benchmark deterministic allow_tf32 fp32_precision"),
            ("mkldnn", backends.mkldnn, "enabled deterministic fp32_precision"),
            ("mkldnn.matmul", getattr(backends.mkldnn, "matmul", None), "fp32_precision"),
            ("mkldnn.conv", getattr(backends.mkldnn, "conv", None), "fp32_precision"),
            ("cudnn.conv", getattr(backends.cudnn, "conv", None), "fp32_precision"),
            ("cuda.matmul", backends.cuda.matmul, "fp32_precision allow_fp16_reduced_precision_reduction"),
            ("cuda.matmul", backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
            ("opt_einsum", backends.opt_einsum, "enabled"),
        )
        for name in names.split()
    },
}


def present() -> dict[str, Any]:
    settings = {}
    for name, (get, _) in _SETTINGS.items():
        # An older torch lacks some, and a newer one refuses to answer in the old terms once the new were used.
        with suppress(AttributeError, RuntimeError):
            settings[name] = get()
    return settings


def apply(settings: Mapping[str, Any]) -> None:
    own = present()
    for name, (_, put) in _SETTINGS.items():
        if name in settings and own.get(name, settings[name]) != settings[name]:
            put(settings[name])
            own = present()  # one may set others


@contextmanager
def applied(settings: Mapping[str, Any]) -> Iterator[None]:
    """Autocast keeps no cast weights meanwhile, since an update would leave them stale."""
    before, cached = present(), torch.is_autocast_cache_enabled()
    try:
        apply(settings)
        torch.set_autocast_cache_enabled(cached and not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))))
        torch.clear_autocast_cache()
        yield
    finally:
        apply(before)
        torch.set_autocast_cache_enabled(cached)


class CallersSettings:
    """Unpickling this gives a rank the settings of the process that pickled it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return apply, (present(),)
