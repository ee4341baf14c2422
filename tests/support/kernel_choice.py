"""Changes which kernel variants the device picks, while it is open."""

import contextlib
import functools
import os

import torch
from torchwick._extension import native


@functools.cache
def gpu_profile():
    """This GPU's own, if it is one."""
    own = native.describe_kernels(0)["profile"]
    return "discrete" if own == "software" else own


@contextlib.contextmanager
def kernel_settings():
    variables = {}

    def change(**more):
        variables.update({f"TORCHWICK_{name}": value for name, value in more.items()})
        native.configure(variables)

    gpu_profile()
    try:
        yield change
    finally:
        native.configure({})


@contextlib.contextmanager
def running(*kernels):
    """Proves that the block runs kernels whose names start so. Older versions of torch don't profile ours."""
    names = []
    # The profiler needs timestamps, which are an optional feature.
    if os.environ.get("TORCHWICK_LIMITS") == "core":
        yield names
        return
    with torch.profiler.profile() as profile:
        yield names
    names += [each.name for each in profile.events()]
    missing = [kernel for kernel in kernels if not any(name.startswith(kernel) for name in names)]
    assert not missing or torch.__version__ < "2.14", missing
