"""Compiles a model a block at a time. Dynamo then traces equal blocks once, however deep the model is."""

from typing import Any

import torch
from torch import nn

from torchwick._compiler import webgpu_backend

# Dynamo's settings belong to a thread, and the public way to change them costs as much as calling a block.
_enter_settings = torch._dynamo.config._make_closure_patcher(
    # Blocks of one class share a limit, and a UNet has a dozen shapes of them.
    recompile_limit=128,
    # A hook that is added later must run.
    skip_nnmodule_hook_guards=False,
    # Code that Dynamo fails on runs eagerly, with a warning.
    suppress_errors=True,
)


class _CompiledCall:
    """Takes the place that `Module.compile` fills, which copies and pickles leave out."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._compiled = torch.compile(block._call_impl, backend=webgpu_backend)
        self._weight = next(block.parameters(), None)
        # Known once it has been given a list.
        self._changes_lists: bool | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_elsewhere = self._weight is not None and self._weight.device.type != "webgpu"
        if torch.compiler.is_compiling() or is_elsewhere or self._changes_lists:
            return self._block._call_impl(*args, **kwargs)
        if self._changes_lists is None and (lists := [x for x in (*args, *kwargs.values()) if type(x) is list]):
            return self._watching(lists, args, kwargs)
        restore_settings = _enter_settings()
        try:
            return self._compiled(*args, **kwargs)
        finally:
            restore_settings()

    def _watching(self, lists: list[list[Any]], args: Any, kwargs: dict[str, Any]) -> Any:
        """A video's autoencoder keeps its past frames in a list. Dynamo would compile again for each place in that."""
        before = [list(each) for each in lists]
        result = self._block._call_impl(*args, **kwargs)
        self._changes_lists = any([*map(id, now)] != [*map(id, then)] for now, then in zip(lists, before, strict=True))
        return result


def compile_each(blocks: list[nn.Module]) -> None:
    for block in blocks:
        if block._compiled_call_impl is None:
            block._compiled_call_impl = _CompiledCall(block)
