"""Cuts a step's tokens into forward passes of the few shapes that have plans."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchwick._decoding.sizes import SHORTEST_BATCH, size_class, size_classes
from torchwick._vllm.requests import Requests, Spans

# Longer passes gain little.
_MOST_TOKENS = 512
# Attention takes this many keys without a second dispatch. It splits more by how many there may be.
_FEW_KEYS = 512
_MORE_KEYS = [2**14, 2**16, 2**18, 2**20]
_NO_SPANS = Spans(*np.zeros((4, 0), np.int64))


@dataclass
class Pass:
    """A pass of prompts has one row, in which their tokens and blocks lie end to end. Any other has a row for each."""

    rows: int
    width: int
    # Of a row of its table.
    blocks: int
    has_prompts: bool
    spans: Spans
    # The snapshot that takes its recurrent state afterwards.
    snapshot: int | None = None

    def pad_to(self, size: int) -> None:
        self.rows, self.width = (1, size) if self.has_prompts else (size, 1)


class Passes:
    """A recurrent state follows one text along a row, so with `is_recurrent` each prompt has passes of its own."""

    def __init__(self, config: Any, requests: Requests, is_recurrent: bool) -> None:
        self._requests, self._is_recurrent = requests, is_recurrent
        self._block_size: int = config.cache_config.block_size
        length = self._blocks_for(config.model_config.max_model_len)
        self._tables = sorted({min(self._blocks_for(keys), length) for keys in (_FEW_KEYS, *_MORE_KEYS)} | {length})
        self._pooled = sorted({max(blocks, self._blocks_for(_MORE_KEYS[0])) for blocks in self._tables})
        # Padding is written to this row.
        self.spare_row: int = config.scheduler_config.max_num_batched_tokens
        self._most_tokens = size_class(max(min(self.spare_row, _MOST_TOKENS), SHORTEST_BATCH))
        self._has_replicas = config.parallel_config.data_parallel_size > 1
        # Replicas pad each other's passes, and can do that only along one side.
        self._check_width: int = 1 if self._has_replicas else config.num_speculative_tokens + 1

    def _blocks_for(self, length: Any) -> Any:
        return -(-length // self._block_size)

    def usual_shapes(self) -> Iterator[Pass]:
        """Those for very long texts differ only in their plans, and have the same shaders."""
        most_rows = max(self._requests.spare_seat, self._most_tokens if self._has_replicas else 0)
        for rows in size_classes(most_rows):
            for width in sorted({1, self._check_width}):
                yield from (Pass(rows, width, blocks, False, _NO_SPANS) for blocks in self._tables[:2])
        for width in size_classes(most_rows if self._has_replicas else self._most_tokens):
            if width >= SHORTEST_BATCH:
                yield Pass(1, width, self._pooled[0], True, _NO_SPANS)

    def idle(self) -> Pass:
        return Pass(1, 1, self._tables[0], False, _NO_SPANS)

    def plan(self, spans: Spans, is_reading: np.ndarray, snapshots: Mapping[int, Mapping[int, int]]) -> list[Pass]:
        """Decoding comes first, and the rest keeps the scheduler's order, so shared blocks are filled before use.

        `snapshots` has, for some seats, the positions at which their state is saved, and where.
        """
        is_reading = is_reading | (spans.counts > self._check_width)
        if not is_reading.any():
            return [self._decoding(spans)] if len(spans) else []
        passes = [] if is_reading.all() else [self._decoding(spans[~is_reading])]
        return passes + list(self._reading(spans[is_reading], snapshots))

    def _decoding(self, spans: Spans) -> Pass:
        needed = self._blocks_for(spans.ends.max())
        width = self._check_width if spans.counts.max() > 1 else 1
        return Pass(size_class(len(spans)), width, next(each for each in self._tables if each >= needed), False, spans)

    def _reading(self, spans: Spans, snapshots: Mapping[int, Mapping[int, int]]) -> Iterator[Pass]:
        parts: list[tuple[int, int, int, int]] = []
        tokens = blocks = 0
        room = next(each for each in self._pooled if each >= self._blocks_for(spans.ends.max()))

        def finish(snapshot: int | None = None) -> Pass:
            nonlocal tokens, blocks
            width = size_class(max(tokens, SHORTEST_BATCH))
            finished = Pass(1, width, room, True, Spans(*np.array(parts).T), snapshot)
            tokens = blocks = 0
            parts.clear()
            return finished

        for seat, start, end, row in np.stack([spans.seats, spans.starts, spans.ends, spans.rows], 1).tolist():
            saved = snapshots.get(seat, {})
            while start < end:
                if blocks + self._blocks_for(end) > room:
                    yield finish()
                stop = min(end, start + self._most_tokens - tokens, *(each for each in saved if each > start))
                parts.append((seat, start, stop - start, row))
                tokens, blocks = tokens + stop - start, blocks + self._blocks_for(stop)
                start, row = stop, row + stop - start
                if tokens == self._most_tokens or self._is_recurrent:
                    yield finish(saved.get(stop))
        if parts:
            yield finish()

    def inputs(self, current: Pass, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each token: its id, slot, first slot, position less its slot, block, row and seat. Then a table.

        `tokens` has one for each row of hidden states. Only prompts get their table from the host.
        """
        requests, spans = self._requests, current.spans
        owners, numbers = spans.each_token()
        seats, positions, rows = spans.seats[owners], spans.starts[owners] + numbers, spans.rows[owners] + numbers
        table = np.zeros((1, current.blocks if current.has_prompts else 1), np.int32)
        if current.has_prompts:
            used = self._blocks_for(spans.ends)
            firsts = used.cumsum() - used
            for seat, first, count in zip(spans.seats, firsts, used, strict=True):
                table[0, first : first + count] = requests.blocks[seat, :count]
            places, starts = np.arange(len(rows)), firsts[owners] * self._block_size
        else:
            places, starts = owners * current.width + numbers, np.zeros_like(rows)

        columns = np.zeros((7, current.rows * current.width), np.int32)
        columns[5], columns[6] = self.spare_row, requests.spare_seat
        blocks = requests.blocks[seats, positions // self._block_size]
        columns[:, places] = tokens[rows], starts + positions, starts, -starts, blocks, rows, seats
        return columns.reshape(7, current.rows, current.width), table
