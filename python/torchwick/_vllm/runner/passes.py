"""Cuts a step's tokens into forward passes of the few shapes that have plans."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from torchwick._decoding.sizes import SHORTEST_BATCH, batch_class, size_class, size_classes
from torchwick._vllm.runner.requests import NO_SPANS, Requests, Spans

# Longer passes gain little.
_MOST_TOKENS = 512
# Attention takes this many keys without a second dispatch. It splits more by how many there may be.
_FEW_KEYS = 512
_MORE_KEYS = [2**14, 2**16, 2**18, 2**20]
# The shapes in which a recurrent model reads short prompts together. Each needs a plan.
_GROUP_ROWS, _WIDEST_GROUP = (16, 4), 64

# For some seats: the positions at which a pass must end, and for each any snapshot that then takes the state.
Stops = Mapping[int, Mapping[int, int | None]]


class Columns(NamedTuple):
    """Each has a number for each token of a pass, as an array or a tensor. `PagedStep` explains the first six."""

    tokens: Any
    slots: Any
    starts: Any
    ends: Any
    offsets: Any
    blocks: Any
    rows: Any
    seats: Any
    adapters: Any
    # 1 in the second text of a pair.
    types: Any


@dataclasses.dataclass(eq=False)
class Pass:
    """It has a row for each span, unless it is *packed*: then their tokens and blocks lie end to end in one row."""

    rows: int
    width: int
    # Of a row of its table.
    blocks: int
    has_prompts: bool
    spans: Spans
    # The snapshot that takes its recurrent state afterwards.
    snapshot: int | None = None

    @property
    def is_packed(self) -> bool:
        return self.has_prompts and self.rows == 1

    def pad_to(self, size: int) -> None:
        self.rows, self.width = (1, size) if self.has_prompts else (size, 1)


class Passes:
    """A recurrent state follows one text along a row, so each prompt then has rows of its own.

    An encoder keeps no state, so it reads each prompt in one pass.
    """

    def __init__(self, config: Any, requests: Requests, is_recurrent: bool, is_encoder: bool) -> None:
        self._requests, self._is_recurrent, self._is_encoder = requests, is_recurrent, is_encoder
        self._block_size: int = 1 if is_encoder else config.cache_config.block_size
        length = self._blocks_for(config.model_config.max_model_len)
        self._tables = sorted({min(self._blocks_for(keys), length) for keys in (_FEW_KEYS, *_MORE_KEYS)} | {length})
        self._pooled = sorted({max(blocks, self._blocks_for(_MORE_KEYS[0])) for blocks in self._tables})
        # Padding is written to this row.
        self.spare_row: int = config.scheduler_config.max_num_batched_tokens
        padding = dict.fromkeys(Columns._fields, 0) | {"ends": 1, "rows": self.spare_row, "seats": requests.spare_seat}
        self._padding = np.array(Columns(**padding), np.int32)[:, None]
        self._most_tokens = size_class(max(min(self.spare_row, _MOST_TOKENS), SHORTEST_BATCH))
        self._has_replicas = config.parallel_config.data_parallel_size > 1
        # Replicas pad each other's passes, and can do that only along one side.
        self._check_width: int = 1 if self._has_replicas else config.num_speculative_tokens + 1
        self._row_class = size_class if self._has_replicas else batch_class
        # A group takes the rows of states on which a check of drafts has paused.
        group_rows = _GROUP_ROWS if is_recurrent and self._check_width == 1 else ()
        self._groups = [
            Pass(rows, width, self._tables[:2][-1], True, NO_SPANS)
            for rows in group_rows
            for width in size_classes(_WIDEST_GROUP)
            if rows <= requests.spare_seat and width >= SHORTEST_BATCH and rows * width <= self._most_tokens
        ]

    def _blocks_for(self, length: Any) -> Any:
        return -(-length // self._block_size)

    def usual_shapes(self) -> Iterator[Pass]:
        """Those for very long texts differ only in their plans, and have the same shaders."""
        most_rows = max(self._requests.spare_seat, self._most_tokens if self._has_replicas else 0)
        for rows in () if self._is_encoder else size_classes(most_rows, self._row_class):
            for width in sorted({1, self._check_width}):
                yield from (Pass(rows, width, blocks, False, NO_SPANS) for blocks in self._tables[:2])
        for width in size_classes(most_rows if self._has_replicas else self._most_tokens):
            if width >= SHORTEST_BATCH:
                yield Pass(1, width, self._pooled[0], True, NO_SPANS)
        yield from self._groups

    def idle(self) -> Pass:
        return Pass(1, 1, self._tables[0], False, NO_SPANS)

    def plan(self, spans: Spans, is_reading: np.ndarray, stops: Stops) -> list[Pass]:
        """Decoding comes first, and the rest keeps the scheduler's order, so shared blocks are filled before use."""
        is_reading = is_reading | (spans.counts > self._check_width)
        if not is_reading.any():
            return [self._decoding(spans)] if len(spans) else []
        passes = [] if is_reading.all() else [self._decoding(spans[~is_reading])]
        reading = list(self._reading(spans[is_reading], stops))
        return passes + (self._grouped(reading, spans[is_reading]) if self._groups else reading)

    def _decoding(self, spans: Spans) -> Pass:
        needed = self._blocks_for(spans.ends.max())
        width = self._check_width if spans.counts.max() > 1 else 1
        blocks = next(each for each in self._tables if each >= needed)
        return Pass(self._row_class(len(spans)), width, blocks, False, spans)

    def _reading(self, spans: Spans, stops: Stops) -> Iterator[Pass]:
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
            own_stops, is_alone = stops.get(seat, {}), self._is_recurrent or seat in stops
            while start < end:
                overflows = self._is_encoder and tokens + end - start > self._most_tokens
                if parts and (is_alone or overflows or blocks + self._blocks_for(end) > room):
                    yield finish()
                most = end if self._is_encoder else start + self._most_tokens - tokens
                stop = min(end, most, *(each for each in own_stops if each > start))
                parts.append((seat, start, stop - start, row))
                tokens, blocks = tokens + stop - start, blocks + self._blocks_for(stop)
                start, row = stop, row + stop - start
                if tokens >= self._most_tokens or is_alone:
                    yield finish(own_stops.get(stop))
        if parts:
            yield finish()

    def _can_wait(self, current: Pass, users: np.ndarray) -> bool:
        """Whether no other pass needs what this one leaves. `users` counts the step's prompts that have each block."""
        seat, start, end = current.spans.seats[0], current.spans.starts[0], self._blocks_for(current.spans.ends[0])
        is_plain = current.snapshot is None and start >= self._requests.pictures_end[seat]
        return bool(is_plain and (users[self._requests.blocks[seat, start // self._block_size : end]] == 1).all())

    def _grouped(self, passes: list[Pass], spans: Spans) -> list[Pass]:
        """Puts the last passes of prompts together where they are as wide, so that no more tokens are computed."""
        blocks = zip(self._requests.blocks[spans.seats], self._blocks_for(spans.ends), strict=True)
        users = np.bincount(np.concatenate([own[:count] for own, count in blocks]))
        last_passes = {each.spans.seats[0]: each for each in passes}.values()
        waiting, groups = [each for each in last_passes if self._can_wait(each, users)], []
        for shape in self._groups:
            longest = shape.blocks * self._block_size
            alike = [each for each in waiting if each.width == shape.width and each.spans.ends[0] <= longest]
            for first in range(0, len(alike) - shape.rows + 1, shape.rows):
                members = alike[first : first + shape.rows]
                groups.append(dataclasses.replace(shape, spans=Spans.joined([each.spans for each in members])))
                waiting, passes = ([each for each in some if each not in members] for some in (waiting, passes))
        return passes + groups

    def _table(self, current: Pass) -> tuple[np.ndarray, np.ndarray]:
        """With each span's first slot in it. Only a packed pass gets its table from the host."""
        spans, has_table = current.spans, current.is_packed and not self._is_encoder
        table, used = np.zeros((1, current.blocks if has_table else 1), np.int32), self._blocks_for(spans.ends)
        firsts = (used.cumsum() - used) * current.is_packed
        for seat, first, count in zip(spans.seats, firsts, used, strict=True) if has_table else ():
            table[0, first : first + count] = self._requests.blocks[seat, :count]
        return table, firsts * self._block_size

    def inputs(self, current: Pass, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Its `Columns` as one array, and its table. `tokens` has one for each row of hidden states."""
        requests, spans = self._requests, current.spans
        (owners, numbers), (table, firsts) = spans.each_token(), self._table(current)
        seats, positions, rows = spans.seats[owners], spans.starts[owners] + numbers, spans.rows[owners] + numbers
        starts, (second_start, second_end) = firsts[owners], requests.second_texts[:, seats]
        own = Columns(
            tokens=tokens[rows],
            slots=starts + positions,
            starts=starts,
            ends=starts + (spans.ends[owners] if self._is_encoder else positions + 1),
            offsets=requests.shifts[seats] - starts,
            blocks=np.zeros_like(rows) if self._is_encoder else requests.blocks[seats, positions // self._block_size],
            rows=rows,
            seats=seats,
            adapters=requests.adapter_places[seats],
            types=(positions >= second_start) & (positions < second_end),
        )
        columns = self._padding.repeat(current.rows * current.width, 1)
        columns[:, np.arange(len(rows)) if current.is_packed else owners * current.width + numbers] = own
        return columns.reshape(-1, current.rows, current.width), table

    def steps_left(self, current: Pass) -> int:
        """How many more tokens each of its spans has room for in its table."""
        return int(current.blocks * self._block_size - current.spans.ends.max())

    def move_on(self, own: Columns) -> None:
        """To the next token of each row. `own` has the rows of a pass that decodes, without its padding."""
        own.slots[:] = own.ends
        own.ends[:] += 1
        own.blocks[:] = self._requests.blocks[own.seats, own.slots // self._block_size]
