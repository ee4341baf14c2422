"""Refuses, by name, the options that vLLM accepts and our runner would otherwise ignore."""

import functools
from typing import Any

# For each flag, where the config keeps it and the values that work. A missing part of the config counts as None.
_Table = dict[str, tuple[str, tuple[Any, ...]]]
_SUPPORTED: _Table = {
    "--runner": ("model_config.runner_type", (None, "generate", "pooling")),
    "--enable-prompt-embeds": ("model_config.enable_prompt_embeds", (None, False)),
    "--logits-processors": ("model_config.logits_processors", (None, [])),
    "--logprobs-mode": ("model_config.logprobs_mode", (None, "raw_logprobs")),
    "--return-sampling-mask": ("model_config.return_sampling_mask", (None, False)),
    "--enable-mm-embeds": ("model_config.multimodal_config.enable_mm_embeds", (None, False)),
    "--mm-processor-cache-type": ("model_config.multimodal_config.mm_processor_cache_type", (None, "lru")),
    "--mm-encoder-only": ("model_config.multimodal_config.mm_encoder_only", (None, False)),
    "an encoder-decoder model": ("model_config.is_encoder_decoder", (None, False)),
    "a diffusion model": ("model_config.is_diffusion", (None, False)),
    "a model with rswa_window": ("model_config.rswa_window", (None,)),
    "--kv-cache-dtype": ("cache_config.cache_dtype", ("auto",)),
    "--kv-offloading-size": ("cache_config.kv_offloading_size", (None,)),
    "--prefix-match-unit": ("cache_config.prefix_match_unit", (None,)),
    "--cpu-offload-gb": ("offload_config.uva.cpu_offload_gb", (0,)),
    "--offload-group-size": ("offload_config.prefetch.offload_group_size", (0,)),
    "--attention-backend": ("attention_config.backend", (None,)),
    "--attention-config's backend_per_kind": ("attention_config.backend_per_kind", ({},)),
    "--attention-config's use_non_causal": ("attention_config.use_non_causal", (False,)),
    "--moe-backend": ("kernel_config.moe_backend", ("auto",)),
    "--linear-backend": ("kernel_config.linear_backend", ("auto",)),
    "--compilation-config's mode": ("compilation_config.mode", (None, 0)),
    "--default-mm-loras": ("lora_config.default_mm_loras", (None,)),
    "--enable-tower-connector-lora": ("lora_config.enable_tower_connector_lora", (None, False)),
    "--kv-transfer-config": ("kv_transfer_config", (None,)),
    "--ec-transfer-config": ("ec_transfer_config", (None,)),
    "--weight-transfer-config": ("weight_transfer_config", (None,)),
    "--watermark-config": ("watermark_config", (None,)),
    "--profiler-config": ("profiler_config.profiler", (None,)),
    "--enable-return-routed-experts": ("aux_output_config.enable_return_routed_experts", (False,)),
    "--decode-context-parallel-size": ("parallel_config.decode_context_parallel_size", (1,)),
    "--prefill-context-parallel-size": ("parallel_config.prefill_context_parallel_size", (1,)),
    "--enable-dbo": ("parallel_config.enable_dbo", (False,)),
    "--enable-elastic-ep": ("parallel_config.enable_elastic_ep", (False,)),
    "--expert-placement-strategy": ("parallel_config.expert_placement_strategy", ("linear",)),
    "--all2all-backend": ("parallel_config.all2all_backend", ("allgather_reducescatter",)),
    "--distributed-executor-backend": ("parallel_config.distributed_executor_backend", (None, "uni", "mp")),
    "--speculative-config's method": ("speculative_config.method", (None, "eagle3", "mtp", "ngram")),
    "--speculative-config's parallel_drafting": ("speculative_config.parallel_drafting", (None, False)),
    "--speculative-config's rejection_sample_method": (
        "speculative_config.rejection_sample_method",
        (None, "standard"),
    ),
    "--speculative-config's draft_sample_method": ("speculative_config.draft_sample_method", (None, "greedy")),
}
# Where vLLM's own class is served, and where Torchwick loads the model.
_SUPPORTED_BY_OWN: _Table = {
    "a multimodal model": ("model_config.is_multimodal_model", (None, False)),
    "a model with recurrent state": ("model_config.has_inner_state", (None, False)),
    "--enable-lora with --model-impl vllm": ("lora_config", (None,)),
    "--max-memory with --model-impl vllm": ("additional_config.max_memory", (None,)),
    "--speculative-config's method with --model-impl vllm": ("speculative_config.method", (None, "eagle3", "ngram")),
}
_SUPPORTED_BY_LOADED: _Table = {
    "--data-parallel-size for this model": ("parallel_config.data_parallel_size", (1,)),
    "--convert for this model": ("model_config.convert_type", ("none", "embed")),
    "--speculative-config's method for this model": ("speculative_config.method", (None, "mtp", "ngram")),
}
_SUPPORTED_BY_RANKS: _Table = {
    "--enable-lora with several ranks": ("lora_config", (None,)),
    "--max-memory with several ranks": ("additional_config.max_memory", (None,)),
    "--runner with several ranks": ("model_config.runner_type", (None, "generate")),
}
_UNSUPPORTED_IN_REQUESTS = (
    "logprob_token_ids",
    "prompt_logprob_token_ids",
    "prompt_logprob_start",
    "trace_decode_token_ids",
)


def _part(whole: Any, name: str) -> Any:
    return whole.get(name) if isinstance(whole, dict) else whole and getattr(whole, name)


def check_config(config: Any) -> None:
    table = _SUPPORTED | (_SUPPORTED_BY_LOADED if "source" in config.additional_config else _SUPPORTED_BY_OWN)
    table |= _SUPPORTED_BY_RANKS if config.parallel_config.world_size_across_dp > 1 else {}
    for flag, (path, supported) in table.items():
        value = functools.reduce(_part, path.split("."), config)
        if value not in supported:
            shown = f" ({value})" if isinstance(value, (str, float)) or type(value) is int else ""
            raise ValueError(f"{flag}{shown} is not supported on WebGPU")
    if config.speculative_config and config.parallel_config.pipeline_parallel_size > 1:
        raise ValueError("--speculative-config with --pipeline-parallel-size is not supported on WebGPU")


def choose_scheduling(arguments: Any) -> None:
    """A step can be queued before the last one's tokens are read, unless drafts or other processes need them first."""
    ranks = arguments.tensor_parallel_size * arguments.pipeline_parallel_size * arguments.data_parallel_size
    has_drafts = arguments.speculative_config or arguments.spec_method or arguments.spec_model
    if has_drafts or ranks > 1 or arguments.distributed_executor_backend not in (None, "uni"):
        if arguments.async_scheduling:
            raise ValueError("--async-scheduling with speculation or worker processes is not supported on WebGPU")
        arguments.async_scheduling = False


def check_request(params: Any) -> None:
    from vllm.exceptions import VLLMValidationError

    for name in _UNSUPPORTED_IN_REQUESTS:
        if getattr(params, name, None) is not None:
            raise VLLMValidationError(f"{name} is not supported on WebGPU", parameter=name)
