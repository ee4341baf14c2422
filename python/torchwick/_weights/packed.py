"""Reads the quantised weights of safetensors checkpoints. Each becomes blocks that hold the same values.

`schemes.py` checks a checkpoint's settings, and chooses among these formats.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchwick._weights import quantized

# Reads one of a weight's tensors, by what its name has in place of "weight". None if there is none.
Read = Callable[[str], Tensor | None]
# The rows and columns that share a scale. WHOLE stands for all of them.
Tile = tuple[int, int]
WHOLE = 2**31

# AWQ packs eight levels into a word in this order.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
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


def _scales(read: Read, part: str) -> Tensor:
    """A byte is an exponent, as in the MX formats."""
    scales = _needed(read, part)
    if scales.dtype == torch.uint8:
        return (scales.float() - 127).exp2()
    if not scales.is_floating_point():
        raise ValueError(f"its {part} has dtype {scales.dtype}, which is not supported")
    return scales.float()


def _tile_of(scales: Tensor, rows: int, columns: int, tiles: frozenset[Tile]) -> Tile:
    shape = (*scales.shape, 1, 1)[: max(scales.dim(), 2)]
    clipped = {(min(height, rows), min(width, columns)) for height, width in tiles}
    fitting = [each for each in clipped if shape == (-(-rows // each[0]), -(-columns // each[1]))]
    if len(fitting) != 1:
        sizes = " or ".join(str(list(each)) for each in sorted(clipped))
        raise ValueError(f"its scales have shape {list(scales.shape)}, for tiles of {sizes} in {[rows, columns]}")
    return fitting[0]


def _block_length(columns: int, group: int) -> int | None:
    return next((each for each in (_LONG_BLOCK, _SHORT_BLOCK) if group % each == 0 and columns % each == 0), None)


def _spread(values: Tensor, rows: int, columns: int, tile: Tile, block: int) -> Tensor:
    """From one for each tile to one for each block of a row."""
    by_row = values.reshape(-(-rows // tile[0]), -(-columns // tile[1]))[torch.arange(rows) // tile[0]]
    return by_row[:, torch.arange(0, columns, block) // tile[1]]


def _joined(words: Tensor, levels: Tensor) -> Tensor:
    return torch.cat([words.contiguous().unsqueeze(-1).view(torch.uint8), levels.view(*words.shape, -1)], -1).flatten(1)


def _levels(words: Tensor, bits: int = 4) -> Tensor:
    """Along the last dimension, the low bits of each byte first."""
    if bits not in (2, 4, 8):
        raise ValueError(f"it has {bits} bits, and only 2, 4 and 8 are supported")
    stored = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    return torch.stack([stored >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=-1).flatten(-2)


def _halves_paired(levels: Tensor) -> Tensor:
    """As GGUF has them: of each 32, the first 16 lie in the low bits."""
    runs: Tensor = levels.unflatten(-1, (-1, 2, 16))
    return (runs[..., 0, :] + 16 * runs[..., 1, :]).flatten(-2)


def _from_integers(levels: Tensor, bits: int, scales: Tensor, zeros: Tensor, tiles: frozenset[Tile]) -> Weight:
    """Each has a row for each output. The last two have a column for each group of inputs."""
    rows, columns = levels.shape
    tile = _tile_of(scales, rows, columns, tiles)
    if zeros.shape != scales.shape:
        raise ValueError(f"its zero points have shape {list(zeros.shape)}, and its scales {list(scales.shape)}")
    block = _block_length(columns, tile[1])
    if block and bits <= 4:
        scales, zeros = (_spread(each, rows, columns, tile, block) for each in (scales, zeros.int()))
        words = scales.view(torch.int32) & ~31 | zeros
        return Weight(_joined(words, _halves_paired(levels).contiguous()), f"INT4/{block}")
    # Q8_0 has signed levels, and a scale in f16.
    if block and bool((zeros == 128).all()) and scales.half().float().equal(scales):
        halves = _spread(scales.half(), rows, columns, tile, _SHORT_BLOCK)
        return Weight(_joined(halves, (levels ^ 128).contiguous()), "Q8_0")
    scales, zeros = (_spread(each, rows, columns, tile, 1) for each in (scales, zeros.int()))
    return Weight((levels - zeros) * scales, None)


def _tiles_by_index(groups: Tensor | None, columns: int, otherwise: frozenset[Tile]) -> frozenset[Tile]:
    """`groups` has each input's group. compressed-tensors fills it with -1 where it is not used."""
    if groups is None or bool((groups == -1).all()):
        return otherwise
    size = max(int((groups == 0).sum()), 1)
    if not groups.long().equal(torch.arange(columns) // size):
        raise ValueError("its inputs are grouped by their activations (desc_act), which is not supported")
    return frozenset({(1, size)})


def _awq(read: Read, scheme: Scheme) -> Weight:
    levels, zeros = (
        _levels(_needed(read, part, (torch.int32,))).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T
        for part in ("qweight", "qzeros")
    )
    return _from_integers(levels, 4, _scales(read, "scales").T, zeros, scheme.tiles)


def _gptq_zeros(words: Tensor, bits: int, scheme: Scheme) -> Tensor:
    """For the first format, GPTQModel subtracts ones from a whole word, so a zero point of 0 borrows."""
    each_alone = _levels(words, bits)
    if not scheme.lowers_zeros:
        return each_alone
    ones = torch.full([words.itemsize], 255 // (2**bits - 1), dtype=torch.uint8).view(words.dtype)
    zeros = _levels(words + ones, bits)
    if not scheme.borrows and not zeros.equal(each_alone + 1 & 2**bits - 1):
        raise ValueError(
            "it has zero points of 0, which programs store differently in GPTQ's first format, and its settings do "
            "not show that GPTQModel wrote it; use a checkpoint whose format is gptq_v2"
        )
    return zeros


def _gptq(read: Read, scheme: Scheme) -> Weight:
    words, zeros = _needed(read, "qweight", _WORDS).T, _needed(read, "qzeros", _WORDS)
    scales, groups = _scales(read, "scales").T, read("g_idx")
    # A layer may have bits of its own. The last word of a row may be padded.
    bits = 8 * zeros.itemsize * zeros.shape[1] // len(words)
    levels = _levels(words, bits)[:, : None if groups is None else len(groups)]
    tiles = _tiles_by_index(groups, levels.shape[1], scheme.tiles)
    return _from_integers(levels, bits, scales, _gptq_zeros(zeros, bits, scheme).T[: len(words)], tiles)


def _packed_integers(read: Read, scheme: Scheme) -> Weight:
    rows, columns = _needed(read, "weight_shape").tolist()
    words, scales = _needed(read, "weight_packed", (torch.int32,)), _scales(read, "weight_scale")
    bits = 32 * words.shape[1] // columns
    if read("weight_zero_point") is None and not scheme.needs_zeros:
        zeros = torch.full_like(scales, 2 ** (bits - 1))
    else:
        zeros = _needed(read, "weight_zero_point", (torch.int32, torch.int8))
        # Older versions store them signed, and not packed.
        zeros = zeros.int() + 2 ** (bits - 1) if zeros.dtype == torch.int8 else _levels(zeros.T, bits).T[:rows]
    tiles = _tiles_by_index(read("weight_g_idx"), columns, scheme.tiles)
    return _from_integers(_levels(words, bits)[:, :columns], bits, scales, zeros, tiles)


def _fp8(read: Read, scheme: Scheme) -> Weight:
    parts = [each for each in ("weight_scale_inv", "weight_scale") if read(each) is not None]
    if len(parts) != 1:
        raise ValueError("it must have either a weight_scale_inv or a weight_scale")
    levels, scales = _needed(read, "weight", _EIGHT_BIT_FLOATS), _scales(read, parts[0])
    if levels.dim() != 2:
        raise ValueError(f"it has {levels.dim()} dimensions, and is not an FP8 matrix")
    rows, columns = levels.shape
    tile = _tile_of(scales, rows, columns, scheme.tiles)
    block = _block_length(columns, tile[1]) if levels.dtype == torch.float8_e4m3fn else None
    scales = _spread(scales.reciprocal() if scheme.divides else scales, rows, columns, tile, block or 1)
    if block is None:
        return Weight(levels.float() * scales, None)
    return Weight(_joined(scales, levels.view(torch.uint8)), f"FP8/{block}")


def _mxfp4(read: Read, _: Scheme) -> Weight:
    levels = _halves_paired(_levels(_needed(read, "blocks", (torch.uint8,))))
    scales = _needed(read, "scales", (torch.uint8, torch.float8_e8m0fnu)).view(torch.uint8)
    return Weight(torch.cat([scales[..., None], levels], dim=-1).flatten(-2), "MXFP4")


class Format(NamedTuple):
    unpack: Callable[[Read, Scheme], Weight]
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

    def unpack(self, name: str, read: Read) -> Weight:
        """`read` takes whole names."""
        stem = name.removesuffix(".weight") + self.format.joint
        try:
            return self.format.unpack(lambda part: read(stem + part), self.scheme)
        except (ValueError, RuntimeError, IndexError, ZeroDivisionError) as error:
            raise ValueError(f"{name}: {error}") from None
