"""A device runs all work in order, so every stream is its one stream, and waiting for another is free."""

import contextlib
from typing import Any

import torch
from torch.types import Device

from torchwick._device import devices


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **identity: Any) -> "Stream":
        index = devices.index_of(identity.get("device_index", device))
        return super().__new__(cls, torch.device("webgpu", index), priority=priority)


class _AnyEventOfOurs(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return type(instance) is torch.Event and instance.device.type == "webgpu"


class Event(torch.Event, metaclass=_AnyEventOfOurs):
    """It makes a plain `torch.Event`, since torch's methods take no subclass of that."""

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Any:
        if interprocess:
            raise NotImplementedError("a webgpu event cannot be shared between processes")
        return torch.Event("webgpu", enable_timing=enable_timing, blocking=blocking)


def current_stream(device: Device = None) -> Stream:
    return Stream(device)


default_stream = current_stream


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        devices.set_device(stream.device)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if stream is None else devices.device(stream.device)


def is_current_stream_capturing() -> bool:
    return False
