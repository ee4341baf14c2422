"""What vLLM's users may call. The plugin itself needs no import."""

from torchwick._vllm.models.qwen3_moe import Qwen3MoeForCausalLM, upgrade_qwen3_moe_blocks_inplace

__all__ = ["Qwen3MoeForCausalLM", "upgrade_qwen3_moe_blocks_inplace"]
