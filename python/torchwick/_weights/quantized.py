"""Makes quantised tensors: float tensors to torch, whose storage on the device holds GGUF's blocks."""

import math
from collections.abc import Iterable, Sequence

import torch

from torchwick._extension import native

# Bounds the temporaries. It is a whole number of groups in every format.
_PIECE_ELEMENTS = 2**24


def _grouped(blocks: torch.Tensor, fields: Sequence[int]) -> torch.Tensor:
    """Reorders rows of block bytes as csrc/ir/blocks.h describes. Every field is an even number of bytes."""
    if missing := -len(blocks) % native.GROUP_BLOCKS:
        blocks = torch.cat([blocks, blocks.new_zeros(missing, blocks.shape[1])])
    groups = blocks.view(torch.int16).unflatten(0, (-1, native.GROUP_BLOCKS))
    parts = groups.split([size // 2 for size in fields if size], dim=2)
    return torch.cat([part.flatten(1) for part in parts], dim=1).view(torch.uint8).flatten()


def _bytes_for(count: int, block_type: str) -> int:
    elements, fields = native.BLOCK_FORMATS[block_type]
    return int(-(-count // (elements * native.GROUP_BLOCKS)) * native.GROUP_BLOCKS * sum(fields))


def _assemble(
    pieces: Iterable[torch.Tensor], block_type: str, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    memory = torch.empty(_bytes_for(math.prod(shape), block_type), dtype=torch.uint8, device="webgpu")
    filled = 0
    for piece in pieces:
        groups = _grouped(piece, native.BLOCK_FORMATS[block_type][1])
        memory[filled : filled + len(groups)].copy_(groups)
        filled += len(groups)
    tensor: torch.Tensor = native.as_quantized(memory, block_type, shape, dtype)
    return tensor


def from_blocks(data: torch.Tensor, block_type: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """`data` is the bytes that a GGUF file would hold."""
    elements, fields = native.BLOCK_FORMATS[block_type]
    blocks = data.reshape(math.prod(shape) // elements, sum(fields))
    return _assemble(blocks.split(_PIECE_ELEMENTS // elements), block_type, shape, dtype)


def _blocks_of(values: torch.Tensor, block_type: str) -> torch.Tensor:
    """Q8_0 is symmetric. Q4_0 has one more level below zero than above, and gives it to the largest weight."""
    if block_type == "Q8_0":
        scale = values.abs().amax(1, keepdim=True) / 127
    else:
        scale = values.gather(1, values.abs().argmax(1, keepdim=True)) / -8
    steps = values * scale.reciprocal().masked_fill(scale == 0, 0)
    if block_type == "Q8_0":
        levels = (steps + 0.5 * steps.sign()).to(torch.int8).view(torch.uint8)
    else:
        low, high = (steps + 8.5).clamp(0, 15).int().chunk(2, dim=1)
        levels = (low + 16 * high).to(torch.uint8)
    return torch.cat([scale.half().view(torch.uint8), levels], dim=1)


def quantize(tensor: torch.Tensor, block_type: str, dtype: torch.dtype | None = None) -> torch.Tensor:
    """To Q8_0 or Q4_0, on the device and a piece at a time, wherever the tensor is."""
    pieces = tensor.detach().flatten().split(_PIECE_ELEMENTS)
    blocks = (_blocks_of(piece.to("webgpu").float().view(-1, 32), block_type) for piece in pieces)
    return _assemble(blocks, block_type, tensor.shape, dtype or tensor.dtype)


def stored_bytes(tensor: torch.Tensor) -> int:
    block_type = native.block_format(tensor)
    return tensor.nbytes if block_type is None else _bytes_for(tensor.numel(), block_type)
