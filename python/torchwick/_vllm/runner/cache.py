"""A rank's state as vLLM sees it, and its memory: paged KV caches, and rows of recurrent state."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, ComponentSpec, KVCacheLayerConfig

from torchwick._decoding.indexer import IndexShape
from torchwick._decoding.kv_cache import KVCache, KVShape
from torchwick._decoding.paging import Paged
from torchwick._decoding.state import Shape, State
from torchwick._vllm.plugin import cache_groups, sources
from torchwick._vllm.plugin.snapshots import SnapshotManager


def _name(model: int, layer: Any) -> str:
    return f"{'draft ' if model else ''}{layer}"


class Cache:
    """`shapes` are those of the target model, and then of any head. It takes memory only in `allocate`."""

    def __init__(self, config: Any, shapes: Sequence[Mapping[Any, Shape]]) -> None:
        self._config, self._block_size, self._shapes = config, config.cache_config.block_size, shapes
        self._keys: dict[str, KVShape] = {}
        # Of one row of each recurrent state.
        self.row_bytes: dict[str, int] = {}
        for model, own in enumerate(shapes):
            for layer, shape in own.items():
                if not isinstance(shape, KVShape):
                    self.row_bytes[_name(model, layer)] = shape.row_bytes
                elif len(set(shape.depths)) > 1 and not shape.is_latent:
                    raise ValueError("attention whose keys and values differ in size is not supported on WebGPU")
                else:
                    self._keys[_name(model, layer)] = shape.quantized() if sources.quantizes_cache(config) else shape
        self._check_layouts()

    def _check_layouts(self) -> None:
        shapes = self._keys.values()
        for group in {each.group for each in shapes if isinstance(each, IndexShape)}:
            if self._block_size % group:
                raise ValueError(f"--block-size must be a multiple of {group}, the keys that this indexer pools")
        # The layers of different cache groups share buffers.
        if any(each.costs_its_reach for each in shapes) and any(each.window for each in shapes):
            raise ValueError("sparse or latent attention beside sliding windows is not supported on WebGPU")

    @property
    def largest_page(self) -> int:
        """The most bytes that one block takes of one layer's keys, or of its values."""
        sizes = (each.bytes_for(self._block_size * each.heads * max(each.depths)) for each in self._keys.values())
        return max(sizes, default=1)

    def _attention_config(self, name: str, shape: KVShape) -> Any:
        spec = AttentionSpec(
            block_size=self._block_size,
            num_kv_heads=shape.heads,
            head_size=shape.key_depth,
            dtype=shape.dtype,
            state_content_bytes=sum(shape.bytes_for(self._block_size * each) for each in shape.depths)
            // self._block_size,
        )
        forgets = shape.window and not self._config.scheduler_config.disable_hybrid_kv_cache_manager
        manager = SlidingWindowManager.config(sliding_window=shape.window) if forgets else FullAttentionManager.config()
        return KVCacheLayerConfig(manager, spec, is_draft=name.startswith(_name(1, "")))

    def layer_configs(self, sequences: int) -> dict[str, Any]:
        configs = {name: self._attention_config(name, shape) for name, shape in self._keys.items()}
        for name, size in self.row_bytes.items():
            # With a MambaSpec the scheduler would cut prompts at blocks. The session stops where a snapshot is due.
            spec = ComponentSpec(block_size=self._block_size, state_content_bytes=size)
            configs[name] = SnapshotManager.layer_config(spec, sequences=sequences)
        return configs

    def _caches_in(
        self, layers: Mapping[str, tuple[int, Any]], blocks: int, device: torch.device
    ) -> dict[str, KVCache]:
        """They share one buffer of keys, and one of values."""
        shapes = {name: self._keys[name] for name in layers}
        unit = math.lcm(*(shape.key_depth for shape in shapes.values()))
        largest = max(shapes.values(), key=lambda shape: shape.heads * shape.key_depth)
        page = -(-largest.heads * largest.key_depth * self._block_size // unit) * unit
        buffers = [largest.zeros((blocks * page // largest.key_depth * each,), device) for each in largest.depths]
        return {
            name: KVCache(
                shape,
                Paged(shape.heads, layers[name][0], self._block_size, page // shape.key_depth),
                [buffer.view(-1, depth) for buffer, depth in zip(buffers, shape.depths, strict=True)],
            )
            for name, shape in shapes.items()
        }

    def allocate(self, groups: Sequence[Any], blocks: int, rows: int, device: torch.device) -> list[State]:
        """For each model."""
        caches: dict[str, KVCache] = {}
        for layers in cache_groups.buffers_of(groups):
            caches |= self._caches_in(layers, blocks, device)
        return [
            State.over(
                {layer: caches[name] for layer in own if (name := _name(model, layer)) in caches}, own, rows, device
            )
            for model, own in enumerate(self._shapes)
        ]
