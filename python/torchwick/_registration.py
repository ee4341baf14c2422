"""Makes `webgpu` a torch device. Nothing here opens an adapter."""

import atexit
import contextlib
import functools
import os
import sys
from pathlib import Path

import torch
from torch.utils import backend_registration

from torchwick import _device, _patches
from torchwick._extension import native
from torchwick._library import find_libraries
from torchwick._ops import decompositions, experts, linear_attention


def _finish_work() -> None:
    """Drivers crash if they are unloaded with work in flight."""
    for index in range(native.device_count() if native.is_initialized() and not native.is_forked() else 0):
        with contextlib.suppress(RuntimeError, IndexError):
            native.synchronize(index)


@functools.cache
def register() -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise ImportError(f"torch has room for one plug-in device, and '{taken}' has taken it")

    native.set_library_files(*find_libraries())
    native.set_cache_folder(Path(torch.hub.get_dir()).parent / "torchwick")
    native.register_device()
    backend_registration.rename_privateuse1_backend("webgpu")
    torch._register_device_module("webgpu", _device)
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    decompositions.register()
    experts.register()
    linear_attention.register()
    _patches.install()

    atexit.register(_finish_work)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=native.after_fork)
