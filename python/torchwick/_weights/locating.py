"""Says where a loaded weight lies in its files, so that C++ can read it again without torch."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torchwick._extension import core, native
from torchwick._weights import quantized

DTYPES = {torch.float32: core.DType.F32, torch.float16: core.DType.F16, torch.bfloat16: core.DType.BF16}


class Extent(NamedTuple):
    """A stored tensor."""

    file: Path
    offset: int
    size: int
    # The name of a block type, or the dtype.
    kind: str | torch.dtype


def _as_strides(addresses: Tensor) -> tuple[list[int], list[tuple[int, int]]]:
    """Finds the axes along which they go in equal steps. Returns the addresses that those start from, and the axes."""
    axes: list[tuple[int, int]] = []
    while len(addresses) > 1:
        steps = addresses.diff()
        count = math.gcd(len(addresses), *((steps != steps[0]).nonzero().flatten() + 1).tolist())
        if count == 1:
            break
        axes.insert(0, (count, int(steps[0])))
        addresses = addresses[::count]
    return addresses.tolist(), axes


def source_of(
    tensor: Tensor,
    extents: Sequence[Extent],
    order: tuple[Tensor, list[int]] | None = None,
    change: core.Change = core.Change.NONE,
) -> core.Source | None:
    """`order` numbers the pieces that make the tensor's memory, and counts each extent's. Without one, they are joined.

    None if the loader has done more than move bytes and cast floats.
    """
    (kind, *others), block_type = {each.kind for each in extents}, native.block_format(tensor)
    is_cast = kind in DTYPES and tensor.dtype in DTYPES and block_type is None
    if others or not (is_cast or kind == (block_type or tensor.dtype)):
        return None
    numbers, counts = order or (None, [each.size // math.gcd(*(one.size for one in extents)) for each in extents])
    files, piece = list(dict.fromkeys(each.file for each in extents)), extents[0].size // counts[0]
    firsts = [files.index(each.file) * core.FILE_SPAN + each.offset for each in extents]
    every = torch.cat([first + piece * torch.arange(n, device="cpu") for first, n in zip(firsts, counts, strict=True)])
    starts, axes = _as_strides(every if numbers is None else every[numbers])
    if axes and axes[-1][1] == piece:
        piece *= axes.pop()[0]
    source = core.Source(files=[each.absolute() for each in files], piece_bytes=piece, starts=starts, axes=axes)
    if isinstance(kind, torch.dtype) and is_cast:
        source.stored, source.kept, source.change = DTYPES[kind], DTYPES[tensor.dtype], change
    if block_type and quantized.FORMATS[block_type].book_bytes:
        source.contents = quantized.code_book(block_type).numpy().tobytes()
    return source


def turned(source: core.Source, tensor: Tensor, itemsize: int) -> core.Source:
    """For experts that are stored whole as (inputs, outputs), and whose memory runs along the inputs."""
    experts, inputs, outputs = tensor.shape
    source.piece_bytes = itemsize
    source.axes = [(experts, inputs * outputs * itemsize), (outputs, itemsize), (inputs, outputs * itemsize)]
    return source
