"""Compiles a model a block at a time. Dynamo then traces equal blocks once, however deep the model is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchwick._calls import route_calls
from torchwick._compiler import webgpu_backend

# Dynamo's settings belong to a thread, and the public way to change them costs as much as calling a block.
_enter_settings = torch._dynamo.config._make_closure_patcher(
    # Blocks of one class share a limit, and a UNet has a dozen shapes of them.
    recompile_limit=128,
    # A hook that is added later must run.
    skip_nnmodule_hook_guards=False,
    # Code that Dynamo fails on runs eagerly, with a warning.
    suppress_errors=True,
    # A float that varied would be a tensor on the CPU.
    specialize_float=True,
)


def compiled(function: Callable[..., Any], backend: Any = webgpu_backend, **options: Any) -> Callable[..., Any]:
    """For code that the user has not asked to compile, and which must therefore work as it does eagerly."""
    run = torch.compile(function, backend=backend, **options)

    def run_with_settings(*args: Any, **kwargs: Any) -> Any:
        restore_settings = _enter_settings()
        try:
            return run(*args, **kwargs)
        finally:
            restore_settings()

    return run_with_settings


def _is_elsewhere(block: nn.Module) -> bool:
    weight = next(block.parameters(), None)
    return weight is not None and weight.device.type != "webgpu"


def _call(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return block._call_impl(*args, **kwargs)


class _CompiledCall:
    def __init__(self, block: nn.Module) -> None:
        # Dynamo starts at the first frame outside torch. Each class's own `forward` has a cache of its own.
        is_torchs = type(block).forward.__module__.startswith("torch.")
        self._compiled = compiled(_call if is_torchs else nn.Module._call_impl)
        # Known once it has been given a list.
        self._changes_lists: bool | None = None

    def __call__(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._changes_lists or _is_elsewhere(block):
            return _call(block, *args, **kwargs)
        if self._changes_lists is None and (lists := [x for x in (*args, *kwargs.values()) if type(x) is list]):
            # A video's autoencoder keeps its past frames in one. Dynamo would compile again for each place in that.
            before = [list(each) for each in lists]
            result = _call(block, *args, **kwargs)
            self._changes_lists = [[*map(id, each)] for each in lists] != [[*map(id, each)] for each in before]
            return result
        return self._compiled(block, *args, **kwargs)


def compile_each(blocks: list[nn.Module]) -> None:
    for block in blocks:
        route_calls(block, _CompiledCall(block))
