"""Changes to the `kernels` package, which wraps the functions that transformers marks as replaceable."""

import importlib
import inspect
from typing import Any

from torchwick._patches.tools import around, patches


@patches("kernels._internals.layer.layer")
def _unpickle_the_functions_that_we_stand_in_for(layers: Any) -> None:
    """It finds a wrapper's class through the name in a model's file, where our stand-in now is."""
    if "_rebuild_kernel_func" in vars(layers):

        @around(layers, "_rebuild_kernel_func")
        def rebuild(original: Any, module_name: str, func_name: str) -> Any:
            found = getattr(importlib.import_module(module_name), func_name)
            return type(found.__wrapped__)() if inspect.isfunction(found) else original(module_name, func_name)  # type: ignore[attr-defined]
