"""Attention over a cache of blocks. It needs no vLLM."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchwick._extension import native


@dataclass
class Layout:
    """Where a pass's tokens lie in the cache. All but `table` have a number for each token.

    `table` has a row of blocks for each token, or else one row with the blocks of all the requests, end to end. `bases`
    then says where in it a token's own request starts.
    """

    table: Tensor
    bases: Tensor
    positions: Tensor
    blocks: Tensor

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, caches: Sequence[Tensor], scale: float, window: int | None
    ) -> Tensor:
        """Takes (tokens, heads, depth). The key and value go into caches of (blocks, heads, block size, depth)."""
        _, count, block_size, depth = caches[0].shape
        heads = torch.arange(count, dtype=torch.int32, device=query.device)
        rows = (self.blocks[:, None] * count + heads) * block_size + (self.positions % block_size)[:, None]
        # Masked keys get weight 0, and 0 * NaN is NaN, so one request's bad value would spoil the others in its pass.
        # It is stored as 0 with a NaN in its key, which reaches only the queries that see it.
        finite = value.abs() < math.inf
        batch = len(self.table)

        def by_head(by_token: Tensor) -> Tensor:
            return torch.unflatten(by_token, 0, (batch, -1)).transpose(1, 2)

        for cache, new in zip(caches, (key.where(finite, math.nan), value.where(finite, 0)), strict=True):
            cache.view(-1, depth).index_copy_(0, by_head(rows).flatten().long(), by_head(new).reshape(-1, depth))

        end = self.bases + self.positions + 1
        first = self.bases.maximum(end - window) if window else self.bases
        output: Tensor = native.attend_paged(
            by_head(query),
            *(cache.view(-1, depth) for cache in caches),
            (self.table[:, None] * count + heads[:, None]) * block_size,
            block_size,
            first.view(batch, 1, -1),
            end.view(batch, 1, -1),
            native.Scoring(scale),
        )
        return output.transpose(1, 2).flatten(0, 1)
