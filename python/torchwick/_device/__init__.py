"""`torch.webgpu`, which follows `torch.cuda`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import OutOfMemoryError

from torchwick._device import amp, memory, random
from torchwick._device.devices import (
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_amp_supported_dtype,
    get_device_capability,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from torchwick._device.memory import (
    empty_cache,
    ipc_collect,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_peak_memory_stats,
)
from torchwick._device.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torchwick._device.streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    is_current_stream_capturing,
    set_stream,
    stream,
)
from torchwick._extension import core as _core
from torchwick._extension import native as _native

__all__ = [
    "Event",
    "OutOfMemoryError",
    "Stream",
    "StreamContext",
    "amp",
    "can_device_access_peer",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "random",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "reset_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stats",
    "stream",
    "synchronize",
]

StreamContext = stream


def stats() -> dict[str, int]:
    """What the process has done on all devices since the last `reset_stats()`."""
    return dict(_core.stats())


def reset_stats() -> None:
    _core.reset_stats()


# The rest is what torch itself looks up on a device's module.

# Checkpointing saves the generator only if this holds. Generators need no open device, so it always does.
_initialized = True
_get_generator = random.generator_of


def _is_in_bad_fork() -> bool:
    return bool(_native.is_forked())


def _lazy_call(callable: Callable[[], None], **_: Any) -> None:
    callable()


def __getattr__(name: str) -> tuple[torch.Generator, ...]:
    """Counting devices loads their drivers, so this one is made only when it is asked for."""
    if name != "default_generators":
        raise AttributeError(f"module 'torch.webgpu' has no attribute '{name}'")
    return tuple(map(random.generator_of, range(device_count())))
