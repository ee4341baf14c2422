"""How much of a rank's GPU its cache gets."""

from collections.abc import Callable
from typing import Any

from torchwick import _device
from torchwick._weights.fitting import WORKING_BYTES

# Where the GPU's memory is the system's, other programs need it too.
_MOST_SHARED_BYTES = 2 * 2**30
_RECURRENT_SHARE = 1 / 3


def _room(config: Any) -> int:
    """Ranks on one adapter see the same free memory, so each takes only its share of that."""
    _device.empty_cache()
    free, total = _device.mem_get_info()
    sharers: int = -(-config.parallel_config.local_world_size // _device.device_count())
    allowed = int(config.cache_config.resolved_gpu_memory_utilization * total) - _device.memory_reserved()
    room = min(free // sharers, allowed)
    return room - min(WORKING_BYTES, room // 4)


def _holds_back(config: Any) -> bool:
    return config.cache_config.gpu_memory_utilization is None and _device.get_device_properties().kind != "discrete"


def most_binding_bytes() -> int:
    return min(_device.get_device_properties().max_binding_bytes, 2**31)


def sequences(config: Any, row_bytes: list[int], rows_for: Callable[[int], int]) -> int:
    """How many requests can run at once, where a row of each layer's recurrent state takes one of `row_bytes`."""
    most: int = config.scheduler_config.max_num_seqs
    if not row_bytes:
        return most
    room = min(int(_room(config) * _RECURRENT_SHARE), _MOST_SHARED_BYTES if _holds_back(config) else 2**63)
    rows = min(room // sum(row_bytes), most_binding_bytes() // max(row_bytes))
    return next((count for count in range(most, 1, -1) if rows_for(count) <= rows), 1)


def cache_bytes(config: Any, groups: list[Any], block_bytes: int, most_blocks: int, other_bytes: int) -> int:
    """`block_bytes` are those of one block in all buffers, and `other_bytes` come out of the same memory."""
    # In each table one more block holds drafts, and one is vLLM's empty block.
    context: int = sum(group.max_allocated_blocks_per_request(config) + 1 for group in groups) + 1
    fitting = (_room(config) - other_bytes) // block_bytes
    blocks: int = min(fitting, context * config.scheduler_config.max_num_seqs, most_blocks)
    if _holds_back(config):
        blocks = min(blocks, max(_MOST_SHARED_BYTES // block_bytes, context))
    return max(blocks, 0) * block_bytes
