"""Adjusts the few places where torch and transformers go by a fixed list of device names."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
import torch._tensor_str

from torchwick import _experts


class _AfterImport:
    """An import hook that lets a module load as usual, and then adjusts it."""

    def __init__(self, name: str, adjust: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._adjust = adjust
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_adjust(module: ModuleType) -> None:
                execute(module)
                self._adjust(module)

            spec.loader.exec_module = execute_and_adjust  # type: ignore[method-assign]
        return spec


def _after_import(name: str, adjust: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        adjust(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, adjust))


def _format_on_the_cpu() -> None:
    """torch formats numbers with float64 ops on the tensor's own device."""
    format_values: Any = torch._tensor_str._tensor_str

    @functools.wraps(format_values)
    def format_copy(tensor: torch.Tensor, indent: int) -> Any:
        return format_values(tensor.cpu() if tensor.device.type == "webgpu" else tensor, indent)

    torch._tensor_str._tensor_str = format_copy


def _invert_scale_on_the_cpu() -> None:
    """GradScaler inverts its scale in float64, on the scale's own device."""
    unscale = torch.amp.GradScaler.unscale_

    @functools.wraps(unscale)
    def unscale_by_copy(self: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
        scale = self._scale
        if scale is not None and scale.device.type == "webgpu":
            self._scale = scale.cpu()
        try:
            unscale(self, optimizer)
        finally:
            self._scale = scale

    torch.amp.GradScaler.unscale_ = unscale_by_copy  # type: ignore[method-assign]


def _skip_allocator_warmup(modeling_utils: Any) -> None:
    """from_pretrained allocates one tensor as large as the model, which no WebGPU buffer need hold."""
    warm_up = getattr(modeling_utils, "caching_allocator_warmup", None)
    if warm_up is None:
        return

    @functools.wraps(warm_up)
    def warm_up_others(model: Any, device_map: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        others = {name: device for name, device in device_map.items() if not str(device).startswith("webgpu")}
        return warm_up(model, others, *args, **kwargs)

    modeling_utils.caching_allocator_warmup = warm_up_others


def install() -> None:
    _format_on_the_cpu()
    _invert_scale_on_the_cpu()
    _after_import("transformers.modeling_utils", _skip_allocator_warmup)
    _after_import("transformers.integrations.moe", _experts.take_over_experts)
