"""What a model remembers of its texts, in all its layers: KV caches, rows of recurrent state, and cross-attention."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchwick._decoding.cross_cache import CrossCache
from torchwick._decoding.kv_cache import ContiguousCache, KVCache, KVShape
from torchwick._decoding.recurrent import Convolution, ConvolutionShape, Recurrent, RecurrentShape
from torchwick._extension import core

Shape = KVShape | ConvolutionShape | RecurrentShape


class Name(NamedTuple):
    """A layer may have several kinds of state, and several of one kind."""

    layer: int
    kind: type[Shape]
    number: int = 0


def is_recurrent(shapes: Mapping[Any, Shape]) -> bool:
    return not all(isinstance(each, KVShape) for each in shapes.values())


def costs_its_reach(*shapes: Mapping[Any, Shape]) -> bool:
    return any(isinstance(each, KVShape) and each.costs_its_reach for own in shapes for each in own.values())


@dataclasses.dataclass(eq=False)
class State:
    caches: dict[Any, Any]
    recurrent: dict[Any, Convolution | Recurrent]
    # Of contiguous caches.
    capacity: int = 0
    # By layer.
    cross: Mapping[int, CrossCache] = dataclasses.field(default_factory=dict)

    @staticmethod
    def over(caches: Mapping[Any, KVCache], shapes: Mapping[Any, Shape], rows: int, device: torch.device) -> "State":
        """Adds `rows` of each recurrent state to caches that exist."""
        others = {name: shape.make(rows, device) for name, shape in shapes.items() if not isinstance(shape, KVShape)}
        return State(dict(caches), others)

    @staticmethod
    def contiguous(
        shapes: Mapping[Name, Shape],
        devices: Mapping[int, torch.device],
        sequences: int,
        rows: int,
        spare_slots: int | None,
        snapshots: int = 0,
    ) -> "State":
        """`devices` are by layer. Its caches have no room until `grow`."""
        state = State({}, {})
        empty_cache = functools.cache(lambda shape, on: ContiguousCache(shape, sequences, on, spare_slots, snapshots))
        for name, shape in shapes.items():
            if isinstance(shape, KVShape):
                state.caches[name] = copy.copy(empty_cache(shape, devices[name.layer]))
            else:
                state.recurrent[name] = shape.make(rows + snapshots, devices[name.layer])
        return state

    @property
    def most_bound_slots(self) -> int:
        return int(min((each.most_bound_slots for each in self.caches.values()), default=core.NO_LIMIT))

    def grow(self, capacity: int) -> None:
        self.capacity = capacity
        for cache in self.caches.values():
            cache.grow(capacity)

    def cache_tensors(self) -> dict[str, Tensor]:
        """By name. Paged layers may share their memory, which is then named once."""
        tensors = [tensor for cache in self.caches.values() for tensor in cache.tensors if tensor.numel()]
        distinct = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
        return {f"cache.{number}": tensor for number, tensor in enumerate(distinct.values())}

    def contiguous_caches(self) -> dict[str, tuple[ContiguousCache, Tensor]]:
        """Under the names that `cache_tensors` gives once they have room."""
        tensors = [(cache, tensor) for cache in self.caches.values() for tensor in cache.tensors]
        return {f"cache.{number}": each for number, each in enumerate(tensors)}

    def of_first_row(self) -> "State":
        """Over the same memory, without the snapshots."""
        parts = self.parts(0, 1)
        return State({name: parts[name] for name in self.caches}, {name: parts[name] for name in self.recurrent})

    def recurrent_tensors(self) -> dict[str, Tensor]:
        return {f"state.{number}": part.stored for number, part in enumerate(self.recurrent.values())}

    def cross_tensors(self) -> dict[str, Tensor]:
        distinct = dict.fromkeys(tensor for each in self.cross.values() for tensor in each)
        return {f"cross.{number}": tensor for number, tensor in enumerate(distinct)}

    def parts(self, first_row: int, rows: int) -> dict[Any, Any]:
        """For one pass, which changes these rows in place."""
        own = slice(first_row, first_row + rows)
        return self.caches | {
            name: dataclasses.replace(each, stored=each.stored[own]) for name, each in self.recurrent.items()
        }

    def copy_rows(self, sources: Tensor, targets: Tensor) -> None:
        """This is how a sequence's state moves, and how a snapshot is saved or restored."""
        moved = {each.stored.device: None for each in self.recurrent.values()}
        rows = {device: (sources.to(device).long(), targets.to(device).long()) for device in moved}
        for part in self.recurrent.values():
            own_sources, own_targets = rows[part.stored.device]
            part.stored.index_copy_(0, own_targets, part.stored.index_select(0, own_sources))

    def clear(self, rows: int) -> None:
        for part in self.recurrent.values():
            part.stored[:rows].zero_()
