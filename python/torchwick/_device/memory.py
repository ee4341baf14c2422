"""Memory figures, mostly through torch's own functions for any accelerator."""

from typing import Any

import torch
from torch.types import Device

from torchwick._device.devices import get_device_name, index_of
from torchwick._extension import core


def memory_stats(device: Device = None) -> dict[str, Any]:
    return dict(torch.accelerator.memory_stats(index_of(device)))


def memory_allocated(device: Device = None) -> int:
    """Each `generate()` asks for it, and torch would first gather all the other figures."""
    return core.allocated_memory(index_of(device))


def max_memory_allocated(device: Device = None) -> int:
    return torch.accelerator.max_memory_allocated(index_of(device))


def memory_reserved(device: Device = None) -> int:
    return torch.accelerator.memory_reserved(index_of(device))


def max_memory_reserved(device: Device = None) -> int:
    return torch.accelerator.max_memory_reserved(index_of(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free and the total bytes, within TORCHWICK_MEMORY_LIMIT."""
    return torch.accelerator.get_memory_info(index_of(device))


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    figures = (memory_allocated, max_memory_allocated, memory_reserved, max_memory_reserved)
    rows = [f"{figure.__name__:22}{figure(device) / 2**20:12,.1f} MiB" for figure in figures]
    return "\n".join([get_device_name(device), *rows])


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(index_of(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(index_of(device))


reset_max_memory_allocated = reset_peak_memory_stats


def empty_cache() -> None:
    torch.accelerator.empty_cache()


def ipc_collect() -> None:
    """Processes share no device memory, so there is none to collect."""
