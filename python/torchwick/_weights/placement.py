"""Gets a model that is in memory onto the device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

from torchwick import _device
from torchwick._extension import native
from torchwick._weights import fitting, quantizing, spreading
from torchwick._weights.structure import without_peft

# For each parameter, what makes its tensor, if that is to be quantised, in host memory, or on one of several devices.
_Pending = dict[torch.nn.Parameter, Callable[[torch.Tensor], torch.Tensor]]


def _block_types(model: Any, block_type: str | None) -> dict[str, str]:
    """For those that are not yet quantised."""
    types = {}
    for name, wanted in quantizing.block_types(model, block_type).items() if block_type else ():
        present = native.block_format(model.get_parameter(name))
        if present not in (None, wanted):
            raise ValueError(f"{name} is already quantised, as {present}")
        if present is None:
            types[name] = wanted
    return types


def _placed(model: Any, name: str, block_type: str | None, place: fitting.Place, values: torch.Tensor) -> torch.Tensor:
    with _device.device(place.device):
        return quantizing.place(model, name, block_type, values, in_host=place.in_host)


def _pending(model: Any, block_type: str | None, room: fitting.Room) -> _Pending:
    types, parameters = _block_types(model, block_type), dict(model.named_parameters())
    in_host = {name for name, each in parameters.items() if native.is_in_host_memory(each)}
    chosen: dict[str, fitting.Place] = {}
    if room.max_memory is not None or any(each.device.type != "webgpu" for each in parameters.values()):
        sizes = {name: size for name, size in fitting.sizes_of(model, types).items() if name not in in_host}
        chosen = fitting.places_for(model, sizes, room, is_loaded=model.device.type == "cpu")
    pending: _Pending = {}
    for name, parameter in parameters.items():
        place = chosen.get(name, fitting.Place(room.devices[0], in_host=False))
        is_here = parameter.device.type == "webgpu"
        if name in types or place.in_host or (not is_here and len(room.devices) > 1):
            # What is on a device stays with it.
            place = fitting.Place(parameter.device.index if is_here else place.device, place.in_host or name in in_host)
            block_type = types.get(name) or native.block_format(parameter)
            pending[parameter] = functools.partial(_placed, model, name, block_type, place)
    return pending


def _turn_experts(model: Any) -> None:
    """Some experts are stored as (inputs, outputs). They keep that shape, and get the memory order of the others."""
    for name, parameter in model.named_parameters():
        if quantizing.is_transposed(model, name) and not parameter.mT.is_contiguous():
            parameter.data = parameter.data.mT.contiguous().mT


def _move(model: Any, pending: _Pending, devices: tuple[int, ...]) -> None:
    tensors = [*model.parameters(), *model.buffers()]
    # What is only moved can be moved back, but rounding cannot be undone.
    home, originals = tensors[0].device, {}
    try:
        for parameter, place in pending.items():
            original, parameter.data = parameter.data, place(parameter.data)
            if native.block_format(parameter) != native.block_format(original):
                originals[parameter] = original
        if len(devices) > 1 or any(tensor.device.type != "webgpu" for tensor in tensors):
            spreading.settle(model, devices)
    except BaseException as error:
        for parameter, original in originals.items():
            parameter.data = original
        if home.type != "webgpu":
            model.to(home)
        if not isinstance(error, torch.OutOfMemoryError):
            raise
        size = sum(tensor.nbytes for tensor in tensors) / 2**30
        raise torch.OutOfMemoryError(f"the model's {size:.1f} GiB do not fit on the device: {error}") from None
    for parameter in originals:
        parameter.requires_grad_(False)


def generating_model(model: Any, caller: str) -> Any:
    inner = without_peft(model)
    if not isinstance(inner, transformers.GenerationMixin) or not isinstance(model, torch.nn.Module):
        raise TypeError(f"{caller} takes a transformers model that can generate, not a {type(inner).__name__}")
    return inner


def optimize(model: Any, quantize: str | None = None, room: fitting.Room | None = None) -> None:
    inner = generating_model(model, "optimize")
    # Loading may have swapped in kernels for the device that the model is on now.
    if getattr(inner, "use_kernels", False) and hasattr(inner, "reset_kernels"):
        inner.reset_kernels()
    room = room or fitting.room_for(None)
    _move(model, _pending(inner, quantizing.block_type_named(quantize), room), room.devices)
    fitting.remember(inner, room)
    _turn_experts(inner)
    # `_patches/transformers.py` looks for this. It is saved with the model.
    vars(inner)["_torchwick_optimized"] = True
