"""Sorts a model's layers into vLLM's cache groups, each of which has its own block table.

Groups draw on one pool of blocks. So the first layers of all groups share one buffer, the second layers another, and
so on, and a block that a window has given back can serve any layer.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.v1.core.kv_cache_config_builder import KVCacheConfigBuilder
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, KVCacheTensor

from torchwick._vllm.plugin.snapshots import SnapshotManager


def holds_snapshots(group: Any) -> bool:
    return group.manager_cls is SnapshotManager


def groups_of(layers: Mapping[str, Any]) -> list[Any]:
    """Groups of keys come first. They have about as many layers as each other, since a block costs each the same."""
    kinds: dict[Any, list[str]] = defaultdict(list)
    for name, layer in layers.items():
        kinds[layer.manager_config].append(name)
    recurrent = [kinds.pop(kind) for kind in list(kinds) if kind.manager_cls is SnapshotManager]
    counts = sorted(map(len, kinds.values())) or [1]
    size = counts[-1] if counts[-1] < 1.5 * counts[0] else counts[0]
    # By strides, so that each stage of a pipeline has some of each.
    shares = [(names, -(-len(names) // size)) for names in kinds.values()]
    groups = [names[first::count] for names, count in shares for first in range(count)]
    return [KVCacheGroup.from_layers({name: layers[name] for name in names}) for names in groups + recurrent]


def buffers_of(groups: Sequence[Any]) -> list[dict[str, tuple[int, Any]]]:
    """For each buffer, by the names of the layers that share it: their tables and their specs."""
    tables = [
        [(name, (table, spec)) for name, spec in group.kv_cache_specs.items()]
        for table, group in enumerate(groups)
        if not holds_snapshots(group)
    ]
    return [dict(filter(None, layers)) for layers in itertools.zip_longest(*tables)]


def page_bytes(groups: Sequence[Any]) -> list[int]:
    """What one block takes of each buffer, for its keys and its values."""
    return [max(spec.page_size_bytes for _, spec in layers.values()) for layers in buffers_of(groups)]


class Builder(KVCacheConfigBuilder):
    def get_kv_cache_groups(self, vllm_config: Any, layer_configs: Mapping[str, Any]) -> list[Any]:
        return groups_of(layer_configs)

    def get_kv_cache_config_from_groups(self, vllm_config: Any, kv_cache_groups: list[Any], num_blocks: int) -> Any:
        """vLLM counts memory by this one tensor. A worker lays its buffers out by `buffers_of`."""
        names = [name for layers in buffers_of(kv_cache_groups) for name in layers]
        block_bytes = max(sum(page_bytes(kv_cache_groups)), 1)
        return KVCacheConfig(
            num_blocks, [KVCacheTensor(num_blocks * block_bytes, names, 0, block_bytes)], kv_cache_groups
        )
