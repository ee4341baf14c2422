"""Gets a model that is in memory onto the device."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from torchwick import _device
from torchwick._extension import native
from torchwick._weights import fitting, quantizing, spreading
from torchwick._weights.structure import without_peft

# For each parameter, what makes its tensor, if that is to be quantised, in host memory, or on one of several devices.
_Pending = dict[torch.nn.Parameter, Callable[[torch.Tensor], torch.Tensor]]


def _block_types(model: Any, wanted: Mapping[torch.nn.Parameter, str]) -> dict[str, str]:
    """By name, for those that are not yet quantised."""
    types = {}
    for name, parameter in model.named_parameters():
        present = native.block_format(parameter)
        if parameter in wanted and present not in (None, wanted[parameter]):
            raise ValueError(f"{name} is already quantised, as {present}")
        if parameter in wanted and present is None:
            types[name] = wanted[parameter]
    return types


def _placed(model: Any, name: str, block_type: str | None, place: fitting.Place, values: torch.Tensor) -> torch.Tensor:
    with _device.device(place.device):
        return quantizing.place(model, name, block_type, values, in_host=place.in_host)


def _pending(model: Any, wanted: Mapping[torch.nn.Parameter, str], budget: fitting.MemoryBudget) -> _Pending:
    types, parameters = _block_types(model, wanted), dict(model.named_parameters())
    in_host = {name for name, each in parameters.items() if native.is_in_host_memory(each)}
    chosen: dict[str, fitting.Place] = {}
    if budget.max_memory is not None or any(each.device.type != "webgpu" for each in parameters.values()):
        here = {name for name, each in parameters.items() if each.device.type == "webgpu"}
        # Without a limit, the budget is the memory that is free, so what is here has been counted already.
        settled = here if budget.max_memory is None else in_host
        sizes = {name: size for name, size in fitting.sizes_of(model, types).items() if name not in settled}
        chosen = fitting.places_for(model, sizes, budget, is_loaded=model.device.type == "cpu")
    pending: _Pending = {}
    for name, parameter in parameters.items():
        place = chosen.get(name, fitting.Place(budget.devices[0], in_host=False))
        is_here = parameter.device.type == "webgpu"
        if name in types or place.in_host or (not is_here and len(budget.devices) > 1):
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


def place(model: Any, wanted: Mapping[torch.nn.Parameter, str], budget: fitting.MemoryBudget) -> None:
    """`wanted` has the block types of the weights that are to be quantised."""
    inner = without_peft(model)
    # Loading may have swapped in kernels for the device that the model is on now.
    if getattr(inner, "use_kernels", False) and hasattr(inner, "reset_kernels"):
        inner.reset_kernels()
    _move(model, _pending(inner, wanted, budget), budget.devices)
    fitting.remember(inner, budget)
    _turn_experts(inner)
    # `_patches/transformers.py` looks for this. It is saved with the model.
    vars(inner)["_torchwick_optimized"] = True


def optimize(model: Any, quantize: str | None = None, budget: fitting.MemoryBudget | None = None) -> None:
    wanted = quantizing.wanted_types(generating_model(model, "optimize"), quantizing.block_type_named(quantize))
    place(model, wanted, budget or fitting.budget_for(None))
