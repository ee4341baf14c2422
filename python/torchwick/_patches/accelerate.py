"""Accelerate knows GPUs by their numbers, and takes the device for any other kind of accelerator."""

from typing import Any

import torch

from torchwick import _device, _presence
from torchwick._patches.tools import around, patches


def is_the_only_gpu() -> bool:
    """Whether a program that says "the GPU", or gives a number, means the device."""
    return _presence.is_named() and not torch.cuda.is_available() and _device.is_available()


def default_gpu() -> torch.device | None:
    """For a library that would take CUDA unasked. A software adapter is slower than the CPU itself."""
    is_real = is_the_only_gpu() and _device.get_device_properties(_device.current_device()).kind != "software"
    return torch.device("webgpu", _device.current_device()) if is_real else None


@patches("accelerate.utils.modeling")
def _budget_the_devices_memory(modeling: Any) -> None:
    """`max_memory` may name the device. Without it, a real GPU is offered, and a software adapter is not."""

    @around(modeling, "get_max_memory")
    def get_max_memory(original: Any, max_memory: dict[Any, Any] | None = None) -> Any:
        if max_memory is not None:
            ours = [name for name in max_memory if str(name).startswith("webgpu")]
            if ours:
                _device.init()
            # In place, as Accelerate converts the sizes: transformers compares its argument with the result.
            max_memory.update({_device.devices.index_of(name): max_memory.pop(name) for name in ours})
            return original(max_memory)
        if not is_the_only_gpu():
            return original()
        gpus = [n for n in range(_device.device_count()) if _device.get_device_properties(n).kind != "software"]
        others = {name: size for name, size in original().items() if not isinstance(name, int)}
        return {number: _device.mem_get_info(number)[0] for number in gpus} | others
