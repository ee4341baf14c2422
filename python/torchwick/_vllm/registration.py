"""Puts our layers, models and quantisation methods in vLLM's registries."""

import functools

from vllm import ModelRegistry
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.quantization import register_quantization_config

from torchwick._vllm import experts, failures, quantization, qwen3_moe


@functools.cache
def register() -> None:
    PluggableLayer.register_oot(experts.Experts, name="MoERunner")
    ModelRegistry.register_model("Qwen3MoeForCausalLM", qwen3_moe.Qwen3MoeForCausalLM)
    failures.teach_scheduler()
    for config in (quantization.EightBits, quantization.FourBits):
        register_quantization_config(config.get_name())(config)
