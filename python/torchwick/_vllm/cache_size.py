"""How much of a rank's GPU its cache gets."""

from typing import Any

from torchwick import _device

# For the temporaries of the largest forward pass, and the sampler's logits.
_WORKING_BYTES = 512 * 2**20
# Where the GPU's memory is the system's, other programs need it too.
_MOST_SHARED_BYTES = 2 * 2**30


def _room(config: Any) -> int:
    """Ranks on one adapter see the same free memory, so each takes only its share of that."""
    _device.empty_cache()
    free, total = _device.mem_get_info()
    sharers: int = -(-config.parallel_config.local_world_size // _device.device_count())
    allowed = int(config.cache_config.resolved_gpu_memory_utilization * total) - _device.memory_reserved()
    room = min(free // sharers, allowed)
    return room - min(_WORKING_BYTES, room // 4)


def cache_bytes(config: Any, block_bytes: int, most_blocks: int) -> int:
    """`block_bytes` are those of one block in all of the rank's layers."""
    # One more block holds drafts, and another is vLLM's empty one.
    context: int = -(-config.model_config.max_model_len // config.cache_config.block_size) + 2
    blocks: int = min(_room(config) // block_bytes, context * config.scheduler_config.max_num_seqs, most_blocks)
    if config.cache_config.gpu_memory_utilization is None and _device.get_device_properties().kind != "discrete":
        blocks = min(blocks, max(_MOST_SHARED_BYTES // block_bytes, context))
    return max(blocks, 0) * block_bytes
