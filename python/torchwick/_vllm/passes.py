"""Cuts a step's tokens into forward passes of the few shapes that have plans."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchwick._decoding.sizes import SHORTEST_BATCH, size_class, size_classes

# Longer passes gain little.
_MOST_TOKENS = 512
# Attention takes this many keys without a second dispatch.
_FEW_KEYS = 512
# And this many without having to split them.
_POOLED_KEYS = 16384


@dataclass
class Span:
    """A request's tokens from position `start` on, whose hidden states go to the rows from `row` on."""

    tokens: list[int]
    start: int
    blocks: list[int]
    row: int
    # A request that has just joined may share cached blocks that another fills in this very step.
    is_new: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def part(self, first: int, end: int) -> "Span":
        return replace(self, tokens=self.tokens[first:end], start=self.start + first, row=self.row + first)


@dataclass
class Pass:
    """Its block table is `width` wide, and has a row for each token unless the requests' blocks are `pooled`."""

    size: int
    width: int
    pooled: bool
    spans: list[Span] = field(default_factory=list)


class Passes:
    def __init__(self, config: Any) -> None:
        scheduler, length = config.scheduler_config, config.model_config.max_model_len
        self._block_size: int = config.cache_config.block_size
        self._widths = sorted({self._blocks_for(min(_FEW_KEYS, length)), self._blocks_for(length)})
        self._pooled_width = self._blocks_for(max(length, _POOLED_KEYS))
        self._most_tokens = size_class(max(min(scheduler.max_num_batched_tokens, _MOST_TOKENS), SHORTEST_BATCH))
        self._most_rows = min(scheduler.max_num_seqs, self._most_tokens)
        # Padding is written to this row, and to block 0, which vLLM keeps empty.
        self.spare_row: int = scheduler.max_num_batched_tokens

    def _blocks_for(self, length: int) -> int:
        return -(-length // self._block_size)

    def every_shape(self, padded_by_others: bool) -> Iterator[Pass]:
        for size in size_classes(self._most_tokens if padded_by_others else self._most_rows):
            yield from (Pass(size, width, False) for width in self._widths)
        yield from (Pass(size, self._pooled_width, True) for size in size_classes(self._most_tokens) if size > 1)

    def idle(self) -> Pass:
        return Pass(1, self._widths[0], False)

    def plan(self, spans: list[Span]) -> list[Pass]:
        """Decoding comes first, and the rest keeps the scheduler's order, so shared blocks are filled before use."""
        decoding = [span for span in spans if len(span.tokens) == 1 and not span.is_new]
        passes = []
        for first in range(0, len(decoding), self._most_rows):
            rows = decoding[first : first + self._most_rows]
            needed = self._blocks_for(max(span.end for span in rows))
            passes.append(Pass(size_class(len(rows)), min(w for w in self._widths if w >= needed), False, rows))

        tokens_left = blocks_left = 0
        for span in (span for span in spans if len(span.tokens) > 1 or span.is_new):
            done = 0
            while done < len(span.tokens):
                if tokens_left == 0 or blocks_left < self._blocks_for(span.end):
                    passes.append(Pass(0, self._pooled_width, True))
                    tokens_left, blocks_left = self._most_tokens, self._pooled_width
                part = span.part(done, done + tokens_left)
                done, tokens_left = done + len(part.tokens), tokens_left - len(part.tokens)
                blocks_left -= self._blocks_for(part.end)
                passes[-1].spans.append(part)
                passes[-1].size = size_class(max(self._most_tokens - tokens_left, SHORTEST_BATCH))
        return passes

    def inputs(self, current: Pass) -> tuple[Tensor, Tensor]:
        """The block table, and for each token its id, position, block, base in the table and row."""
        table = np.zeros((1 if current.pooled else current.size, current.width), np.int32)
        columns, filled = [], 0
        for number, span in enumerate(current.spans):
            used, base = self._blocks_for(span.end), filled * self._block_size
            table[0 if current.pooled else number, filled : filled + used] = span.blocks[:used]
            filled += used * current.pooled
            columns += [
                (token, position, span.blocks[position // self._block_size], base, span.row + position - span.start)
                for position, token in enumerate(span.tokens, span.start)
            ]
        columns += [(0, 0, 0, 0, self.spare_row)] * (current.size - len(columns))
        return torch.from_numpy(table), torch.from_numpy(np.array(columns, np.int32).T.copy())
