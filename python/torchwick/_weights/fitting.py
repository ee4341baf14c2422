"""Chooses each weight's GPU, and those that go into host memory for lack of room. Kernels read them there in place."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from _torchwick_startup import memory
from torch import Tensor

from torchwick import _device
from torchwick._extension import native
from torchwick._weights import diffusers, empty, quantized, spreading
from torchwick._weights.structure import Pipeline, can_generate, has_tower, is_causal_lm

# By default, the weights leave room for a cache of this many tokens, and room to work in.
_CACHED_TOKENS = 8192
# For the temporaries of the largest forward pass, and the sampler's logits.
WORKING_BYTES = 2**29
# The largest block of FLUX's autoencoder takes 2.25 GiB for a picture of 1024 x 1024 in 16 bits.
_PIPELINE_WORKING_BYTES = 11 * 2**28
_MOST_ROUNDING = 2**16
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
    return MemoryBudget(left, (model.device.index if model.device.type == "webgpu" else _device.current_device(),))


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


def reserve_for(model: Any, devices: int = 1) -> int:
    """What the weights leave free on each device, by default."""
    return (_cache_bytes(model) // devices if can_generate(model) else 0) + WORKING_BYTES


def _limit(model: Any, budget: MemoryBudget, device: int) -> int:
    if isinstance(model, Pipeline):
        return memory.limit_for(device, budget.max_memory, _PIPELINE_WORKING_BYTES, most_share=0.5)
    return memory.limit_for(device, budget.max_memory, reserve_for(model, len(budget.devices)))


def sizes_of(model: Any, block_types: Mapping[str, str]) -> dict[str, int]:
    """The most that each weight will take on the device, where a buffer is a little larger than its tensor."""

    def size_of(name: str, tensor: Tensor) -> int:
        block_type, count = block_types.get(name), math.prod(diffusers.shape_of(tensor))
        if block_type:
            size = quantized.FORMATS[block_type].bytes_for(count)
        else:
            size = count * torch.float32.itemsize if diffusers.is_packed(tensor) else quantized.stored_bytes(tensor)
        return size + min(max(size // 4, 512), _MOST_ROUNDING)

    return {name: size_of(name, tensor) for name, tensor in empty.tensors_in(model).items()}


def fits_one_device(model: Any, sizes: Mapping[str, int], budget: MemoryBudget) -> bool:
    return sum(sizes.values()) <= _limit(model, budget, budget.devices[0])


def _encoders_in(model: Any) -> set[Tensor]:
    """The weights of a pipeline's models from transformers, which read a prompt once for all of its steps."""
    parts = model.values() if isinstance(model, Pipeline) else ()
    return {weight for each in parts if hasattr(each, "get_input_embeddings") for weight in each.parameters()}


def kinds_of(model: Any) -> dict[str, str]:
    """For those weights that may leave."""
    output = {model.get_output_embeddings().weight} if can_generate(model) else set()
    tables = {each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)} - output
    text = {*output, *(model.get_decoder() if is_causal_lm(model) and has_tower(model) else model).parameters()}
    encoders, kinds = _encoders_in(model), {}
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            is_kind = parameter in tables, parameter not in text, parameter in encoders, ".experts." in name, True
            kinds[name] = memory.KINDS[is_kind.index(True)]
    return kinds


def places_for(model: Any, sizes: Mapping[str, int], budget: MemoryBudget, is_loaded: bool = False) -> dict[str, Place]:
    """Says what goes where. A model that `is_loaded` gives back the host memory that it takes."""
    if budget.places is not None:
        return budget.places(model)
    limits = {device: _limit(model, budget, device) for device in budget.devices}
    devices, leaving = spreading.share_out(model, sizes, limits), dict[str, str]()
    staying = {}
    for device, limit in limits.items():
        own = {name: size for name, size in sizes.items() if devices[name] == device}
        leaving |= memory.leaving(own, kinds_of(model) if sum(own.values()) > limit else {}, limit)
        staying[device] = sum(size for name, size in own.items() if name not in leaving)
    if leaving and not is_loaded:
        memory.check_host(sum(sizes[name] for name in leaving))
    if leaving or len(limits) > 1:
        memory.report(staying, sizes, leaving)
    return {name: Place(device, name in leaving) for name, device in devices.items()}
