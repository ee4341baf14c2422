"""One layer's keys and values."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchwick import _device
from torchwick._decoding import quantized_cache
from torchwick._decoding.paging import Contiguous, Layout, Paged
from torchwick._decoding.step import Step
from torchwick._extension import native

_RING_UNIT = 64
_MOST_ELEMENTS = 2**31 - 1
# A block's scale is an f16, by which bytes are multiplied.
_LARGEST_QUANTIZED = 65504 * 127


@functools.cache
def _largest_binding(device: torch.device) -> int:
    return _device.get_device_properties(device).max_binding_bytes


@dataclass(frozen=True)
class KVShape:
    heads: int
    key_depth: int
    value_depth: int
    dtype: torch.dtype
    # How many of the latest slots it attends to, if not all.
    window: int | None
    is_quantized: bool = False
    # Whether its scores get a bias, which is as long as the cache. A plan then serves only one capacity.
    has_bias: bool = False
    # Whether its keys are a latent, and its values the part of a key that all heads share.
    is_latent: bool = False

    @property
    def depths(self) -> tuple[int, ...]:
        """Of each of its tensors."""
        return (self.key_depth, self.value_depth) if self.value_depth else (self.key_depth,)

    @property
    def costs_its_reach(self) -> bool:
        """Whether a pass works on all slots within its reach, used or not."""
        return self.is_latent

    def quantized(self) -> "KVShape":
        for depth in self.depths:
            if depth % quantized_cache.BLOCK_ELEMENTS:
                raise ValueError(
                    f"cache_dtype='q8_0' needs heads whose size is a multiple of {quantized_cache.BLOCK_ELEMENTS}, "
                    f"and this model's is {depth}; leave it out"
                )
        return dataclasses.replace(self, is_quantized=True)

    def bytes_for(self, count: int) -> int:
        return quantized_cache.bytes_for(count) if self.is_quantized else count * self.dtype.itemsize

    def zeros(self, sizes: Sequence[int], device: torch.device) -> Tensor:
        if not self.is_quantized:
            return torch.zeros(sizes, dtype=self.dtype, device=device)
        stored = torch.zeros(self.bytes_for(math.prod(sizes)), dtype=torch.uint8, device=device)
        return native.as_quantized(stored, quantized_cache.BLOCK_TYPE, sizes, self.dtype)


@dataclass(eq=False)
class KVCache:
    shape: KVShape
    layout: Layout
    # The keys and the values. Slots that have not been written hold anything.
    tensors: list[Tensor]

    def _kept_apart(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Masked keys get weight 0, and 0 * NaN is NaN, so one text's bad value would spoil others that share a tile.

        It is stored as 0 with a NaN in its key, which reaches only the queries that see it.
        """
        largest = _LARGEST_QUANTIZED if self.shape.is_quantized else math.inf
        if self.shape.is_latent:
            # Values are made of the latent, and only keys have the shared part.
            finite = key.abs() < largest
            return key.where(finite, 0), value.where(finite.all(3, keepdim=True), math.nan)
        finite = value.abs() < largest
        return key.where(finite, math.nan), value.where(finite, 0)

    def store(self, slots: Tensor, new: Sequence[Tensor]) -> None:
        """Into the same slots of all sequences of a contiguous cache, of any size."""
        (rows, heads), capacity = new[0].shape[:2], self.tensors[0].shape[2]
        starts = torch.arange(rows * heads, dtype=torch.int32, device=slots.device).view(rows, heads, 1) * capacity
        for tensor, values in zip(self.tensors, new, strict=True):
            if self.shape.is_quantized:
                native.write_slots(tensor.flatten(0, 2), starts + slots.int(), values)
            else:
                tensor[:rows].index_copy_(2, slots.long(), values)

    def append(self, step: Step, new: Sequence[Tensor], columns: slice = slice(None)) -> None:
        """Stores those `columns` of a step's own keys and values, which are (rows, heads, width, depth)."""
        new = [each[:, :, columns] for each in new]
        if (pages := step.slots.pages(self.layout)) is None:
            return self.store(step.slots.own[0, columns], new)
        for tensor, rows in zip(
            self.tensors, self._kept_apart(*new) if isinstance(self.layout, Paged) else new, strict=True
        ):
            native.write_slots(tensor.flatten(0, -2), pages.new_places[:, :, columns], rows)

    def within_reach(self, step: Step, number: int) -> Tensor:
        """One of its tensors, as (rows, heads, reach, depth). Not for a ring."""
        if (pages := step.slots.pages(self.layout)) is None:
            return self.tensors[number]
        return native.read_slots(self.tensors[number].flatten(0, -2), pages.places(step.slots.within_reach()))

    def attend(self, step: Step, query: Tensor, new: tuple[Tensor, Tensor] | None, scoring: native.Scoring) -> Tensor:
        """Takes (rows, heads, width, depth). First stores the `new` keys and values, unless an earlier layer has."""
        pages, (first, end) = step.slots.pages(self.layout), step.slots.visible(self.shape.window)
        if new:
            self.append(step, new)
        if pages is None:
            return native.attend_between(query, self.tensors[0], self.tensors[1], first, end, scoring)
        keys, values = (tensor.flatten(0, -2) for tensor in self.tensors)
        bounds = first + pages.shift, end + pages.shift
        return native.attend_paged(query, keys, values, pages.starts, pages.length, *bounds, scoring)


