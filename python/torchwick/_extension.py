"""Loads the C++ core, and the extension that joins it to the installed torch."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from _torchwick_startup.extension import core

_NAME = "torchwick._C"
# Beside the core: an editable install keeps what was built apart from this file.
_BINDINGS = Path(core.__file__).parents[1] / "torchwick" / "_bindings"


def _load_binding() -> ModuleType:
    installed = ".".join(torch.__version__.split(".")[:2])
    spec = PathFinder.find_spec(_NAME, [str(_BINDINGS / installed)])
    if spec is None or spec.loader is None:
        built_for = ", ".join(sorted(each.name for each in _BINDINGS.iterdir()))
        dawn = " wgpudawn==0.32.0.4" if sys.version_info >= (3, 11) else ""
        raise ImportError(
            f"torchwick was built for torch {built_for}, but torch {installed} is installed. Rebuild it from its "
            f"source folder: pip install scikit-build-core wgpu==0.32.0{dawn} && "
            "pip install --no-build-isolation --force-reinstall --no-deps ."
        )
    module = sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from torchwick import _C as native
else:
    native = _load_binding()

core.OutOfMemoryError = torch.OutOfMemoryError

__all__ = ["core", "native"]
