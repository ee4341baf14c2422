"""Gets a model that is in memory onto the device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

from torchwick._extension import native
from torchwick._weights import quantizing

# For each parameter, what makes its quantised tensor.
_Pending = dict[torch.nn.Parameter, Callable[[torch.Tensor], torch.Tensor]]


def _to_quantize(model: Any, block_type: str | None) -> _Pending:
    pending: _Pending = {}
    for name, wanted in quantizing.block_types(model, block_type).items() if block_type else ():
        present = native.block_format(model.get_parameter(name))
        if present not in (None, wanted):
            raise ValueError(f"{name} is already quantised, as {present}")
        if present is None:
            pending[model.get_parameter(name)] = functools.partial(quantizing.quantize, model, name, wanted)
    return pending


def _turn_experts(model: Any) -> None:
    """Some experts are stored as (inputs, outputs). They keep that shape, and get the memory order of the others."""
    for name, parameter in model.named_parameters():
        if quantizing.is_transposed(model, name) and not parameter.mT.is_contiguous():
            parameter.data = parameter.data.mT.contiguous().mT


def _move(model: Any, pending: _Pending) -> None:
    tensors = [*model.parameters(), *model.buffers()]
    home, originals = tensors[0].device, {parameter: parameter.data for parameter in pending}
    try:
        for parameter, quantize in pending.items():
            parameter.data = quantize(parameter)
        if any(tensor.device.type != "webgpu" for tensor in tensors):
            model.to("webgpu")
    except BaseException as error:
        for parameter, original in originals.items():
            parameter.data = original
        model.to(home)
        if not isinstance(error, torch.OutOfMemoryError):
            raise
        size = sum(tensor.nbytes for tensor in tensors) / 2**30
        raise torch.OutOfMemoryError(f"the model's {size:.1f} GiB do not fit on the device: {error}") from None
    for parameter in pending:
        parameter.requires_grad_(False)


def generating_model(model: Any, caller: str) -> Any:
    """A PEFT model generates through the transformers model inside it."""
    inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    if not isinstance(inner, transformers.GenerationMixin) or not isinstance(model, torch.nn.Module):
        raise TypeError(f"{caller} takes a transformers model that can generate, not a {type(inner).__name__}")
    return inner


def optimize(model: Any, quantize: str | None = None) -> None:
    inner = generating_model(model, "optimize")
    # Loading may have swapped in kernels for the device that the model is on now.
    if getattr(inner, "use_kernels", False) and hasattr(inner, "reset_kernels"):
        inner.reset_kernels()
    _move(model, _to_quantize(inner, quantizing.block_type_named(quantize)))
    _turn_experts(inner)
    # `_patches/transformers.py` looks for this. It is saved with the model.
    vars(inner)["_torchwick_optimized"] = True
