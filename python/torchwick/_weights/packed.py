"""Reads the quantised weights of safetensors checkpoints. Each becomes blocks that hold the same values.

`schemes.py` checks a checkpoint's settings, and chooses among these formats.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchwick._weights import quantized
from torchwick._weights.grids import Grid, Matrix, numbers_in
from torchwick._weights.grids import Tile as Tile
from torchwick._weights.locating import DTYPES

# Reads one of a weight's tensors, by what its name has in place of "weight". None if there is none.
Read = Callable[[str], Tensor | None]
# In a tile, it stands for all rows or all columns.
WHOLE = 2**31

_LONG_BLOCK, _SHORT_BLOCK = 128, 32
_EIGHT_BIT_FLOATS = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_WORDS = (torch.int8, torch.int16, torch.int32, torch.int64)


class Scheme(NamedTuple):
    """What a checkpoint's tensors do not show."""

    # Settings may give some layers a tile of their own. The shape of a layer's scales tells which it has.
    tiles: frozenset[Tile] = frozenset()
    # FP8: whether the scales divide.
    divides: bool = False
    # GPTQ: whether each zero point is stored less one, and whether GPTQModel is known to have subtracted that.
    lowers_zeros: bool = False
    borrows: bool = False
    # compressed-tensors: whether every weight must have zero points.
    needs_zeros: bool = False


