"""Keys or values in Q8_0 blocks. To torch they are floats of (rows, heads, slots, depth), and loads decode them.

Capacities are multiples of a group's blocks, so each head starts with a group, and its groups can be moved as bytes.
"""

import torch
from torch import Tensor

from torchwick._extension import native

BLOCK_TYPE = "Q8_0"
BLOCK_ELEMENTS, _FIELD_BYTES, _, _GROUP_BLOCKS = native.BLOCK_FORMATS[BLOCK_TYPE]
_GROUP_ELEMENTS: int = BLOCK_ELEMENTS * _GROUP_BLOCKS
_GROUP_BYTES: int = sum(_FIELD_BYTES) * _GROUP_BLOCKS


def _groups_for(count: int) -> int:
    return -(-count // _GROUP_ELEMENTS)


def bytes_for(count: int) -> int:
    return _groups_for(count) * _GROUP_BYTES


def _all_elements(keys: Tensor) -> Tensor:
    return keys.as_strided([keys.untyped_storage().nbytes() // keys.itemsize], [1], 0)


def can_grow(keys: Tensor) -> bool:
    """Whether these are the first slots of a tensor that `grown` made."""
    if native.block_format(keys) != BLOCK_TYPE or keys.storage_offset() != 0:
        return False
    rows, heads, _, depth = keys.shape
    head = _all_elements(keys).numel() // (rows * heads)
    return head % _GROUP_ELEMENTS == 0 and keys.stride() == (heads * head, head, depth, 1)


def grown(keys: Tensor, capacity: int, kept: int) -> Tensor:
    """Keeps the blocks of the first `kept` slots as they are."""
    rows, heads, _, depth = keys.shape
    if kept:
        groups = native.groups_of(_all_elements(keys)).view(rows, heads, -1, _GROUP_BYTES)
    else:
        groups = keys.new_empty(rows, heads, 0, _GROUP_BYTES, dtype=torch.uint8)
    groups = native.grown(groups, _groups_for(capacity * depth), _groups_for(kept * depth))
    return native.as_quantized(groups, BLOCK_TYPE, (rows, heads, capacity, depth), keys.dtype)
