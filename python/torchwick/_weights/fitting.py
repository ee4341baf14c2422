"""Chooses each weight's GPU, and those that go into host memory for lack of room. Kernels read them there in place."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchwick import _device
from torchwick._extension import native
from torchwick._weights import empty, quantized, spreading
from torchwick._weights.structure import has_tower

# By default, the weights leave room for a cache of this many tokens, and room to work in.
_CACHED_TOKENS = 8192
# For the temporaries of the largest forward pass, and the sampler's logits.
WORKING_BYTES = 2**29
_MOST_ROUNDING = 2**16
# In the order in which they leave the GPU. A token reads little of the first two.
_KINDS = ("embeddings", "the vision tower", "experts", "other matrices")
# It is saved with the model.
_LIMIT = "_torchwick_max_memory"


Read = Callable[[], Tensor]


class Place(NamedTuple):
    device: int
    in_host: bool
    # Gives the tensor for the model. One rank of several keeps a part of what it reads, or reads nothing.
    keep: Callable[[Read], Tensor] = lambda read: read()


class MemoryBudget(NamedTuple):
    """What a model's weights may take."""

    # On each device. None is what is free, less room for the cache.
    max_memory: int | None
    devices: tuple[int, ...]
    # Chooses for a model without weights, in place of `max_memory`.
    places: Callable[[Any], dict[str, Place]] | None = None


def budget_for(max_memory: int | str | None, device_map: str | None = None) -> MemoryBudget:
    return MemoryBudget(bytes_in(max_memory), spreading.devices_for(device_map))


def remember(model: Any, budget: MemoryBudget) -> None:
    """For weights that are loaded later."""
    if budget.max_memory is not None:
        vars(model)[_LIMIT] = budget.max_memory


def budget_beside(model: Any) -> MemoryBudget:
    """What a loaded model has left on its first device."""
    left = vars(model).get(_LIMIT)
    if left is not None:
        tensors, sizes = empty.tensors_in(model), sizes_of(model, {})
        there = [name for name, each in tensors.items() if each.device == model.device]
        left = max(left - sum(sizes[name] for name in there if not native.is_in_host_memory(tensors[name])), 0)
    return MemoryBudget(left, (model.device.index,))


def bytes_in(max_memory: int | str | None) -> int | None:
    if isinstance(max_memory, str) and not max_memory.isdigit():
        from accelerate.utils import convert_file_size_to_int  # type: ignore[import-untyped]

        try:
            return int(convert_file_size_to_int(max_memory.strip()))
        except (ValueError, OverflowError):
            pass
    elif max_memory is None or (type(max_memory) in (int, str) and int(max_memory) >= 0):
        return None if max_memory is None else int(max_memory)
    raise ValueError(f'max_memory takes a number of bytes, or text such as "8GiB", not {max_memory!r}')


def _cache_bytes(model: Any) -> int:
    """Attention with one matrix for queries, keys and values is left to the working room."""
    keys = [each for name, each in model.named_parameters() if name.endswith(("k_proj.weight", "v_proj.weight"))]
    return sum(len(each) * each.itemsize for each in keys) * _CACHED_TOKENS


def _limit(model: Any, budget: MemoryBudget, device: int) -> int:
    if budget.max_memory is not None:
        return budget.max_memory
    try:
        free = _device.mem_get_info(device)[0] + _device.memory_reserved(device) - _device.memory_allocated(device)
    except RuntimeError:
        # The driver does not say.
        return sys.maxsize
    return free - min(_cache_bytes(model) // len(budget.devices) + WORKING_BYTES, free // 4)


def sizes_of(model: Any, block_types: Mapping[str, str]) -> dict[str, int]:
    """The most that each weight will take on the device, where a buffer is a little larger than its tensor."""

    def size_of(name: str, tensor: Tensor) -> int:
        block_type = block_types.get(name)
        size = quantized.FORMATS[block_type].bytes_for(tensor.numel()) if block_type else quantized.stored_bytes(tensor)
        return size + min(max(size // 4, 512), _MOST_ROUNDING)

    return {name: size_of(name, tensor) for name, tensor in empty.tensors_in(model).items()}


def fits_one_device(model: Any, sizes: Mapping[str, int], budget: MemoryBudget) -> bool:
    return sum(sizes.values()) <= _limit(model, budget, budget.devices[0])


def _kinds_of(model: Any) -> dict[str, str]:
    """For those weights that may leave."""
    output, kinds = model.get_output_embeddings().weight, {}
    tables = {each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)} - {output}
    text = {output, *(model.get_decoder() if has_tower(model) else model).parameters()}
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            is_kind = parameter in tables, parameter not in text, ".experts." in name, True
            kinds[name] = _KINDS[is_kind.index(True)]
    return kinds


def _readable(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _check_host(size: int) -> None:
    import psutil  # type: ignore[import-untyped]

    if size > (available := psutil.virtual_memory().available):
        raise torch.OutOfMemoryError(
            f"out of memory: {_readable(size)} of weights would have to go into host memory, of which "
            f"{_readable(available)} are free; use a smaller quantisation, or close other programs"
        )


def _leaving(model: Any, sizes: Mapping[str, int], limit: int) -> dict[str, str]:
    """Those of one device's weights that go into host memory, with their kinds."""
    excess, chosen = sum(sizes.values()) - limit, {}
    kinds = _kinds_of(model) if excess > 0 else {}
    for name in sorted((each for each in kinds if each in sizes), key=lambda name: _KINDS.index(kinds[name])):
        if excess > 0:
            chosen[name], excess = kinds[name], excess - sizes[name]
    return chosen


def _report(
    sizes: Mapping[str, int], places: Mapping[str, Place], leaving: Mapping[str, str], budget: MemoryBudget
) -> None:
    def size_on(device: int) -> str:
        return _readable(sum(size for name, size in sizes.items() if places[name] == Place(device, in_host=False)))

    home, *others = budget.devices
    line = f"torchwick: {size_on(home)} of weights go on {f'webgpu:{home}' if others else 'the GPU'}"
    line += "".join(f", {size_on(device)} on webgpu:{device}" for device in others)
    moved = {kind: sum(sizes[name] for name in leaving if leaving[name] == kind) for kind in _KINDS}
    parts = ", ".join(f"{_readable(size)} of {kind}" for kind, size in moved.items() if size)
    print(line + (f", and into host memory {parts}" if parts else ""), file=sys.stderr)


def places_for(model: Any, sizes: Mapping[str, int], budget: MemoryBudget, is_loaded: bool = False) -> dict[str, Place]:
    """Says what goes where. A model that `is_loaded` gives back the host memory that it takes."""
    if budget.places is not None:
        return budget.places(model)
    limits = {device: _limit(model, budget, device) for device in budget.devices}
    devices, leaving = spreading.share_out(model, sizes, limits), dict[str, str]()
    for device, limit in limits.items():
        leaving |= _leaving(model, {name: size for name, size in sizes.items() if devices[name] == device}, limit)
    if leaving and not is_loaded:
        _check_host(sum(sizes[name] for name in leaving))
    places = {name: Place(device, name in leaving) for name, device in devices.items()}
    if leaving or len(limits) > 1:
        _report(sizes, places, leaving, budget)
    return places
