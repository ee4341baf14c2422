"""A table that is too large for a GPU stays in its mapped file, and is written a few rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import gguf
import torch
from torch import Tensor

from torchwick._weights import quantized, tables
from torchwick._weights.gguf.file import FLOATS, GgufFile

_PIECE_ELEMENTS = 2**24


def rows_in(file: GgufFile, name: str) -> tables.Rows:
    kind, stored = file.tensors[name].tensor_type.name, file.bytes_of(name).flatten(1)
    return (
        tables.Rows({"weight": stored.view(FLOATS[kind])}) if kind in FLOATS else tables.Rows({"weight": stored}, kind)
    )


@dataclass
class WrittenTable:
    """The `gguf` package's writer takes it for an array."""

    name: str
    table: tables.HostTable
    block_type: str

    @property
    def shape(self) -> list[int]:
        return [self.table.num_embeddings, self.table.embedding_dim]

    @property
    def nbytes(self) -> int:
        rows, row_bytes = gguf.quant_shape_to_byte_shape(self.shape, gguf.GGMLQuantizationType[self.block_type])
        return int(rows * row_bytes)

    def _pieces(self) -> Iterator[Tensor]:
        for part in self.table.rows.parts.values():
            yield from part.split(max(_PIECE_ELEMENTS // self.table.embedding_dim, 1))

    def _bytes_of(self, piece: Tensor) -> Any:
        if self.table.rows.block_type:
            return piece
        if self.block_type in FLOATS:
            return piece.to(FLOATS[self.block_type]).contiguous().view(torch.uint8)
        return quantized.to_blocks(quantized.quantize(piece, self.block_type))

    def tofile(self, file: BinaryIO) -> None:
        for piece in self._pieces():
            self._bytes_of(piece).numpy().tofile(file)
