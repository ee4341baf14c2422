"""State that many texts share, each at a length of its own. It needs no vLLM."""

import math
from typing import Any

import torch
from torch import Tensor

from torchwick._decoding import quantized_keys
from torchwick._decoding.state import Convolution, KeysShape
from torchwick._decoding.step import Step
from torchwick._extension import native

# A block's scale is an f16, by which bytes are multiplied.
_LARGEST_QUANTIZED = 65504 * 127


class PagedStep(Step):
    """Its tensors are (rows, width), but for `table`.

    That has a row of blocks for each row of the step. A row may hold several texts, whose blocks then lie end to end. A
    token sees the slots from `starts` to before `ends`, and is itself stored in one of `blocks`.
    """

    def __init__(
        self,
        table: Tensor,
        tokens: Tensor,
        slots: Tensor,
        starts: Tensor,
        ends: Tensor,
        offsets: Tensor,
        blocks: Tensor,
        **others: Any,
    ) -> None:
        # Rows have no length or capacity in common, so a model that goes by those cannot take such a step.
        unused = slots[0, :1]
        super().__init__(tokens, unused, starts, offsets, unused, unused, **others)
        self.table, self.slots, self.ends, self.blocks = table, slots, ends, blocks
        self._pages: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def positions(self) -> Tensor:
        return (self.slots + self.offsets).long()

    def visible_slots(self, window: int | None) -> tuple[Tensor, Tensor]:
        if window not in self._bounds:
            first, ends = self.starts[:, None], self.ends[:, None]
            self._bounds[window] = first.maximum(ends - window) if window else first, ends
        return self._bounds[window]

    def pages(self, heads: int, block_size: int) -> tuple[Tensor, Tensor]:
        """For each row and head: the first place of each of its blocks, and the places of its new tokens."""
        if heads not in self._pages:
            numbers = torch.arange(heads, dtype=torch.int32, device=self.table.device)[:, None]
            pages, own = ((each[:, None] * heads + numbers) * block_size for each in (self.table, self.blocks))
            self._pages[heads] = pages, own + (self.slots % block_size)[:, None]
        return self._pages[heads]


class Blocks:
    """One layer's keys and values, each as (blocks, heads, block size, depth) with the first three flattened."""

    def __init__(self, shape: KeysShape, count: int, block_size: int) -> None:
        self.shape, self._block_size = shape, block_size
        self.tensors = [self._zeros(count * shape.heads * block_size) for _ in range(2)]

    def _zeros(self, places: int) -> Tensor:
        shape, sizes = self.shape, (places, self.shape.key_depth)
        if not shape.is_quantized:
            return torch.zeros(sizes, dtype=shape.dtype, device="webgpu")
        stored = torch.zeros(shape.bytes_for(math.prod(sizes)), dtype=torch.uint8, device="webgpu")
        zeros: Tensor = native.as_quantized(stored, quantized_keys.BLOCK_TYPE, sizes, shape.dtype)
        return zeros

    def attend(self, step: PagedStep, query: Tensor, new: tuple[Tensor, Tensor] | None, scoring: Any) -> Tensor:
        """Takes (rows, heads, width, depth). First stores the `new` keys and values, unless an earlier layer has."""
        pages, places = step.pages(self.shape.heads, self._block_size)
        if new:
            # Masked keys get weight 0, and 0 * NaN is NaN, so one text's bad value would spoil the others in its row.
            # It is stored as 0 with a NaN in its key, which reaches only the queries that see it.
            key, value = new
            finite = value.abs() < (_LARGEST_QUANTIZED if self.shape.is_quantized else math.inf)
            for cache, rows in zip(self.tensors, (key.where(finite, math.nan), value.where(finite, 0)), strict=True):
                native.write_slots(cache, places, rows)
        bounds = step.visible_slots(self.shape.window)
        output: Tensor = native.attend_paged(query, *self.tensors, pages, self._block_size, *bounds, scoring)
        return output


class ConvolutionOfRows(Convolution):
    """Each row keeps its own count of tokens."""

    def _keep(self, joined: Tensor, count: Tensor) -> None:
        (past,) = self.tensors
        steps = count.view(-1, 1, 1) + torch.arange(self.shape.steps, device=past.device)
        past.copy_(joined.mT.gather(2, steps.expand_as(past)))
