"""Puts our layers, models and quantisation methods in vLLM's registries, and patches it."""

import functools
from typing import Any

from vllm import ModelRegistry
from vllm.engine import arg_utils
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.renderers import base as rendering
from vllm.transformers_utils.config import register_config_parser
from vllm.v1.core.sched import scheduler
from vllm.v1.engine import async_llm, core, llm_engine
from vllm.v1.worker.gpu.spec_decode.mtp import config as mtp_config

from torchwick._patches import vllm as patches
from torchwick._patches.tools import apply, apply_once_imported
from torchwick._vllm import experts, options, quantization, qwen3_moe, responses, snapshots, sources, stand_ins


def _keep_responses(module: Any) -> None:
    patches.after_making_the_responses_api(module, responses.keep_the_latest)


@functools.cache
def register() -> None:
    PluggableLayer.register_oot(experts.Experts, name="MoERunner")
    ModelRegistry.register_model("Qwen3MoeForCausalLM", qwen3_moe.Qwen3MoeForCausalLM)
    for stand_in in (stand_ins.TorchwickForCausalLM, stand_ins.TorchwickForConditionalGeneration):
        ModelRegistry.register_model(stand_in.__name__, stand_in)
    register_config_parser(stand_ins.CONFIG_FORMAT)(stand_ins.ConfigParser)
    patches.add_adapters_before_their_requests(llm_engine, async_llm)
    patches.before_making_the_config(arg_utils, options.choose_scheduling, sources.prepare)
    patches.after_making_the_scheduler(core, snapshots.attach)
    apply(patches.leave_named_quantisations_to_us, arg_utils)
    apply(patches.fail_marked_requests, scheduler)
    apply(patches.refuse_tokens_that_the_model_lacks, rendering)
    apply(patches.leave_mtp_heads_to_the_worker, mtp_config)
    apply_once_imported(patches.take_the_limits_of_messages_as_upper_bounds, "vllm.entrypoints.anthropic.serving")
    apply_once_imported(_keep_responses, "vllm.entrypoints.openai.responses.serving")
    apply_once_imported(patches.keep_the_calls_of_a_previous_response, "vllm.entrypoints.openai.responses.utils")
    for config in (quantization.EightBits, quantization.FourBits):
        register_quantization_config(config.get_name())(config)
