"""Says where a quantised matrix's levels, scales and zero points lie. csrc/weights makes its blocks."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchwick._extension import core, native
from torchwick._weights.locating import DTYPES

# A count and a stride for each axis, with the outermost first.
Axes = list[tuple[int, int]]
# The rows and columns that share a scale.
Tile = tuple[int, int]


def _count(axes: Axes) -> int:
    return math.prod(count for count, _ in axes)


def numbers_in(words: Tensor, bits: int) -> Tensor:
    """Along the last dimension, the low bits of each byte first."""
    stored = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    return torch.stack([stored >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=-1).flatten(-2)


class Grid(NamedTuple):
    """A matrix of numbers in a tensor, which may hold several in each of its elements."""

    # What the tensor's name ends in. None for one that has been computed.
    part: str | None
    tensor: Tensor
    bits: int
    rows: Axes
    columns: Axes

    @staticmethod
    def along_rows(part: str | None, tensor: Tensor, bits: int | None = None) -> "Grid":
        """An element's numbers are neighbours in a row. Without `bits`, each is one number."""
        bits = bits or 8 * tensor.itemsize
        rows, words = (
            (*tensor.shape, 1, 1)[:2] if tensor.dim() <= 2 else (math.prod(tensor.shape[:-1]), tensor.shape[-1])
        )
        columns = words * 8 * tensor.itemsize // bits
        return Grid(part, tensor, bits, [(rows, columns)], [(columns, 1)])

    @staticmethod
    def down_columns(part: str, tensor: Tensor, bits: int) -> "Grid":
        (words, columns), count = tensor.shape, 8 * tensor.itemsize // bits
        return Grid(part, tensor, bits, [(words, columns * count), (count, 1)], [(columns, count)])

    @property
    def shape(self) -> tuple[int, int]:
        return _count(self.rows), _count(self.columns)

    @property
    def T(self) -> "Grid":
        return self._replace(rows=self.columns, columns=self.rows)

    def over(self, tile: Tile) -> "Grid":
        """Each number then stands for all the elements of a tile."""
        return self._replace(rows=[*self.rows, (tile[0], 0)], columns=[*self.columns, (tile[1], 0)])

    def values(self) -> Tensor:
        is_packed = self.bits != 8 * self.tensor.itemsize
        flat = (numbers_in(self.tensor, self.bits) if is_packed else self.tensor).contiguous().flatten()
        counts, strides = zip(*self.rows, *self.columns, strict=True)
        return flat.as_strided(counts, strides, flat.storage_offset()).reshape(self.shape)


class Matrix(NamedTuple):
    """As csrc/plan/source.h describes it. Its rows are those of `shape`'s leading dimensions."""

    block_type: str
    shape: list[int]
    levels: Grid
    scales: Grid
    zeros: Grid | None = None
    added_to_zeros: int = 0
    scales_divide: bool = False

    @property
    def grids(self) -> list[Grid]:
        return [each for each in (self.levels, self.scales, self.zeros) if each]

    def at(self, address_of: Callable[[int], int]) -> core.PackedMatrix:
        """`address_of` takes the number of one of its `grids`."""
        grids = [
            core.Grid(address=address_of(number), bits=each.bits, rows=each.rows, columns=each.columns)
            for number, each in enumerate(self.grids)
        ]
        return core.PackedMatrix(
            rows=math.prod(self.shape[:-1]),
            columns=self.shape[-1],
            levels=grids[0],
            scales=grids[1],
            zeros=grids[2] if self.zeros else core.Grid(),
            scale_dtype=DTYPES.get(self.scales.tensor.dtype, core.DType.BYTES),
            scales_divide=self.scales_divide,
            added_to_zeros=self.added_to_zeros,
        )

    def blocks(self) -> Tensor:
        """The bytes of each row."""
        tensors = [each.tensor.contiguous() for each in self.grids]
        rows = native.unpack_blocks(self.at(lambda number: number * core.FILE_SPAN), self.block_type, tensors)
        return rows.view(*self.shape[:-1], -1)
