"""Gets a model that is in memory onto the device."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchwick import _device
from torchwick._extension import native
from torchwick._weights import diffusers, fitting, quantizing, recipes, spreading, tables
from torchwick._weights.structure import Pipeline, can_generate, is_autoencoder, is_causal_lm, models_in, without_peft

# For each parameter, what makes its tensor, if that is to be quantised, in host memory, or on one of several devices.
_Pending = dict[nn.Parameter, Callable[[Tensor], Tensor]]


def _block_types(model: Any, wanted: Mapping[nn.Parameter, str]) -> dict[str, str]:
    """By name, for those that are not yet our blocks."""
    types = {}
    for name, parameter in model.named_parameters():
        present = native.block_format(parameter)
        if parameter in wanted and present not in (None, wanted[parameter]):
            raise ValueError(f"{name} is already quantised, as {present}")
        if parameter in wanted and present is None:
            types[name] = wanted[parameter]
        elif diffusers.is_packed(parameter) and (own := diffusers.block_type_of(parameter)):
            types[name] = own
    return types


def _placed(model: Any, name: str, block_type: str | None, place: fitting.Place, values: Tensor) -> Tensor:
    with _device.device(place.device):
        return quantizing.place(model, name, block_type, values, in_host=place.in_host)


def _dtypes_of_packed(model: Any) -> dict[nn.Parameter, torch.dtype]:
    """A model that is all FP8 takes the dtype of its pipeline's others."""
    plain = [each.dtype for each in model.parameters() if each.is_floating_point() and not diffusers.is_packed(each)]
    dtypes: dict[nn.Parameter, torch.dtype] = {}
    for each in models_in(model):
        if packed := list(filter(diffusers.is_packed, each.parameters())):
            dtypes |= dict.fromkeys(packed, diffusers.compute_dtype(each) or next(iter(plain), torch.bfloat16))
    return dtypes


def _pending(model: Any, wanted: Mapping[nn.Parameter, str], budget: fitting.MemoryBudget) -> _Pending:
    types, parameters = _block_types(model, wanted), dict(model.named_parameters())
    in_host = {name for name, each in parameters.items() if native.is_in_host_memory(each)}
    chosen: dict[str, fitting.Place] = {}
    if budget.max_memory is not None or any(each.device.type != "webgpu" for each in parameters.values()):
        here = {name for name, each in parameters.items() if each.device.type == "webgpu"}
        # Without a limit, the budget is the memory that is free, so what is here has been counted already.
        settled = here if budget.max_memory is None else in_host
        sizes = {name: size for name, size in fitting.sizes_of(model, types).items() if name not in settled}
        chosen = fitting.places_for(model, sizes, budget, is_loaded=any(each.is_cpu for each in parameters.values()))
    pending: _Pending = {}
    packed = _dtypes_of_packed(model)
    for name, parameter in parameters.items():
        place = chosen.get(name, fitting.Place(budget.devices[0], in_host=False))
        is_here = parameter.device.type == "webgpu"
        if parameter in packed:
            pending[parameter] = functools.partial(diffusers.unpacked, dtype=packed[parameter], in_host=place.in_host)
        elif name in types or place.in_host or (not is_here and len(budget.devices) > 1):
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
    home, originals = next((each.device for each in tensors), None), {}
    classes = {parameter: type(parameter) for parameter in pending if diffusers.is_packed(parameter)}
    try:
        for parameter, place in pending.items():
            placed = place(parameter)
            if parameter in classes:
                parameter.__class__ = nn.Parameter
            original, parameter.data = parameter.data, placed
            if native.block_format(parameter) != native.block_format(original) or parameter in classes:
                originals[parameter] = original
        if len(devices) > 1 or any(tensor.device.type != "webgpu" for tensor in tensors):
            spreading.settle(model, devices)
    except BaseException as error:
        for parameter, original in originals.items():
            parameter.data, parameter.__class__ = original, classes.get(parameter, type(parameter))
        if home and home.type != "webgpu":
            model.to(home)
        if not isinstance(error, torch.OutOfMemoryError):
            raise
        size = sum(tensor.nbytes for tensor in tensors) / 2**30
        raise torch.OutOfMemoryError(f"the model's {size:.1f} GiB do not fit on the device: {error}") from None
    for parameter in originals:
        parameter.requires_grad_(False)
    if classes:
        diffusers.stop_expanding(model)


@contextlib.contextmanager
def _leaving_tables(model: Any) -> Iterator[None]:
    embeddings = {path: each for path, each in tables.large_tables(model).items() if each.weight.is_cpu}
    try:
        for path, each in embeddings.items():
            tables.keep_on_host(model, path, tables.Rows({"weight": each.weight.detach()}))
        yield
    except BaseException:
        for path, each in embeddings.items():
            model.set_submodule(path, each)
        raise


def generating_model(model: Any, caller: str) -> Any:
    inner = without_peft(model)
    if not is_causal_lm(inner) or not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes a transformers causal LM, not a {type(inner).__name__}")
    return inner


def place(model: Any, wanted: Mapping[nn.Parameter, str], budget: fitting.MemoryBudget) -> None:
    """`wanted` has the block types of the weights that are to be quantised."""
    inner = without_peft(model)
    for each in models_in(inner):
        # Loading may have swapped in kernels for the device that the model is on now.
        if getattr(each, "use_kernels", False) and hasattr(each, "reset_kernels"):
            each.reset_kernels()  # type: ignore[operator]
    with _leaving_tables(inner):
        _move(model, _pending(inner, wanted, budget), budget.devices)
    for each in filter(can_generate, models_in(inner)):
        fitting.remember(each, budget)
        _turn_experts(each)
        # `_patches/transformers.py` looks for this. It is saved with the model.
        vars(each)["_torchwick_optimized"] = True


def _takes_quantize(part: nn.Module) -> bool:
    """Of a pipeline's models. An autoencoder is small, and its faults show in the picture."""
    is_quantized = any(diffusers.is_packed(each) or native.block_format(each) for each in part.parameters())
    return not is_quantized and not is_autoencoder(part)


def optimize(model: Any, quantize: str | None = None, budget: fitting.MemoryBudget | None = None) -> None:
    block_type, inner = quantizing.block_type_named(quantize), without_peft(model)
    if not can_generate(inner):
        diffusers.check_not_offloaded(inner)
    parts = list(filter(_takes_quantize, inner.values())) if isinstance(inner, Pipeline) else [inner]
    wanted = {weight: own for part in parts for weight, own in quantizing.wanted_types(part, block_type).items()}
    if any(map(diffusers.is_packed, wanted)):
        raise ValueError("the model is already quantised, so it takes no `quantize`")
    has_blocks = any(map(native.block_format, inner.parameters()))
    place(model, wanted, budget or fitting.budget_for(None))
    if can_generate(inner) and not has_blocks:
        recipes.note(inner, recipes.Recipe(quantize=quantize))
