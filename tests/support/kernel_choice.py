"""Changes which kernel variants the device picks, while it is open."""

import contextlib
import functools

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
