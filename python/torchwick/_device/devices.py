"""Listing, choosing and opening devices."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.types import Device

from torchwick import _presence
from torchwick._extension import core, native


@dataclass(frozen=True)
class Properties:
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
    index: int = 0
    # CUDA's compute capability. Scripts test it before they use CUDA's own kernels, of which there are none.
    major = 0
    minor = 0

    @property
    def total_memory(self) -> int:
        return torch.accelerator.get_memory_info(self.index)[1]


def index_of(device: Device) -> int:
    if device is not None and not isinstance(device, int):
        named = torch.device(device)
        if named.type != "webgpu":
            raise ValueError(f"Expected a webgpu device, but got: {named}")
        device = named.index
    if device is None or device < 0:
        return current_device()
    if device > 0:
        native.check_device_index(device)
    return device


def is_available() -> bool:
    return not _presence.is_hidden_from_caller() and device_count() > 0


def init() -> None:
    """Opens the current device, which its first tensor would do anyway."""
    native.open_device(current_device())


def is_initialized() -> bool:
    """Whether a device has been opened."""
    return bool(native.is_initialized())


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def device_count() -> int:
    return int(native.device_count())


def current_device() -> int:
    return int(native.current_device())


def set_device(device: Device) -> None:
    native.set_device(index_of(device))


class device:
    """A context in which another device is the current one."""

    def __init__(self, device: Device) -> None:
        self._index = index_of(device)

    def __enter__(self) -> None:
        self._previous = current_device()
        set_device(self._index)

    def __exit__(self, *exception: object) -> None:
        set_device(self._previous)


class device_of(device):
    """The same for a tensor's or a storage's device, if that is a webgpu one."""

    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == "webgpu" else None)


def get_device_properties(device: Device = None) -> Properties:
    index = index_of(device)
    return Properties(**core.device_adapters()[index], index=index)


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def get_device_capability(device: Device = None) -> tuple[int, int]:
    properties = get_device_properties(device)
    return properties.major, properties.minor


def can_device_access_peer(device: Device, peer_device: Device) -> bool:
    """Copies between devices go through the host."""
    return False


def synchronize(device: Device = None) -> None:
    """Waits for all work, and raises any error that a kernel found in its data."""
    native.synchronize(index_of(device))