def _most_bound_slots(shape: KVShape, rows: int, device: torch.device) -> int:
    """Paged keys and values share their places, and each is one binding."""
    unit = rows * shape.heads * max(shape.depths) * _RING_UNIT
    units = min(_largest_binding(device) // shape.bytes_for(unit), _MOST_ELEMENTS // unit)
    return units * _RING_UNIT if shape.is_latent or (len(set(shape.depths)) == 1 and not shape.has_bias) else 0


class ContiguousCache(KVCache):
    """Its tensors are (sequences, heads, slots, depth), as those of transformers' caches are.

    With `spare_slots`, a layer with a window holds only that window and so many more. It then has rows for `snapshots`.
    """

    layout: Contiguous

    def __init__(
        self, shape: KVShape, sequences: int, device: torch.device, spare_slots: int | None, snapshots: int = 0
    ) -> None:
        layout, rows, self._sequences = Contiguous(shape.heads), sequences, sequences
        self.most_bound_slots = _most_bound_slots(shape, rows, device)
        if shape.window and spare_slots is not None:
            ring = -(-(shape.window + spare_slots) // _RING_UNIT) * _RING_UNIT
            if ring <= _most_bound_slots(shape, rows + snapshots, device):
                layout, rows = Contiguous(shape.heads, ring, shape.window), rows + snapshots
                self.most_bound_slots = _MOST_ELEMENTS
        tensors = [torch.empty(rows, shape.heads, 0, each, dtype=shape.dtype, device=device) for each in shape.depths]
        super().__init__(shape, layout, tensors)
        self.shared_slots = 0
        self._tell_owner: Callable[..., None] | None = None

    def can_share(self, tensor: Tensor) -> bool:
        """Whether it is stored as this cache's tensors are."""
        is_alike = tensor.device == self.tensors[0].device and tensor.dtype == self.shape.dtype
        if self.shape.is_quantized:
            return is_alike and quantized_cache.can_grow(tensor)
        return is_alike and native.block_format(tensor) is None

    def share(self, key: Tensor, value: Tensor, tell_owner: Callable[..., None]) -> None:
        """Starts from keys that someone else goes on holding. Call it before `grow`; never overwrite those slots.

        Whenever they move, the owner gets views of their new place, so that they are in memory only once.
        """
        self.tensors, self.shared_slots, self._tell_owner = [key, value], key.shape[2], tell_owner

    def start_with_zeros(self, capacity: int) -> None:
        """For slots that will never be written, and that may share a tile with those that are."""
        slots = min(capacity, self.layout.ring or capacity)
        self.tensors = [self.shape.zeros((*each.shape[:2], slots, each.shape[3]), each.device) for each in self.tensors]

    def grow(self, capacity: int) -> None:
        """A tensor at a time, so that the old and the new cache never both exist. No capacity empties it."""
        capacity = min(capacity, self.layout.ring or capacity)
        # Empty caches share their list.
        self.tensors = list(self.tensors)
        for number, old in enumerate(self.tensors):
            if capacity == 0:
                self.tensors[number] = old.new_empty(*old.shape[:2], 0, old.shape[3])
            elif old.shape[2] < capacity and self.shape.is_quantized:
                self.tensors[number] = quantized_cache.grown(old, capacity, old.shape[2])
            elif old.shape[2] < capacity:
                self.tensors[number] = native.grown(old.contiguous(), capacity, old.shape[2])
        if self._tell_owner:
            self._tell_owner(*self.read(0, self.shared_slots))

    def _places(self, first: int, end: int) -> list[slice]:
        """Where these slots lie. A ring's may run past the end of its tensors, and go on from their start."""
        size = self.tensors[0].shape[2]
        start = first % size
        stop = start + end - first
        return [slice(start, stop)] if stop <= size else [slice(start, size), slice(0, stop - size)]

    def read(self, first: int, end: int) -> list[Tensor]:
        parts = [[tensor[: self._sequences, :, place] for place in self._places(first, end)] for tensor in self.tensors]
        return [each[0] if len(each) == 1 else torch.cat(each, dim=2) for each in parts]

    def write(self, end: int, *given: Tensor) -> None:
        """Takes the slots up to before `end`, for each of its tensors."""
        first = end - given[0].shape[2]
        if self.shape.is_quantized:
            device, size = self.tensors[0].device, self.tensors[0].shape[2]
            return self.store(torch.arange(first, end, device=device) % size, [each.to(device) for each in given])
        places = self._places(first, end)
        for tensor, new in zip(self.tensors, given, strict=True):
            for place, part in zip(places, new.split([each.stop - each.start for each in places], 2), strict=True):
                tensor[: self._sequences, :, place] = part
