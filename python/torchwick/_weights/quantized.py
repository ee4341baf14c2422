"""Makes quantised tensors: float tensors to torch, whose storage on the device holds GGUF's blocks."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from torchwick._extension import native
from torchwick._weights.rounding import ROUNDINGS


class BlockFormat(NamedTuple):
    """As csrc/ir/blocks.h describes it."""

    elements: int
    field_bytes: list[int]
    book_bytes: int
    group_blocks: int

    @property
    def block_bytes(self) -> int:
        return sum(self.field_bytes)

    def bytes_for(self, count: int) -> int:
        groups, chapters = -(-count // (self.elements * self.group_blocks)), -(-count // _CHAPTER)
        return groups * self.group_blocks * self.block_bytes + chapters * self.book_bytes


FORMATS = {name: BlockFormat(*facts) for name, facts in native.BLOCK_FORMATS.items()}
MOST_ELEMENTS = 2**31 - 1
# Tensors are made a chapter at a time, which bounds the temporaries.
_CHAPTER: int = native.CHAPTER_ELEMENTS


@functools.cache
def code_book(block_type: str) -> Tensor:
    """A byte for each level. The IQ1 types' -1, 0 and 1 become 0, 1 and 2."""
    import gguf

    decoder = getattr(gguf.quants, block_type)
    decoder.init_grid()
    levels = torch.from_numpy(decoder.grid).flatten()
    return (levels - levels.min().clamp(max=0)).to(torch.uint8)


def _word_for(layout: BlockFormat) -> torch.dtype:
    """Pairs of bytes move twice as fast."""
    return torch.uint8 if any(size % 2 for size in layout.field_bytes) else torch.int16


def grouped(blocks: Tensor, layout: BlockFormat) -> Tensor:
    """Puts rows of block bytes in the device's order."""
    if missing := -len(blocks) % layout.group_blocks:
        blocks = torch.cat([blocks, blocks.new_zeros(missing, blocks.shape[1])])
    groups = blocks.view(_word_for(layout)).unflatten(0, (-1, layout.group_blocks))
    parts = groups.split([size // groups.itemsize for size in layout.field_bytes if size], dim=2)
    return torch.cat([part.flatten(1) for part in parts], dim=1).view(torch.uint8).flatten()


def _memory(size: int, in_host: bool) -> Tensor:
    memory: Tensor = (
        native.bytes_in_host_memory(size) if in_host else torch.empty(size, dtype=torch.uint8, device="webgpu")
    )
    return memory


def empty(shape: Sequence[int], dtype: torch.dtype, in_host: bool) -> Tensor:
    """Floats, on the device or in host memory."""
    return _memory(math.prod(shape) * dtype.itemsize, in_host).view(dtype).view(tuple(shape)).detach()


def from_pieces(
    stored: Sequence[Tensor],
    order: tuple[Tensor, list[int]],
    block_type: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    in_host: bool,
) -> Tensor:
    """`stored` has the bytes of a file's tensors. `order` numbers the pieces to take, and counts each tensor's."""
    layout, (numbers, counts) = FORMATS[block_type], order
    memory = _memory(layout.bytes_for(math.prod(shape)), in_host)
    book = code_book(block_type) if layout.book_bytes else None
    native.upload_blocks(memory, block_type, book, [each.contiguous() for each in stored], numbers, sum(counts))
    return native.as_quantized(memory, block_type, shape, dtype)


def from_blocks(
    data: Tensor, block_type: str, shape: Sequence[int], dtype: torch.dtype, in_host: bool = False
) -> Tensor:
    """`data` is the bytes that a GGUF file would hold."""
    return from_pieces([data], (torch.tensor([0], device="cpu"), [1]), block_type, shape, dtype, in_host)


def _ungrouped_chapters(tensor: Tensor, layout: BlockFormat) -> Iterator[Tensor]:
    for chapter in native.groups_of(tensor).split(layout.bytes_for(_CHAPTER)):
        groups = chapter[layout.book_bytes :].cpu().view(-1, layout.group_blocks * layout.block_bytes)
        fields = groups.split([layout.group_blocks * size for size in layout.field_bytes if size], dim=1)
        yield torch.cat([field.unflatten(1, (layout.group_blocks, -1)) for field in fields], dim=2).flatten(0, 1)


def to_blocks(tensor: Tensor) -> Tensor:
    """What `from_blocks` takes, on the CPU."""
    layout = FORMATS[cast(str, native.block_format(tensor))]
    return torch.cat(list(_ungrouped_chapters(tensor.detach(), layout)))[: tensor.numel() // layout.elements]


def quantize(tensor: Tensor, block_type: str, dtype: torch.dtype | None = None, in_host: bool = False) -> Tensor:
    """On the device and a piece at a time, wherever the tensor is."""
    layout = FORMATS[block_type]
    memory, filled = _memory(layout.bytes_for(tensor.numel()), in_host), 0
    for piece in tensor.detach().flatten().split(_CHAPTER):
        groups = grouped(ROUNDINGS[block_type](piece.to("webgpu").float().view(-1, layout.elements)), layout)
        memory[filled : filled + len(groups)].copy_(groups)
        filled += len(groups)
    return native.as_quantized(memory, block_type, tensor.shape, dtype or tensor.dtype)


def place(tensor: Tensor, block_type: str | None, dtype: torch.dtype, in_host: bool) -> Tensor:
    """Makes a weight of the device from any tensor. One that has this block type already keeps its blocks."""
    if block_type and block_type == native.block_format(tensor):
        groups = native.groups_of(tensor)
        return native.as_quantized(_memory(len(groups), in_host).copy_(groups), block_type, tensor.shape, dtype)
    if block_type:
        return quantize(tensor, block_type, dtype, in_host)
    if not in_host or tensor.numel() == 0:
        return tensor.detach().to("webgpu", dtype)
    floats = empty(tensor.shape, dtype, in_host)
    for part, values in zip(floats.view(-1).split(_CHAPTER), tensor.detach().flatten().split(_CHAPTER), strict=True):
        part.copy_(values.to(dtype))
    return floats


def stored_bytes(tensor: Tensor) -> int:
    block_type = native.block_format(tensor)
    return tensor.nbytes if block_type is None else FORMATS[block_type].bytes_for(tensor.numel())
