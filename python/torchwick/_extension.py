"""Loads the C++ core, and the extension that joins it to torch, once that is known to match the installed one."""

from importlib.resources import files

import torch
from _torchwick_startup.extension import core


def _check_torch_version() -> None:
    built_for = (files("torchwick") / "built_for_torch.txt").read_text()
    installed = ".".join(torch.__version__.split(".")[:2])
    if installed != built_for:
        raise ImportError(
            f"torchwick was built for torch {built_for}, but torch {installed} is installed. Rebuild it from its "
            "source folder: pip install scikit-build-core wgpu==0.32.0 && "
            "pip install --no-build-isolation --force-reinstall --no-deps ."
        )


_check_torch_version()
from torchwick import _C as native  # noqa: E402

core.OutOfMemoryError = torch.OutOfMemoryError

__all__ = ["core", "native"]
