"""Compiles a decoder's layers, forward and backward, for the calls that train them."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from torchwick._hf import packing

# Older versions of transformers checkpoint around a layer's call, and newer ones inside its `forward`.
_CHECKPOINTS_IN_FORWARD = "__call__" not in vars(GradientCheckpointingLayer)
_uncompilable: set[tuple[type, ...]] = set()


def _apply(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@functools.cache
def _compiled_apply() -> Callable[..., Any]:
    """A model that never trains imports no compiler."""
    from torchwick._compiler.blocks import compiled

    # A checkpoint's two calls must run one graph. A new length would replace one with fixed shapes, and the pieces
    # around a graph break are shared with other layers, which replace them too.
    return compiled(_apply, dynamic=True, fullgraph=True)


def _kind_of(layer: nn.Module) -> tuple[type, ...]:
    return tuple(map(type, layer.modules()))


def _run(layer: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _kind_of(layer) in _uncompilable:
        return function(*args, **kwargs)
    apply, errors = _compiled_apply(), torch._dynamo.exc
    try:
        return apply(function, *args, **kwargs)
    except (errors.TorchDynamoException, errors.FailOnRecompileLimitHit) as error:
        reason = str(error).partition("\n")[0]
    # Nothing has run yet. If the fault is in the arguments, this raises it.
    result = function(*args, **kwargs)
    _uncompilable.add(_kind_of(layer))
    warnings.warn(f"{type(layer).__name__} trains eagerly, since it cannot be compiled whole: {reason}", stacklevel=1)
    return result


def _suits_compiling(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not layer.training or torch.compiler.is_compiling() or not args or args[0].device.type != "webgpu":
        return False
    # A cache would need a graph for each layer.
    has_cache = any(isinstance(each, Cache) for each in (*args, *kwargs.values()))
    # Those that collect outputs act only in the first of a checkpoint's calls, which must save the same tensors.
    has_hooks = any(each._forward_hooks or each._forward_pre_hooks for each in layer.modules())
    # Only eager layers check that they keep packed sequences apart.
    return not (has_cache or has_hooks or packing.is_packed(kwargs, args[0]))


def _call(reference: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _suits_compiling(layer := reference(), args, kwargs):
        return layer._call_impl(*args, **kwargs)
    if not (_CHECKPOINTS_IN_FORWARD and layer.gradient_checkpointing):
        return _run(layer, nn.Module._call_impl, layer, *args, **kwargs)
    # The checkpoint stays outside the graph, where it can offload what it saves.
    checkpoint = layer._gradient_checkpointing_func
    layer._gradient_checkpointing_func = lambda inner, *given: checkpoint(functools.partial(_run, layer, inner), *given)
    try:
        return layer._call_impl(*args, **kwargs)
    finally:
        layer._gradient_checkpointing_func = checkpoint


def compile_in_training(model: Any) -> None:
    for layer in model.get_decoder().modules():
        if isinstance(layer, GradientCheckpointingLayer) and layer._compiled_call_impl is None:
            # A cycle would keep the weights of a deleted model on the GPU.
            layer._compiled_call_impl = functools.partial(_call, weakref.ref(layer))
