"""Where a token's keys and values lie. A KV cache is (blocks, heads, block size, depth), and a *place* counts its rows.

A paged cache has small blocks, which a table lists for each sequence. A contiguous cache is the trivial case: each
sequence has one block, whose size is the cache's capacity.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class Pages(NamedTuple):
    """What paged attention takes. A page is one head's part of a block."""

    # (rows, heads, pages): each page's first place.
    starts: Tensor
    length: int
    # (rows, heads, width): the places of a step's own tokens.
    new_places: Tensor
    # A slot lies this much further on among a row's pages.
    shift: Tensor | int

    def places(self, slots: Tensor) -> Tensor:
        """(rows, heads, count), from (rows, count). Not for a ring."""
        slots = slots[:, None]
        if self.starts.shape[2] == 1:
            return self.starts + slots
        numbers = (slots // self.length).long().expand(*self.starts.shape[:2], -1)
        return self.starts.gather(2, numbers) + slots % self.length


@dataclass
class Slots:
    """A *slot* is a token's index in its sequence. The tensors are int32, and broadcast to (rows, width)."""

    sequences: Tensor
    own: Tensor
    # A token attends to the slots from `starts` to before `ends`.
    starts: Tensor
    ends: Tensor
    # (1,): of a contiguous cache.
    capacity: Tensor
    # The plan serves up to so many slots.
    reach: int
    # Or only a capacity of exactly that, for a contiguous cache that exceeds a binding.
    has_one_capacity: bool = False
    # (tables, sequences, blocks): of a paged cache.
    tables: Tensor | None = None
    # A packed row holds several sequences, whose blocks lie end to end. `packed` has each block's place in a table,
    # and `bases` each token's first slot among them.
    packed: Tensor | None = None
    bases: Tensor | int = 0

    # Layers share these.
    _bounds: dict[int | None, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)
    _pages: dict["Layout", Pages | None] = field(default_factory=dict, init=False)

    def visible(self, window: int | None) -> tuple[Tensor, Tensor]:
        """Each query's first key, and the one after its last, as (rows, 1, width)."""
        if window not in self._bounds:
            first = self.starts.maximum(self.ends - window) if window else self.starts
            self._bounds[window] = (first + self.bases)[:, None], (self.ends + self.bases)[:, None]
        return self._bounds[window]

    def within_reach(self, stride: int = 1) -> Tensor:
        """(rows, count): the slots up to the reach. Those past a row's last are that one, since they may not exist."""
        last = (self.visible(None)[1].amax(2) - 1).clamp(min=0)
        return (_numbers(self.reach // stride, last).mT * stride).minimum(last)

    def pages(self, layout: "Layout") -> Pages | None:
        if layout not in self._pages:
            self._pages[layout] = layout.pages(self)
        return self._pages[layout]


def _numbers(count: int, beside: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=beside.device)[:, None]


@dataclass(frozen=True)
class Contiguous:
    """Its capacity is only a number on the device, so one plan serves a growing cache.

    With a `ring`, it grows only to that size. From then on a slot takes the place of one that has left the `window`.
    """

    heads: int
    ring: int | None = None
    window: int = 0

    def pages(self, slots: Slots) -> Pages | None:
        held = slots.capacity if self.ring is None else slots.capacity.clamp(max=self.ring)
        heads = (slots.sequences[:, None, :1] * self.heads + _numbers(self.heads, held)) * held
        if self.ring is None or slots.reach <= self.ring:
            is_plain = slots.has_one_capacity and self.ring is None
            return None if is_plain else Pages(heads, slots.reach, heads + slots.own[:, None], 0)
        # Counting from the start of the window's lap keeps the table two laps long, however long the text is.
        lap = (slots.own[:, None, :1] + 1 - self.window).clamp(min=0) // self.ring * self.ring
        return Pages(heads.expand(-1, -1, 2), self.ring, heads + slots.own[:, None] % self.ring, -lap)


@dataclass(frozen=True)
class Paged:
    heads: int
    table: int
    block_size: int
    # From one block to the next. Layers of different sizes may take turns in one buffer.
    block_places: int

    def pages(self, slots: Slots) -> Pages:
        assert slots.tables is not None
        table = slots.tables[self.table]
        if slots.packed is None:
            blocks = table[slots.sequences[:, 0], : slots.reach // self.block_size]
        else:
            blocks = table.flatten()[slots.packed][None]
        own = table[slots.sequences, slots.own // self.block_size]
        heads = _numbers(self.heads, table) * self.block_size
        starts, new = (each[:, None] * self.block_places + heads for each in (blocks, own))
        return Pages(starts, self.block_size, new + (slots.own % self.block_size)[:, None], 0)


Layout = Contiguous | Paged
