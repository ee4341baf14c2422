"""What a model remembers of the tokens that it has read. Each kind of state has a shape, which makes it."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchwick import _device
from torchwick._decoding import quantized_keys
from torchwick._decoding.sizes import round_up_coarsely
from torchwick._decoding.step import Step
from torchwick._extension import native

_SMALLEST_CAPACITY = 512
_PAGE = 64
# Even for a shorter context. A software adapter splits attention by how many keys there may be, from here on.
_SMALLEST_PLANNED_CAPACITY = 2**14
_MOST_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class Batch:
    rows: int
    device: torch.device
    # The most tokens of a row in one step.
    widest_step: int
    # Whether layers with a window may forget what lies before it.
    may_forget: bool

    @functools.cached_property
    def largest_binding(self) -> int:
        return _device.get_device_properties(self.device).max_binding_bytes


class Part:
    """One state of one layer. A step changes its `tensors` in place."""

    tensors: list[Tensor]

    def reserve(self, capacity: int, length: int) -> None:
        """Makes room for `capacity` slots, keeping the first `length`."""

    def clear(self) -> None:
        for tensor in self.tensors:
            tensor.zero_()


@dataclass(frozen=True)
class KeysShape:
    heads: int
    key_depth: int
    value_depth: int
    dtype: torch.dtype
    # How many of the latest slots it attends to, if not all.
    window: int | None
    is_quantized: bool = False

    def quantized(self) -> "KeysShape":
        for depth in (self.key_depth, self.value_depth):
            if depth % quantized_keys.BLOCK_ELEMENTS:
                raise ValueError(
                    f"cache_dtype='q8_0' needs heads whose size is a multiple of {quantized_keys.BLOCK_ELEMENTS}, "
                    f"and this model's is {depth}; leave it out"
                )
        return dataclasses.replace(self, is_quantized=True)

    def bytes_for(self, count: int) -> int:
        return quantized_keys.bytes_for(count) if self.is_quantized else count * self.dtype.itemsize

    def make(self, batch: Batch) -> "Keys":
        ring = -(-((self.window or 0) + batch.widest_step) // _PAGE) * _PAGE
        ring_bytes = self.bytes_for(batch.rows * self.heads * ring * self.key_depth)
        can_be_paged = self.key_depth == self.value_depth and ring_bytes <= batch.largest_binding
        return Window(self, batch, ring) if self.window and batch.may_forget and can_be_paged else Keys(self, batch)


class _Pages(NamedTuple):
    """Places count the slots of all rows and heads."""

    # (rows, heads, pages): each page's first place.
    starts: Tensor
    length: int
    # (rows, heads, width): the places of a step's own tokens.
    new_places: Tensor
    # The slot at the start of the first page.
    first_slot: Tensor | int


class Keys(Part):
    """A key and a value for each slot, as (rows, heads, slots, depth). Those past the length hold anything."""

    def __init__(self, shape: KeysShape, batch: Batch) -> None:
        self.shape, self._batch = shape, batch
        self.tensors = [
            torch.empty(batch.rows, shape.heads, 0, depth, dtype=shape.dtype, device=batch.device)
            for depth in (shape.key_depth, shape.value_depth)
        ]
        self.shared_slots = 0
        self._tell_owner: Callable[..., None] | None = None

    def can_share(self, tensor: Tensor) -> bool:
        """Whether it is stored as this part's tensors are."""
        is_alike = tensor.device == self.tensors[0].device and tensor.dtype == self.shape.dtype
        if self.shape.is_quantized:
            return is_alike and quantized_keys.can_grow(tensor)
        return is_alike and native.block_format(tensor) is None

    def share(self, key: Tensor, value: Tensor, tell_owner: Callable[..., None]) -> None:
        """Starts from keys that someone else goes on holding. Call it before `reserve`; never overwrite those slots.

        Whenever they move, the owner gets views of their new place, so that they are in memory only once.
        """
        self.tensors, self.shared_slots, self._tell_owner = [key, value], key.shape[2], tell_owner

    def reserve(self, capacity: int, length: int) -> None:
        """A tensor at a time, so that the old and the new cache never both exist."""
        kept = max(length, self.shared_slots)
        for number, old in enumerate(self.tensors):
            if old.shape[2] < capacity and self.shape.is_quantized:
                self.tensors[number] = quantized_keys.grown(old, capacity, kept)
            elif old.shape[2] < capacity:
                self.tensors[number] = native.grown(old.contiguous(), capacity, kept)
        if self._tell_owner:
            self._tell_owner(*self.read(0, self.shared_slots))

    def clear(self) -> None:
        pass

    @property
    def most_paged_slots(self) -> int:
        """Paged keys and values share their offsets, and each is one binding."""
        if self.shape.key_depth != self.shape.value_depth:
            return 0
        page = self._batch.rows * self.shape.heads * self.shape.key_depth * _PAGE
        return min(self._batch.largest_binding // self.shape.bytes_for(page), _MOST_ELEMENTS // page) * _PAGE

    def _pages(self, step: Step) -> _Pages | None:
        """With each head as one page, the capacity is only a number on the device."""
        if step.largest_capacity is None:
            return None
        starts = self._head_starts(step.capacity)
        return _Pages(starts, step.largest_capacity, starts + step.slots.int(), first_slot=0)

    def _head_starts(self, slots: Tensor | int) -> Tensor:
        rows, heads = self.tensors[0].shape[:2]
        return torch.arange(rows * heads, dtype=torch.int32, device=self.tensors[0].device).view(rows, heads, 1) * slots

    def _store(self, slots: Tensor, new: tuple[Tensor, Tensor]) -> None:
        places = self._head_starts(self.tensors[0].shape[2]) + slots.int() if self.shape.is_quantized else None
        for tensor, rows in zip(self.tensors, new, strict=True):
            if places is None:
                tensor.index_copy_(2, slots, rows)
            else:
                native.write_slots(tensor.flatten(0, 2), places, rows)

    def attend(self, step: Step, query: Tensor, new: tuple[Tensor, Tensor] | None, scoring: Any) -> Tensor:
        """First stores the step's `new` keys and values, unless an earlier layer has."""
        pages, (first, end) = self._pages(step), step.visible_slots(self.shape.window)
        if pages is None:
            if new:
                self._store(step.slots, new)
            output: Tensor = native.attend_between(query, *self.tensors, first, end, scoring)
            return output
        caches = [tensor.flatten(0, 2) for tensor in self.tensors]
        for cache, rows in zip(caches, new or (), strict=False):
            native.write_slots(cache, pages.new_places, rows)
        bounds = first - pages.first_slot, end - pages.first_slot
        paged: Tensor = native.attend_paged(query, *caches, pages.starts, pages.length, *bounds, scoring)
        return paged

    def _places(self, first: int, end: int) -> list[slice]:
        """Where these slots lie. A window's may run past the end of its tensors, and go on from their start."""
        size = self.tensors[0].shape[2]
        start = first % size
        stop = start + end - first
        return [slice(start, stop)] if stop <= size else [slice(start, size), slice(0, stop - size)]

    def read(self, first: int, end: int) -> list[Tensor]:
        parts = [[tensor[:, :, place] for place in self._places(first, end)] for tensor in self.tensors]
        return [each[0] if len(each) == 1 else torch.cat(each, dim=2) for each in parts]

    def write(self, end: int, key: Tensor, value: Tensor) -> None:
        """Takes the slots up to before `end`."""
        if self.shape.is_quantized:
            device, size = self.tensors[0].device, self.tensors[0].shape[2]
            slots = torch.arange(end - key.shape[2], end, device=device) % size
            return self._store(slots, (key.to(device), value.to(device)))
        places = self._places(end - key.shape[2], end)
        for tensor, new in zip(self.tensors, (key, value), strict=True):
            for place, part in zip(places, new.split([each.stop - each.start for each in places], 2), strict=True):
                tensor[:, :, place] = part


class Window(Keys):
    """Grows as any keys do, until it holds its window and a step.

    From then on it is a ring, where a slot takes the place of one that has left the window.
    """

    def __init__(self, shape: KeysShape, batch: Batch, ring: int) -> None:
        super().__init__(shape, batch)
        self._ring = ring
        self._capacity = 0

    def reserve(self, capacity: int, length: int) -> None:
        self._capacity = capacity
        super().reserve(min(capacity, self._ring), length)

    @property
    def most_paged_slots(self) -> int:
        return _MOST_ELEMENTS

    def _pages(self, step: Step) -> _Pages | None:
        if step.largest_capacity is None and self._capacity <= self._ring:
            return None
        held = step.capacity.clamp(max=self._ring)
        heads = self._head_starts(held)
        # Counting from the start of the window's lap keeps the table two laps long, however long the text is.
        pages = torch.arange(0, 2 * self._ring, _PAGE, dtype=torch.int32, device=held.device)
        lap = (step.length.int() + 1 - (self.shape.window or 0)).clamp(min=0) // self._ring * self._ring
        return _Pages(heads + pages % held, _PAGE, heads + step.slots.int() % self._ring, first_slot=lap)


@dataclass(frozen=True)
class ConvolutionShape:
    channels: int
    steps: int
    # Of the inputs.
    dtype: torch.dtype

    def make(self, batch: Batch) -> "Convolution":
        return Convolution(self, batch)


class Convolution(Part):
    """The latest inputs of a convolution along time, as (rows, channels, steps). f32 gives each a word of its own."""

    def __init__(self, shape: ConvolutionShape, batch: Batch) -> None:
        self.shape = shape
        self.tensors = [torch.zeros(batch.rows, shape.channels, shape.steps, dtype=torch.float32, device=batch.device)]

    def extend(self, step: Step, inputs: Tensor) -> Tensor:
        """Returns a chunk's inputs with the earlier ones ahead of them, and keeps those up to its last token."""
        (past,) = self.tensors
        new = inputs.mT if step.is_tentative else inputs.mT.where(step.is_real[..., None], 0)
        joined = torch.cat([past.mT.to(inputs.dtype), new], dim=1)
        if step.last is None:
            step.commits.append(functools.partial(self._keep, joined))
        else:
            self._keep(joined, step.last + 1)
        return joined.mT

    def _keep(self, joined: Tensor, count: Tensor) -> None:
        (past,) = self.tensors
        past.copy_(joined.index_select(1, count + torch.arange(self.shape.steps, device=past.device)).mT)


@dataclass(frozen=True)
class RecurrentShape:
    # Of one row, as the model sees it.
    sizes: tuple[int, ...]
    # Whether the model sees each matrix the other way round than the kernel does.
    is_transposed: bool

    def make(self, batch: Batch) -> "Recurrent":
        return Recurrent(self, batch)


class Recurrent(Part):
    """The f32 matrices of linear attention."""

    def __init__(self, shape: RecurrentShape, batch: Batch) -> None:
        self.shape = shape
        *heads, rows, columns = shape.sizes
        matrix = (columns, rows) if shape.is_transposed else (rows, columns)
        stored = torch.zeros(batch.rows, *heads, *matrix, dtype=torch.float32, device=batch.device)
        self.tensors = [stored.mT if shape.is_transposed else stored]

    def update(self, step: Step, new: Tensor) -> Tensor:
        """`new` is what the step's latest recurrence gave, as the model sees it."""
        (held,) = self.tensors
        if not step.is_tentative:
            return held.copy_(new)
        stored, recurrence = held.mT if self.shape.is_transposed else held, step.recurrences[-1]
        step.commits.append(lambda count: stored.copy_(recurrence.stopped_after(count)))
        return new


Shape = KeysShape | ConvolutionShape | RecurrentShape


class Name(NamedTuple):
    """A layer may have several kinds of state, and several of one kind."""

    layer: int
    kind: type[Shape]
    number: int = 0


class State:
    """Of all layers. `length` slots are filled, and there is room for `capacity`.

    A layer's state is on the batch's device, unless `devices` has another for it.
    """

    def __init__(
        self, shapes: Mapping[Name, Shape], batch: Batch, devices: Mapping[int, torch.device] | None = None
    ) -> None:
        self.batch = batch
        on_device = {device: dataclasses.replace(batch, device=device) for device in (devices or {}).values()}
        self.parts: dict[Name, Any] = {
            name: shape.make(on_device[devices[name.layer]] if devices else batch) for name, shape in shapes.items()
        }
        self.length = 0
        self.capacity = 0
        limits = [part.most_paged_slots for part in self.parts.values() if isinstance(part, Keys)]
        self._most_paged_slots = min(limits, default=_MOST_ELEMENTS)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts.values() for tensor in part.tensors]

    @property
    def uncuttable(self) -> list[Tensor]:
        """Those that a shorter length does not take back to an earlier slot."""
        return [tensor for part in self.parts.values() if not isinstance(part, Keys) for tensor in part.tensors]

    @property
    def can_be_cut_back(self) -> bool:
        return not self.uncuttable

    def scratch(self) -> "State":
        """A twin for steps that are to leave no trace. Their keys lie past this state's length."""
        twin = copy.copy(self)
        twin.parts = {name: copy.copy(part) for name, part in self.parts.items()}
        for part in twin.parts.values():
            part.tensors = part.tensors if isinstance(part, Keys) else [tensor.clone() for tensor in part.tensors]
        return twin

    def planned_capacity(self, context: int | None) -> int | None:
        """The largest capacity for a plan that is to serve this one and the model's context, if any plan can."""
        planned = max(round_up_coarsely(context or 0, 1), _SMALLEST_PLANNED_CAPACITY)
        while planned < self.capacity:
            planned *= 4
        planned = min(planned, self._most_paged_slots)
        return planned if planned >= self.capacity else None

    @property
    def is_smallest(self) -> bool:
        return self.capacity == _SMALLEST_CAPACITY

    def reserve(self, slots: int) -> None:
        if slots > self.capacity:
            self.capacity = round_up_coarsely(slots, _SMALLEST_CAPACITY)
            for part in self.parts.values():
                part.reserve(self.capacity, self.length)

    def clear(self) -> None:
        self.length = 0
        for part in self.parts.values():
            part.clear()
