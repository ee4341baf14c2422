"""`torch.amp` for this device, under the names of `torch.cuda.amp`."""

import functools

import torch

custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="webgpu")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="webgpu")
GradScaler = functools.partial(torch.amp.GradScaler, "webgpu")


def autocast(enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> torch.autocast:
    return torch.autocast("webgpu", dtype, enabled, cache_enabled)