class Weight(NamedTuple):
    """The bytes of its blocks, for each row. Without a block type, `rows` are floats."""

    rows: Tensor
    block_type: str | None

    @property
    def shape(self) -> list[int]:
        if self.block_type is None:
            return list(self.rows.shape)
        layout = quantized.FORMATS[self.block_type]
        return [*self.rows.shape[:-1], self.rows.shape[-1] // layout.block_bytes * layout.elements]


def _needed(read: Read, part: str, dtypes: tuple[torch.dtype, ...] | None = None) -> Tensor:
    tensor = read(part)
    if tensor is None:
        raise ValueError(f"it lacks its {part}")
    if dtypes and tensor.dtype not in dtypes:
        raise ValueError(f"its {part} has dtype {tensor.dtype}, which is not supported")
    return tensor


def _scales(read: Read, part: str) -> Grid:
    """A byte is an exponent, as in the MX formats."""
    scales = _needed(read, part)
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        scales = scales.view(torch.uint8)
    elif not scales.is_floating_point():
        raise ValueError(f"its {part} has dtype {scales.dtype}, which is not supported")
    if scales.dim() > 2:
        raise ValueError(f"its scales have shape {list(scales.shape)}, which is not that of a matrix")
    is_usual = scales.dtype in (torch.uint8, *DTYPES)
    return Grid.along_rows(part, scales) if is_usual else Grid.along_rows(None, scales.float())


def _floats(scales: Grid) -> Tensor:
    values = scales.values()
    return (values.float() - 127).exp2() if values.dtype == torch.uint8 else values.float()


def _tile_of(scales: Grid, rows: int, columns: int, tiles: frozenset[Tile]) -> Tile:
    clipped = {(min(height, rows), min(width, columns)) for height, width in tiles}
    fitting = [each for each in clipped if scales.shape == (-(-rows // each[0]), -(-columns // each[1]))]
    if len(fitting) != 1:
        sizes = " or ".join(str(list(each)) for each in sorted(clipped))
        raise ValueError(f"its scales have shape {list(scales.shape)}, for tiles of {sizes} in {[rows, columns]}")
    return fitting[0]


def _block_length(columns: int, group: int) -> int | None:
    return next((each for each in (_LONG_BLOCK, _SHORT_BLOCK) if group % each == 0 and columns % each == 0), None)


def _spread(values: Tensor, rows: int, columns: int, tile: Tile) -> Tensor:
    """From one for each tile to one for each element."""
    return values[torch.arange(rows) // tile[0]][:, torch.arange(columns) // tile[1]]


def _checked(bits: int) -> int:
    if bits not in (2, 4, 8):
        raise ValueError(f"it has {bits} bits, and only 2, 4 and 8 are supported")
    return bits


class _Zeros(NamedTuple):
    """Each zero point is a stored number, if there is any, plus `added`."""

    stored: Grid | None
    added: int = 0
    # How many rows count, where the last word of a column is padded.
    rows: int | None = None

    def values(self, like: Grid, bits: int) -> Tensor:
        stored = self.stored.values()[: self.rows].int() if self.stored else torch.zeros(like.shape, dtype=torch.int32)
        return torch.remainder(stored + self.added, 2**bits)


def _from_integers(
    levels: Grid, shape: tuple[int, int], scales: Grid, zeros: _Zeros, tiles: frozenset[Tile]
) -> Matrix | Tensor:
    """Each has a row for each output. Scales and zero points have a column for each group of inputs."""
    (rows, columns), bits = shape, levels.bits
    if levels.shape[0] != rows or levels.shape[1] < columns:
        raise ValueError(f"its levels have shape {list(levels.shape)}, and not {list(shape)}")
    tile, points = _tile_of(scales, rows, columns, tiles), zeros.values(scales, bits)
    if points.shape != scales.shape:
        raise ValueError(f"its zero points have shape {list(points.shape)}, and its scales {list(scales.shape)}")
    block = _block_length(columns, tile[1])
    if block and bits <= 4:
        return Matrix(
            f"INT4/{block}",
            [rows, columns],
            levels,
            scales.over(tile),
            zeros.stored and zeros.stored.over(tile),
            zeros.added,
        )
    # Q8_0 has signed levels, and a scale in f16.
    floats = _floats(scales)
    if block and bool((points == 128).all()) and floats.half().float().equal(floats):
        return Matrix("Q8_0", [rows, columns], levels, scales.over(tile))
    return (levels.values()[:, :columns] - _spread(points, rows, columns, tile)) * _spread(floats, rows, columns, tile)


def _tiles_by_index(groups: Tensor | None, columns: int, otherwise: frozenset[Tile]) -> frozenset[Tile]:
    """`groups` has each input's group. compressed-tensors fills it with -1 where it is not used."""
    if groups is None or bool((groups == -1).all()):
        return otherwise
    size = max(int((groups == 0).sum()), 1)
    if not groups.long().equal(torch.arange(columns) // size):
        raise ValueError("its inputs are grouped by their activations (desc_act), which is not supported")
    return frozenset({(1, size)})


def _awq(read: Read, scheme: Scheme) -> Matrix | Tensor:
    def grid(part: str) -> Grid:
        """A word has the even ones of eight outputs, and then the odd ones."""
        words = _needed(read, part, (torch.int32,))
        return Grid.along_rows(part, words, 4)._replace(columns=[(words.shape[1], 8), (4, 1), (2, 4)]).T

    levels = grid("qweight")
    return _from_integers(levels, levels.shape, _scales(read, "scales").T, _Zeros(grid("qzeros")), scheme.tiles)


def _gptq_zeros(words: Tensor, bits: int, rows: int, scheme: Scheme) -> _Zeros:
    """For the first format, GPTQModel subtracts ones from a whole word, so a zero point of 0 borrows."""
    each_alone = _Zeros(Grid.along_rows("qzeros", words, bits).T, int(scheme.lowers_zeros), rows)
    ones = torch.full([words.itemsize], 255 // (2**bits - 1), dtype=torch.uint8).view(words.dtype)
    if not scheme.lowers_zeros or numbers_in(words + ones, bits).equal(numbers_in(words, bits) + 1 & 2**bits - 1):
        return each_alone
    if not scheme.borrows:
        raise ValueError(
            "it has zero points of 0, which programs store differently in GPTQ's first format, and its settings do "
            "not show that GPTQModel wrote it; use a checkpoint whose format is gptq_v2"
        )
    return _Zeros(Grid.along_rows(None, words + ones, bits).T, 0, rows)


def _gptq(read: Read, scheme: Scheme) -> Matrix | Tensor:
    words, zeros = _needed(read, "qweight", _WORDS), _needed(read, "qzeros", _WORDS)
    scales, groups, rows = _scales(read, "scales").T, read("g_idx"), words.shape[1]
    # A layer may have bits of its own. The last word of a row may be padded.
    bits = _checked(8 * zeros.itemsize * zeros.shape[1] // rows)
    levels = Grid.down_columns("qweight", words, bits).T
    columns = levels.shape[1] if groups is None else min(len(groups), levels.shape[1])
    tiles = _tiles_by_index(groups, columns, scheme.tiles)
    return _from_integers(levels, (rows, columns), scales, _gptq_zeros(zeros, bits, rows, scheme), tiles)


def _packed_integers(read: Read, scheme: Scheme) -> Matrix | Tensor:
    rows, columns = _needed(read, "weight_shape").tolist()
    words, scales = _needed(read, "weight_packed", (torch.int32,)), _scales(read, "weight_scale")
    bits, part = _checked(32 * words.shape[1] // columns), "weight_zero_point"
    if read(part) is None and not scheme.needs_zeros:
        zeros = _Zeros(None, 2 ** (bits - 1))
    elif (stored := _needed(read, part, (torch.int32, torch.int8))).dtype == torch.int8:
        # Older versions store them signed, and not packed.
        zeros = _Zeros(Grid.along_rows(part, stored), 2 ** (bits - 1))
    else:
        zeros = _Zeros(Grid.down_columns(part, stored, bits), 0, rows)
    tiles = _tiles_by_index(read("weight_g_idx"), columns, scheme.tiles)
    return _from_integers(Grid.along_rows("weight_packed", words, bits), (rows, columns), scales, zeros, tiles)


def _fp8(read: Read, scheme: Scheme) -> Matrix | Tensor:
    parts = [each for each in ("weight_scale_inv", "weight_scale") if read(each) is not None]
    if len(parts) != 1:
        raise ValueError("it must have either a weight_scale_inv or a weight_scale")
    levels, scales = _needed(read, "weight", _EIGHT_BIT_FLOATS), _scales(read, parts[0])
    if levels.dim() != 2:
        raise ValueError(f"it has {levels.dim()} dimensions, and is not an FP8 matrix")
    rows, columns = levels.shape
    tile = _tile_of(scales, rows, columns, scheme.tiles)
    if levels.dtype == torch.float8_e4m3fn and (block := _block_length(columns, tile[1])):
        grid = Grid.along_rows("weight", levels)
        return Matrix(f"FP8/{block}", [rows, columns], grid, scales.over(tile), scales_divide=scheme.divides)
    floats = _floats(scales)
    return levels.float() * _spread(floats.reciprocal() if scheme.divides else floats, rows, columns, tile)


def _mxfp4(read: Read, _: Scheme) -> Matrix:
    blocks, scales = (
        _needed(read, "blocks", (torch.uint8,)),
        _needed(read, "scales", (torch.uint8, torch.float8_e8m0fnu)),
    )
    if blocks.shape != (*scales.shape, _SHORT_BLOCK // 2) or scales.dim() < 2:
        raise ValueError(f"its blocks have shape {list(blocks.shape)}, and its scales {list(scales.shape)}")
    levels, exponents = (
        Grid.along_rows("blocks", blocks.flatten(-2), 4),
        Grid.along_rows("scales", scales.view(torch.uint8)),
    )
    return Matrix("MXFP4", [*scales.shape[:-1], levels.shape[1]], levels, exponents.over((1, _SHORT_BLOCK)))


class Format(NamedTuple):
    # It gives floats where no block type holds the values.
    describe: Callable[[Read, Scheme], Matrix | Tensor]
    # What the names of a weight's tensors end in, after the joint.
    parts: tuple[str, ...]
    joint: str = "."


AWQ = Format(_awq, ("qweight", "qzeros", "scales"))
GPTQ = Format(_gptq, (*AWQ.parts, "g_idx"))
FP8 = Format(_fp8, ("weight_scale_inv", "weight_scale"))
MXFP4 = Format(_mxfp4, ("blocks", "scales"), joint="_")
PACKED_INTEGERS = Format(
    _packed_integers, ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")
)


class Packing:
    """One checkpoint's way of storing weights."""

    def __init__(self, form: Format, scheme: Scheme) -> None:
        self._pattern = re.compile(rf"(.*){re.escape(form.joint)}({'|'.join(form.parts)})")
        self.format, self.scheme = form, scheme

    def weight_of(self, key: str) -> str | None:
        """The name that the weight would have had in a plain checkpoint, if `key` is a part of a quantised one."""
        found = self._pattern.fullmatch(key)
        return found and (f"{found[1]}.weight" if self.format.joint == "." else found[1])

    def stem_of(self, name: str) -> str:
        """How the names of a weight's tensors start."""
        return name.removesuffix(".weight") + self.format.joint

    def describe(self, name: str, read: Read) -> Matrix | Tensor:
        """`read` takes whole names."""
        try:
            return self.format.describe(lambda part: read(self.stem_of(name) + part), self.scheme)
        except (ValueError, RuntimeError, IndexError, ZeroDivisionError) as error:
            raise ValueError(f"{name}: {error}") from None

    def unpack(self, name: str, read: Read) -> Weight:
        found = self.describe(name, read)
        return Weight(found.blocks(), found.block_type) if isinstance(found, Matrix) else Weight(found, None)
