"""Compiles a model a block at a time. Dynamo then traces equal blocks once, however deep the model is."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchwick._calls import route_calls
from torchwick._compiler import block_backend

# Dynamo's settings belong to a thread, and the public way to change them costs as much as calling a block.
_enter_settings = torch._dynamo.config._make_closure_patcher(
    # Equal blocks share a limit, and may differ in their settings, adapters and hooks.
    recompile_limit=128,
    # A hook that is added later must run.
    skip_nnmodule_hook_guards=False,
    # Code that Dynamo fails on runs eagerly, with a warning.
    suppress_errors=True,
    # A float that varied would be a tensor on the CPU.
    specialize_float=True,
)


def compiled(function: Callable[..., Any], backend: Any, **options: Any) -> Callable[..., Any]:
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


@functools.cache
def _compiled_call(kind: type, shapes: tuple[torch.Size, ...]) -> Callable[..., Any]:
    """For the blocks of one class whose weights have these shapes.

    Dynamo keeps what it has learned with a function's code. With one for all the stages of a UNet, it would take their
    sizes to vary, which is several times as slow to trace, and would try each stage's guards in turn.
    """
    code = _call.__code__.replace(co_name=f"{kind.__name__}_{_compiled_call.cache_info().currsize}")
    return compiled(types.FunctionType(code, globals()), block_backend)


class _CompiledCall:
    def __init__(self, block: nn.Module) -> None:
        kind: type = type(block)
        self._compiled = _compiled_call(kind, tuple(each.shape for each in block.parameters()))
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
