"""Chooses the weights that go into host memory when the GPU has no room for all. Kernels read them there in place."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchwick import _device
from torchwick._weights import empty, quantized
from torchwick._weights.structure import has_tower

# By default, the weights leave room for a cache of this many tokens, and for a prompt's temporaries.
_CACHED_TOKENS = 8192
_WORKING_BYTES = 2**29
_MOST_ROUNDING = 2**16
# In the order in which they leave the GPU. A token reads little of the first two.
_KINDS = ("embeddings", "the vision tower", "experts", "other matrices")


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


def _usual_budget(model: Any) -> int:
    try:
        free = _device.mem_get_info()[0] + _device.memory_reserved() - _device.memory_allocated()
    except RuntimeError:
        # The driver does not say.
        return sys.maxsize
    return free - min(_cache_bytes(model) + _WORKING_BYTES, free // 4)


def sizes_of(model: Any, block_types: Mapping[str, str]) -> dict[str, int]:
    """The most that each weight will take on the device, where a buffer is a little larger than its tensor."""

    def size_of(name: str, tensor: Tensor) -> int:
        block_type = block_types.get(name)
        size = quantized.FORMATS[block_type].bytes_for(tensor.numel()) if block_type else quantized.stored_bytes(tensor)
        return size + min(max(size // 4, 512), _MOST_ROUNDING)

    return {name: size_of(name, tensor) for name, tensor in empty.tensors_in(model).items()}


def excess_bytes(model: Any, sizes: Mapping[str, int], max_memory: int | None) -> int:
    return sum(sizes.values()) - (_usual_budget(model) if max_memory is None else max_memory)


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


def for_the_host(model: Any, sizes: Mapping[str, int], max_memory: int | None, is_loaded: bool = False) -> set[str]:
    """Says what goes where. A model that `is_loaded` gives back the host memory that it takes."""
    excess = excess_bytes(model, sizes, max_memory)
    if excess <= 0:
        return set()
    kinds, chosen, moved = _kinds_of(model), set[str](), dict.fromkeys(_KINDS, 0)
    for name in sorted((each for each in kinds if each in sizes), key=lambda name: _KINDS.index(kinds[name])):
        if sum(moved.values()) < excess:
            chosen.add(name)
            moved[kinds[name]] += sizes[name]
    if not is_loaded:
        _check_host(sum(moved.values()))
    parts = ", ".join(f"{_readable(size)} of {kind}" for kind, size in moved.items() if size)
    kept = _readable(sum(sizes.values()) - sum(moved.values()))
    if chosen:
        print(f"torchwick: {kept} of weights go on the GPU, and into host memory {parts}", file=sys.stderr)
    return chosen
