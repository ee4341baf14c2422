"""Puts our layers, models and quantisation methods in vLLM's registries."""

import functools

from vllm import ModelRegistry
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.renderers import base as rendering
from vllm.v1.core.sched import scheduler

from torchwick._patches.tools import apply
from torchwick._patches.vllm import fail_requests_without_a_token, refuse_tokens_that_the_model_lacks
from torchwick._vllm import experts, quantization, qwen3_moe


@functools.cache
def register() -> None:
    PluggableLayer.register_oot(experts.Experts, name="MoERunner")
    ModelRegistry.register_model("Qwen3MoeForCausalLM", qwen3_moe.Qwen3MoeForCausalLM)
    apply(fail_requests_without_a_token, scheduler)
    apply(refuse_tokens_that_the_model_lacks, rendering)
    for config in (quantization.EightBits, quantization.FourBits):
        register_quantization_config(config.get_name())(config)
