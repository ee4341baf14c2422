"""Changes to torch. Those to `torch.distributed` have a file of their own."""

from collections.abc import Sequence
from typing import Any

import torch

from torchwick import _device, _presence
from torchwick._extension import native
from torchwick._graphs import device_types
from torchwick._patches.tools import around, patches


@patches("torch._C")
def _hide_the_accelerator_until_it_is_named(bindings: Any) -> None:
    """See `_presence.py`. All of torch's Python code asks one of these two."""

    @around(bindings, "_accelerator_getAccelerator")
    def accelerator_or_none(original: Any) -> Any:
        return None if _presence.is_hidden_from_caller() else original()

    @around(bindings, "_get_accelerator")
    def accelerator_or_cpu(original: Any, *args: Any, **kwargs: Any) -> Any:
        return torch.device("cpu") if _presence.is_hidden_from_caller() else original(*args, **kwargs)


@patches("torch.autograd")
def _profile_the_device_only_once_it_is_named(autograd: Any) -> None:
    @around(autograd, "_supported_activities")
    def activities(original: Any) -> Any:
        return original() - (set() if _presence.is_named() else {autograd.ProfilerActivity.PrivateUse1})


@patches("torch.autograd.graph")
def _run_backward_passes_on_the_calling_thread(graph: Any) -> None:
    """Autograd starts its devices' threads only in the first backward pass, which may come before ours is opened."""

    @around(graph, "_engine_run_backward")
    def run_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        if not native.is_initialized():
            return original(*args, **kwargs)
        with torch.autograd.set_multithreading_enabled(False):
            return original(*args, **kwargs)


@patches("torch._tensor_str")
def _format_on_the_cpu(formatting: Any) -> None:
    """torch formats numbers with float64 ops on the tensor's own device."""

    @around(formatting, "_tensor_str")
    def format_copy(original: Any, tensor: torch.Tensor, indent: int) -> Any:
        return original(tensor.cpu() if tensor.device.type == "webgpu" else tensor, indent)


@patches("torch.amp")
def _invert_the_scale_on_the_cpu(amp: Any) -> None:
    """GradScaler inverts its scale in float64, on the scale's own device."""

    @around(amp.GradScaler, "unscale_")
    def unscale_by_copy(original: Any, scaler: Any, optimizer: torch.optim.Optimizer) -> None:
        scale = scaler._scale
        if scale is not None and scale.device.type == "webgpu":
            scaler._scale = scale.cpu()
        try:
            original(scaler, optimizer)
        finally:
            scaler._scale = scale


@patches("torch")
def _compile_device_graphs_with_our_back_end(torch: Any) -> None:
    """Inductor, the default back end, has no code generator for the device."""

    @around(torch._TorchCompileInductorWrapper, "__call__")
    def compile_graph(original: Any, wrapper: Any, graph: Any, inputs: Sequence[Any], **options: Any) -> Any:
        if "webgpu" not in device_types(graph, inputs):
            return original(wrapper, graph, inputs, **options)
        from torchwick._compiler import webgpu_backend

        return webgpu_backend(graph, inputs)


@patches("torch._dynamo.device_interface")
def _show_dynamo_the_devices_streams(interfaces: Any) -> None:
    """Dynamo keeps its own table of device modules, and fails on a stream or event of any other."""
    names: tuple[str, ...] = (
        "Event",
        "Stream",
        "device",
        "current_device",
        "set_device",
        "device_count",
        "is_available",
    )
    names += ("stream", "current_stream", "set_stream", "synchronize", "get_device_properties", "is_bf16_supported")
    members = {name: staticmethod(getattr(_device, name)) for name in names}
    interfaces.register_interface_for_device("webgpu", type("WebGpuInterface", (interfaces.DeviceInterface,), members))
