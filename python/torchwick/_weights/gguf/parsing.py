"""Parses the header of one GGUF file, and refuses what it cannot back with bytes.

The `gguf` package's reader needs the whole file on disk, and trusts every size in it.
"""

import itertools
import math
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import gguf
import numpy as np
import torch
from gguf import GGUFValueType

from torchwick._extension import native

# A file of plain weights gets the last of these dtypes that it has.
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_TYPES = [*FLOATS, *(name for name in native.BLOCK_FORMATS if name in gguf.GGMLQuantizationType.__members__)]
_TYPE_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
_NUMPY_FLOATS = {"F32": np.float32, "F16": np.float16}
# A vocabulary of 262,144 tokens with its merges takes a third of these items, and 16 MiB.
_MOST_ITEMS, _MOST_BYTES = 2**22, 2**28
_PAST_THE_END = "it is truncated or damaged: its header reaches past its end"


class Bytes(Protocol):
    """A file's contents, mapped or on the hub."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> Any: ...


@dataclass
class StoredTensor:
    name: str
    tensor_type: gguf.GGMLQuantizationType
    # In the file's order, which is the reverse of torch's.
    shape: Any
    contents: Bytes
    start: int

    @property
    def n_elements(self) -> int:
        return int(math.prod(self.shape.tolist()))

    @property
    def end(self) -> int:
        elements, block_bytes = gguf.GGML_QUANT_SIZES[self.tensor_type]
        return self.start + self.n_elements // elements * block_bytes

    @property
    def data(self) -> Any:
        """Rows of floats where NumPy has their type, and otherwise rows of bytes."""
        values = np.frombuffer(self.contents[self.start : self.end], _NUMPY_FLOATS.get(self.tensor_type.name, np.uint8))
        return values.reshape(*self.shape.tolist()[:0:-1], -1)


class Shard(NamedTuple):
    # Strings are still bytes here, since one that nothing reads need not be UTF-8.
    values: dict[str, Any]
    tensors: dict[str, StoredTensor]


class _Cursor:
    def __init__(self, contents: Bytes) -> None:
        self._contents, self._size, self.place, self._items = contents, len(contents), 0, 0

    def take(self, count: int) -> Any:
        start, self.place = self.place, self.place + count
        if self.place > self._size:
            raise ValueError(_PAST_THE_END)
        if self.place > _MOST_BYTES:
            raise ValueError(f"its header is larger than the limit of {_MOST_BYTES // 2**20} MiB")
        return self._contents[start : self.place]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> bytes:
        return bytes(self.take(self.integer(8)))

    def count(self) -> int:
        self._items += (count := self.integer(8))
        if self.place + count > self._size:
            raise ValueError(_PAST_THE_END)
        if self._items > _MOST_ITEMS:
            raise ValueError(f"its header's arrays hold more than the limit of {_MOST_ITEMS:,} items")
        return count

    def values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if kind == GGUFValueType.ARRAY:
            return [self.values(GGUFValueType(self.integer(4)), self.count()) for _ in range(count)]
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[kind])
        return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())


def _tensor_at(cursor: _Cursor, contents: Bytes, alignment: int) -> StoredTensor:
    """Its `start` is still relative to the first tensor's."""
    name, rank = cursor.string().decode(), cursor.integer(4)
    if not 0 < rank <= 4:
        raise ValueError(f"it is damaged: a tensor has {rank} dimensions")
    *sizes, number, offset = struct.unpack(f"<{rank}QIQ", cursor.take(8 * rank + 12))
    if (kind := _TYPE_NAMES.get(number, f"number {number}")) not in _TYPES:
        raise ValueError(f"tensor {name} has the block type {kind}; the supported ones are {', '.join(_TYPES)}")
    tensor_type = gguf.GGMLQuantizationType(number)
    if 0 in sizes or sizes[0] % gguf.GGML_QUANT_SIZES[tensor_type][0] or offset % max(alignment, 4):
        raise ValueError(f"tensor {name} is damaged: {kind} cannot have shape {sizes[::-1]} at {offset}")
    return StoredTensor(name, tensor_type, np.array(sizes, np.uint64), contents, offset)


def _by_name(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, value in pairs:
        if name in named:
            raise ValueError(f"it is damaged: its header has {name!r} twice")
        named[name] = value
    return named


def parse(contents: Bytes) -> Shard:
    """`contents` start with GGUF's four letters. Raises ValueError."""
    cursor = _Cursor(contents)
    cursor.take(4)
    if (version := cursor.integer(4)) not in (2, 3):
        cause = f"it has version {version} of GGUF" if version % 2**16 else "its byte order is big-endian"
        raise ValueError(f"{cause}, which is not supported")
    tensor_count, key_count = cursor.count(), cursor.count()
    values = _by_name(
        [(cursor.string().decode(), cursor.values(GGUFValueType(cursor.integer(4)), 1)[0]) for _ in range(key_count)]
    )
    alignment = values.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
        raise ValueError(f"its general.alignment is {alignment}, and must be a power of two")
    tensors = [_tensor_at(cursor, contents, alignment) for _ in range(tensor_count)]
    for tensor in tensors:
        tensor.start += cursor.place + -cursor.place % alignment
        if tensor.end > len(contents):
            raise ValueError(f"it is truncated: tensor {tensor.name} ends at byte {tensor.end:,} of {len(contents):,}")
    for tensor, following in itertools.pairwise(sorted(tensors, key=lambda each: each.start)):
        if following.start < tensor.end:
            raise ValueError(f"it is damaged: tensors {tensor.name} and {following.name} overlap")
    return Shard(values, _by_name([(tensor.name, tensor) for tensor in tensors]))
