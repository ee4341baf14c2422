"""Changes how a module is called, through the place that `Module.compile` fills. Copies and pickles leave that out."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def route_calls(module: nn.Module, call: Callable[..., Any]) -> bool:
    """`call` gets the module and the arguments. The user's own `torch.compile`, of it or around it, goes first.

    Returns whether the place was free.
    """
    # A cycle would keep the weights of a deleted model on the GPU.
    reference: Any = weakref.ref(module)

    def routed(*args: Any, **kwargs: Any) -> Any:
        return (type(reference())._call_impl if torch.compiler.is_compiling() else call)(reference(), *args, **kwargs)

    if is_free := module._compiled_call_impl is None:
        module._compiled_call_impl = routed
    return is_free
