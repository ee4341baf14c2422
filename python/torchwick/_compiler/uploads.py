"""Copies of CPU tensors on the device. A weight's copy is kept for as long as the weight stays the same."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchwick._extension import native

# A tensor, and its storage's Python object.
_USES_BY_ONE_TENSOR = 2


@dataclass
class _Copy:
    tensor: Tensor | None = None
    content_hash: int | None = None


@dataclass
class _Copies:
    """Of the weights in one storage, by their places in it."""

    by_place: dict[object, _Copy] = field(default_factory=dict)
    # Those that were right when the storage was last marked copy-on-write.
    checked: set[object] = field(default_factory=set)


# By storage. They serve every graph, and go when the storage goes.
_copies = WeakIdKeyDictionary()


def upload(tensor: Tensor, whole_storage: bool) -> Tensor:
    """Keeps the strides, which the graph's views rely on."""
    if tensor.numel() == 0:
        return tensor.to("webgpu")
    memory = _memory_of(tensor, whole_storage)
    offset = tensor.storage_offset() - memory.storage_offset()
    return memory.to("webgpu").as_strided(tensor.shape, tensor.stride(), offset)


def _memory_of(tensor: Tensor, whole_storage: bool) -> Tensor:
    if whole_storage:
        return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))


def _watch(weight: Tensor) -> bool:
    """Marks the storage copy-on-write, which costs nothing, and which torch undoes before any write.

    Returns False if a write could pass torch by: NumPy and files share memory that is not resizable, and DLPack holds
    another tensor over it.
    """
    storage = weight.untyped_storage()
    if not storage.resizable() or torch._C._storage_Use_Count(storage._cdata) > _USES_BY_ONE_TENSOR:
        return False
    try:
        torch._lazy_clone(weight.detach())
    except RuntimeError:  # It has an allocator of its own, as memory that processes share does.
        return False
    return True


def copies_of_weights(weights: Iterable[Tensor], whole_storages: bool) -> list[Tensor]:
    """A weight that may have been written is hashed whole, and goes up again if it has changed."""
    found, doubtful = [], []
    for weight in weights:
        storage = weight.untyped_storage()
        copies = _copies.setdefault(storage, _Copies())
        is_whole = whole_storages and weight.nbytes < storage.nbytes()
        place = (weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, is_whole)
        found.append(copy := copies.by_place.setdefault(place, _Copy()))
        if not torch._C._is_cow_tensor(weight):  # type: ignore[attr-defined]
            copies.checked.clear()
        if place not in copies.checked:
            doubtful.append((weight, copy, copies, place, _watch(weight)))

    hashes = native.content_hashes([_memory_of(weight, whole_storages) for weight, *_ in doubtful])
    for (weight, copy, copies, place, is_watched), content_hash in zip(doubtful, hashes, strict=True):
        if content_hash != copy.content_hash:
            copy.tensor = copy.content_hash = None
            # An inference tensor could not be saved for a later call's backward pass.
            with torch.inference_mode(False):
                copy.tensor, copy.content_hash = upload(weight, whole_storages), content_hash
        if is_watched:
            copies.checked.add(place)
    return [copy.tensor for copy in found if copy.tensor is not None]
