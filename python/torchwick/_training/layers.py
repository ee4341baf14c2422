"""Compiles a decoder's layers, forward and backward, for the calls that train them."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from torchwick._calls import route_calls
from torchwick._hf import packing
from torchwick._training import checkpoints

_Function = Callable[..., Any]

# Older versions of transformers checkpoint around a layer's call, and newer ones inside its `forward`.
_CHECKPOINTS_IN_FORWARD = "__call__" not in vars(GradientCheckpointingLayer)
_uncompilable: set[tuple[type, ...]] = set()
# Those that drop out, among others.
_checkpointed_outside: set[tuple[type, ...]] = set()
_routed: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _apply(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@functools.cache
def _compiled_apply(is_checkpoint: bool) -> _Function:
    """A model that never trains imports no compiler."""
    from torchwick._compiler import blocks, checkpoint_backend, webgpu_backend

    # A checkpoint's two calls must run one graph. A new length would replace one with fixed shapes, and the pieces
    # around a graph break are shared with other layers, which replace them too.
    return blocks.compiled(
        _apply, checkpoint_backend if is_checkpoint else webgpu_backend, dynamic=True, fullgraph=True
    )


def _kind_of(layer: nn.Module) -> tuple[type, ...]:
    return tuple(map(type, layer.modules()))


def _compile_errors() -> tuple[type[Exception], ...]:
    """Nothing has run when one of these is raised."""
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit


def _run(layer: nn.Module, function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    if _uncompilable and _kind_of(layer) in _uncompilable:
        return function(*args, **kwargs)
    try:
        return _compiled_apply(is_checkpoint=False)(function, *args, **kwargs)
    except _compile_errors() as error:
        reason = str(error).partition("\n")[0]
    # If the fault is in the arguments, this raises it.
    result = function(*args, **kwargs)
    _uncompilable.add(_kind_of(layer))
    warnings.warn(f"{type(layer).__name__} trains eagerly, since it cannot be compiled whole: {reason}", stacklevel=1)
    return result


def _run_checkpointed(layer: nn.Module, checkpoint: Any, function: Any, /, *args: Any) -> Any:
    """`checkpoint` is transformers' function, and `function` has the layer's keywords."""
    if not _CHECKPOINTS_IN_FORWARD:
        function = functools.partial(nn.Module._call_impl, layer, **function.keywords)
    stays_outside = _checkpointed_outside and _kind_of(layer) in _checkpointed_outside
    if stays_outside or not checkpoints.can_move_into_graph(checkpoint):
        return checkpoint(functools.partial(_run, layer, function), *args)
    with contextlib.suppress(*_compile_errors()), checkpoints.saving_as(checkpoint, args[0]):
        return _compiled_apply(is_checkpoint=True)(function, *args)
    result = checkpoint(functools.partial(_run, layer, function), *args)
    _checkpointed_outside.add(_kind_of(layer))
    return result


def _has_hooks(module: Any) -> bool:
    """`Module.modules` would cost as much as the rest of a layer's call."""
    children = [each for each in module._modules.values() if each is not None]
    return bool(module._forward_hooks or module._forward_pre_hooks or any(map(_has_hooks, children)))


def _suits_compiling(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not layer.training or not args or args[0].device.type != "webgpu":
        return False
    # A cache would need a graph for each layer.
    has_cache = any(isinstance(each, Cache) for each in (*args, *kwargs.values()))
    # Those that collect outputs act only in the first of a checkpoint's calls, which must save the same tensors.
    has_hooks = _has_hooks(layer)
    # Only eager layers check that they keep packed sequences apart.
    return not (has_cache or has_hooks or packing.is_packed(kwargs, args[0]))


def _through_our_checkpoint(call: _Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    checkpoint = layer._gradient_checkpointing_func
    layer._gradient_checkpointing_func = functools.partial(_run_checkpointed, layer, checkpoint)
    try:
        return call(layer, *args, **kwargs)
    finally:
        layer._gradient_checkpointing_func = checkpoint


def _call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _suits_compiling(layer, args, kwargs):
        return layer._call_impl(*args, **kwargs)
    if _CHECKPOINTS_IN_FORWARD and layer.gradient_checkpointing:
        return _through_our_checkpoint(nn.Module._call_impl, layer, *args, **kwargs)
    return _run(layer, nn.Module._call_impl, layer, *args, **kwargs)


def call_with_checkpoint(call: _Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`call` is that of an older version of transformers, which reaches `_call` only inside its checkpoint."""
    is_ours = layer in _routed and _suits_compiling(layer, args, kwargs)
    return _through_our_checkpoint(call, layer, *args, **kwargs) if is_ours else call(layer, *args, **kwargs)


def compile_in_training(model: Any) -> None:
    for layer in model.get_decoder().modules():
        if isinstance(layer, GradientCheckpointingLayer) and route_calls(layer, _call):
            _routed.add(layer)
