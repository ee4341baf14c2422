"""Reads the quantised weights of safetensors checkpoints. Each becomes blocks that hold exactly the same values."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchwick._weights import quantized

# Reads one of a weight's tensors, by what its name has in place of "weight". None if there is none.
Read = Callable[[str], Tensor | None]

# AWQ packs eight levels into a word in this order.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_LONG_BLOCK, _SHORT_BLOCK = 128, 32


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


def _needed(read: Read, part: str) -> Tensor:
    tensor = read(part)
    if tensor is None:
        raise ValueError(f"it lacks its {part}")
    return tensor


def _block_length(columns: int, group: int) -> int | None:
    return next((each for each in (_LONG_BLOCK, _SHORT_BLOCK) if group % each == 0 and columns % each == 0), None)


def _spread(scales: Tensor, rows: int, columns: int, tile: tuple[int, int], block: int) -> Tensor:
    """From one for each tile to one for each block of a row."""
    if scales.shape != (-(-rows // tile[0]), -(-columns // tile[1])):
        raise ValueError(f"its scales have shape {list(scales.shape)}, for tiles of {list(tile)} in {[rows, columns]}")
    by_row = scales[torch.arange(rows) // tile[0]]
    return by_row[:, torch.arange(0, columns, block) // tile[1]]


def _joined(words: Tensor, levels: Tensor) -> Tensor:
    return torch.cat([words.contiguous().unsqueeze(-1).view(torch.uint8), levels.view(*words.shape, -1)], -1).flatten(1)


def _from_8_bit_floats(levels: Tensor, scales: Tensor, tile: Any) -> Weight:
    """Without a `tile`, there is one scale for each row, or for all."""
    if levels.dtype != torch.float8_e4m3fn or levels.dim() != 2:
        raise ValueError(f"it is a {levels.dtype} tensor of {levels.dim()} dimensions, and not an FP8 matrix")
    rows, columns = levels.shape
    if tile is None:
        scales, tile = scales.reshape(-1, 1), (1 if scales.numel() > 1 else rows, columns)
    block = _block_length(columns, tile[1])
    scales = _spread(scales.float(), rows, columns, tile, block or 1)
    if block is None:
        return Weight(levels.float() * scales, None)
    return Weight(_joined(scales, levels.view(torch.uint8)), f"FP8/{block}")


def _nibbles(words: Tensor) -> Tensor:
    """Along the last dimension, the low four bits of each byte first."""
    stored = words.contiguous().view(torch.uint8)
    return torch.stack([stored & 15, stored >> 4], dim=-1).flatten(-2)


def _halves_paired(levels: Tensor) -> Tensor:
    """As GGUF has them: of each 32, the first 16 lie in the low bits."""
    runs: Tensor = levels.unflatten(-1, (-1, 2, 16))
    return (runs[..., 0, :] + 16 * runs[..., 1, :]).flatten(-2)


def _from_4_bit_integers(levels: Tensor, scales: Tensor, zeros: Tensor) -> Weight:
    """Each has a row for each output. The last two have a column for each group of inputs."""
    rows, columns = levels.shape
    if columns % scales.shape[1]:
        raise ValueError(f"its {columns} inputs do not fall into {scales.shape[1]} equal groups")
    tile = 1, columns // scales.shape[1]
    block = _block_length(columns, tile[1])
    scales, zeros = (_spread(each, rows, columns, tile, block or 1) for each in (scales.float(), zeros.int()))
    if block is None:
        return Weight((levels - zeros) * scales, None)
    return Weight(_joined(scales.view(torch.int32) & ~31 | zeros, _halves_paired(levels).contiguous()), f"INT4/{block}")


def _in_groups(levels: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor | None) -> Weight:
    if groups is not None and not groups.long().equal(torch.arange(len(groups)) * scales.shape[1] // len(groups)):
        raise ValueError("its inputs are grouped by their activations (desc_act), which is not supported")
    return _from_4_bit_integers(levels, scales, zeros)


def _awq(read: Read, _: Any) -> Weight:
    levels, zeros = (
        _nibbles(_needed(read, part)).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T
        for part in ("qweight", "qzeros")
    )
    return _from_4_bit_integers(levels, _needed(read, "scales").T, zeros)


def _gptq(read: Read, settings: Any) -> Weight:
    """Its first format stores each zero less one."""
    zeros = _nibbles(_needed(read, "qzeros")).T
    if "gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format")):
        zeros = (zeros + 1) & 15
    return _in_groups(_nibbles(_needed(read, "qweight").T), _needed(read, "scales").T, zeros, read("g_idx"))


def _packed_integers(read: Read, _: Any) -> Weight:
    rows, columns = _needed(read, "weight_shape").tolist()
    scales, zeros = _needed(read, "weight_scale"), read("weight_zero_point")
    zeros = torch.full_like(scales, 8) if zeros is None else _nibbles(zeros.T).T[:rows]
    return _in_groups(_nibbles(_needed(read, "weight_packed"))[:, :columns], scales, zeros, read("weight_g_idx"))


def _fp8(read: Read, settings: Any) -> Weight:
    scales = read("weight_scale_inv")
    scales = _needed(read, "weight_scale") if scales is None else scales
    return _from_8_bit_floats(_needed(read, "weight"), scales, settings.get("weight_block_size"))


def _mxfp4(read: Read, _: Any) -> Weight:
    levels = _halves_paired(_nibbles(_needed(read, "blocks")))
    return Weight(torch.cat([_needed(read, "scales")[..., None], levels], dim=-1).flatten(-2), "MXFP4")


class Packing:
    """One checkpoint's way of storing weights. `parts` match the ends of the names of a quantised weight's tensors."""

    def __init__(self, parts: str, unpack: Callable[[Read, Any], Weight], settings: Any, joint: str = ".") -> None:
        self._pattern = re.compile(rf"(.*){re.escape(joint)}({parts})")
        self._unpack, self._settings, self._joint = unpack, settings, joint

    def weight_of(self, key: str) -> str | None:
        """The name that the weight would have had in a plain checkpoint, if `key` is a part of a quantised one."""
        found = self._pattern.fullmatch(key)
        return found and (f"{found[1]}.weight" if self._joint == "." else found[1])

    def unpack(self, name: str, read: Read) -> Weight:
        """`read` takes whole names."""
        stem = name.removesuffix(".weight") + self._joint
        try:
            return self._unpack(lambda part: read(stem + part), self._settings)
        except (ValueError, RuntimeError, IndexError) as error:
            raise ValueError(f"{name}: {error}") from None


def _of_compressed_tensors(settings: Any) -> Packing | None:
    schemes = [group.get("weights") or {} for group in settings.get("config_groups", {}).values()]
    kinds = {(each.get("type"), each.get("num_bits")) for each in schemes}
    if settings.get("transform_config") or settings.get("sparsity_config", {}).get("format", "dense") != "dense":
        return None
    is_in_order = all(each.get("actorder") in (None, False, "weight", "static") for each in schemes)
    if kinds == {("int", 4)} and settings.get("format") == "pack-quantized" and is_in_order:
        return Packing("weight_(packed|scale|shape|zero_point|g_idx)|input_scale", _packed_integers, settings)
    tiles = {tuple(each.get("block_structure") or ()) if each.get("strategy") != "group" else None for each in schemes}
    if kinds == {("float", 8)} and len(tiles) == 1 and None not in tiles:
        return Packing("weight_scale|input_scale", _fp8, {"weight_block_size": tiles.pop() or None})
    return None


def packing_of(settings: Any) -> Packing | None:
    """For a checkpoint's `quantization_config`. None if we do not read its kind."""
    method, bits = settings.get("quant_method"), settings.get("bits", settings.get("w_bit"))
    if method == "awq" and bits == 4 and str(settings.get("version", "gemm")).lower() == "gemm":
        return Packing("qweight|qzeros|scales", _awq, settings)
    if method == "gptq" and bits == 4 and str(settings.get("checkpoint_format") or "gptq").startswith("gptq"):
        return Packing("qweight|qzeros|scales|g_idx", _gptq, settings)
    if method == "fp8":
        return Packing("weight_scale_inv|weight_scale|input_scale|activation_scale", _fp8, settings)
    if method == "mxfp4":
        return Packing("blocks|scales", _mxfp4, settings, joint="_")
    return _of_compressed_tensors(settings) if method == "compressed-tensors" else None
