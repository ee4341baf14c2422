"""Puts our layers, models and quantisation methods in vLLM's registries, and patches it."""

import functools
from typing import Any

from vllm import ModelRegistry
from vllm.engine import arg_utils
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.renderers import base as rendering
from vllm.transformers_utils.config import register_config_parser
from vllm.v1.engine import async_llm, core, llm_engine
from vllm.v1.worker.gpu.spec_decode.mtp import config as mtp_config

from torchwick._patches.tools import Patch, apply, apply_once_imported
from torchwick._vllm.models import experts, quantization, qwen3_moe
from torchwick._vllm.plugin import options, patches, sources, stand_ins
from torchwick._vllm.server import lifetime, responses


def _keep_responses(module: Any) -> None:
    patches.after_making_the_responses_api(module, responses.keep_the_latest)


_SERVER_PATCHES: dict[str, Patch] = {
    "entrypoints.anthropic.serving": patches.drop_a_budget_that_cannot_be_counted,
    "entrypoints.cli.serve": patches.fail_when_a_headless_engine_dies,
    "entrypoints.launchers.launcher": patches.fail_when_the_engine_dies,
    "entrypoints.openai.responses.serving": _keep_responses,
    "entrypoints.openai.responses.utils": patches.keep_the_turns_of_a_previous_response,
    "entrypoints.serve.middleware.register": patches.check_hosts_and_bodies,
    "renderers.hf": patches.merge_system_turns,
    "renderers.params": patches.take_max_tokens_as_an_upper_bound,
    "utils.system_utils": patches.end_processes_with_their_parents,
}


@functools.cache
def register() -> None:
    PluggableLayer.register_oot(experts.Experts, name="MoERunner")
    ModelRegistry.register_model("Qwen3MoeForCausalLM", qwen3_moe.Qwen3MoeForCausalLM)
    for stand_in in (stand_ins.TorchwickForCausalLM, stand_ins.TorchwickForConditionalGeneration):
        ModelRegistry.register_model(stand_in.__name__, stand_in)
    register_config_parser(stand_ins.CONFIG_FORMAT)(stand_ins.ConfigParser)
    patches.add_adapters_before_their_requests(llm_engine, async_llm)
    patches.before_making_the_config(
        arg_utils, options.choose_scheduling, options.note_arguments, sources.prepare, options.check_arguments
    )
    apply(patches.leave_named_quantisations_to_us, arg_utils)
    apply(patches.fail_marked_requests, core)
    apply(patches.refuse_tokens_that_the_model_lacks, rendering)
    apply(patches.leave_mtp_heads_to_the_worker, mtp_config)
    for module, patch in _SERVER_PATCHES.items():
        apply_once_imported(patch, f"vllm.{module}")
    apply_once_imported(patches.add_the_chat_page, "vllm.entrypoints.serve.middleware.register")
    apply_once_imported(patches.say_when_serving_starts, "vllm.entrypoints.launchers.launcher")
    lifetime.end_an_api_server_with_its_parent()
    for config in (quantization.EightBits, quantization.FourBits):
        register_quantization_config(config.get_name())(config)
