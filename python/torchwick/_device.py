"""`torch.webgpu`, which follows `torch.cuda`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.types import Device

from torchwick._extension import native as _native

__all__ = [
    "current_device",
    "current_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
    "reset_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "stats",
    "synchronize",
]


@dataclass(frozen=True)
class _Properties:
    name: str
    vendor: str
    driver: str
    backend: str
    kind: str
    features: tuple[str, ...]
    max_buffer_bytes: int
    max_binding_bytes: int
    max_storage_buffers: int
    max_workgroup_bytes: int


def _index(device: Device) -> int:
    if device is not None and not isinstance(device, int):
        named = torch.device(device)
        if named.type != "webgpu":
            raise ValueError(f"Expected a webgpu device, but got: {named}")
        device = named.index
    if device is None or device < 0:
        return current_device()
    if device > 0:
        _native.check_device_index(device)
    return device


def _generator(device: Device = None) -> torch.Generator:
    generator: torch.Generator = _native.default_generator(_index(device))
    return generator


def _is_in_bad_fork() -> bool:
    return bool(_native.is_forked())


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    """Whether a device has been opened."""
    return bool(_native.is_initialized())


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def device_count() -> int:
    return int(_native.device_count())


def current_device() -> int:
    return int(_native.current_device())


def set_device(device: Device) -> None:
    _native.set_device(_index(device))


class device:
    """A context in which another device is the current one."""

    def __init__(self, device: Device) -> None:
        self._index = _index(device)

    def __enter__(self) -> None:
        self._previous = current_device()
        set_device(self._index)

    def __exit__(self, *exception: object) -> None:
        set_device(self._previous)


def get_device_properties(device: Device = None) -> _Properties:
    return _Properties(**_native.device_adapters()[_index(device)])


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def current_stream(device: Device = None) -> torch.Stream:
    """The device's only stream."""
    return torch.Stream(torch.device("webgpu", _index(device)))


def synchronize(device: Device = None) -> None:
    """Waits for all work, and raises any error that a kernel found in its data."""
    _native.synchronize(_index(device))


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    _native.seed_default_generators(int(seed) % 2**64)


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    _generator(device).set_state(new_state)


def memory_stats(device: Device = None) -> dict[str, Any]:
    return dict(torch.accelerator.memory_stats(_index(device)))


def memory_allocated(device: Device = None) -> int:
    return torch.accelerator.memory_allocated(_index(device))


def max_memory_allocated(device: Device = None) -> int:
    return torch.accelerator.max_memory_allocated(_index(device))


def memory_reserved(device: Device = None) -> int:
    return torch.accelerator.memory_reserved(_index(device))


def max_memory_reserved(device: Device = None) -> int:
    return torch.accelerator.max_memory_reserved(_index(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(_index(device))


def empty_cache() -> None:
    torch.accelerator.empty_cache()


def stats() -> dict[str, int]:
    """What the process has done on all devices since the last `reset_stats()`."""
    return dict(_native.stats())


def reset_stats() -> None:
    _native.reset_stats()
