"""Makes `webgpu` a torch device. Nothing here opens an adapter."""

import functools
import os
import sys

import torch
from _torchwick_startup.paths import cache_folder
from torch.utils import backend_registration

from torchwick import _device, _patches
from torchwick._extension import native
from torchwick._ops import decompositions, experts, linear_attention, recurrent


@functools.cache
def register() -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise ImportError(f"torch has room for one plug-in device, and '{taken}' has taken it")

    native.set_cache_folder(cache_folder())
    native.register_device()
    backend_registration.rename_privateuse1_backend("webgpu")
    torch._register_device_module("webgpu", _device)
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    decompositions.register()
    experts.register()
    linear_attention.register()
    recurrent.register()
    _patches.install()

    if sys.platform != "win32":
        os.register_at_fork(after_in_child=native.after_fork)
