"""A model's states on one rank: blocks of keys, which vLLM hands out, and rows of any other state."""

from collections.abc import Mapping
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig

from torchwick._decoding.paging import Blocks
from torchwick._decoding.plans import Plans
from torchwick._decoding.state import KeysShape, Shape
from torchwick._vllm.runner.recurrent import States


class Cache:
    """It takes memory only in `allocate`."""

    def __init__(self, shapes: Mapping[Any, Shape], block_size: int, is_quantized: bool) -> None:
        self._block_size = block_size
        self._keys = {
            name: shape.quantized() if is_quantized else shape
            for name, shape in shapes.items()
            if isinstance(shape, KeysShape)
        }
        self.other_shapes = {name: shape for name, shape in shapes.items() if not isinstance(shape, KeysShape)}
        for shape in self._keys.values():
            if shape.key_depth != shape.value_depth:
                raise ValueError("attention whose keys and values differ in size is not supported on WebGPU")
        self._blocks: dict[Any, Blocks] = {}
        self.states: States | None = None

    def specs(self, is_draft: bool) -> dict[str, Any]:
        """Layers with a window keep all their keys too, so that one table serves all layers."""
        return {
            f"{'draft ' * is_draft}{name}": KVCacheLayerConfig(
                FullAttentionManager.config(),
                AttentionSpec(
                    block_size=self._block_size,
                    num_kv_heads=shape.heads,
                    head_size=shape.key_depth,
                    dtype=shape.dtype,
                    state_content_bytes=2 * shape.bytes_for(self._block_size * shape.key_depth) // self._block_size,
                ),
                is_draft=is_draft,
            )
            for name, shape in self._keys.items()
        }

    def allocate(self, blocks: int, seats: int, plans: Plans) -> None:
        self._blocks = {name: Blocks(shape, blocks, self._block_size) for name, shape in self._keys.items()}
        self.states = States(self.other_shapes, seats, plans) if self.other_shapes else None

    def parts(self, rows: int, is_packed: bool) -> Mapping[Any, Any]:
        return self._blocks | (self.states.parts(rows, is_packed) if self.states else {})
