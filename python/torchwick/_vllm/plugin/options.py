"""The options that we honour. Any other, also one that a later vLLM adds, is refused by name."""

import dataclasses
import functools
import hashlib
import re
from typing import Any

# By their names in `EngineArgs`. vLLM's front end and scheduler carry most of these out by themselves.
_HONOURED = re.compile(
    r"""
    model | model_weights | served_model_name | model_impl | runner | convert | dtype | seed | max_model_len
    | quantization | trust_remote_code | (code_|tokenizer_)?revision | hf_\w+ | (override_)?generation_config
    | disable_sliding_window | pooler_config | additional_config | worker(_extension)?_cls
    | tokenizer(_mode)? | skip_tokenizer_init | tokens_only | renderer_num_workers | io_processor_plugin
    | load_format | config_format | download_dir | ignore_patterns | model_loader_extra_config | use_tqdm_on_load
    | safetensors_\w+ | shuffle_safetensors_files | pt_load_map_location | release_weight_page_cache
    | (tensor|pipeline)_parallel_size | data_parallel_\w+ | enable_expert_parallel | enable_ep_weight_filter
    | master_(addr|port) | nnodes | node_rank | (cpu_)?distributed_timeout_seconds | _api_process_\w+
    | block_size | gpu_memory_utilization | kv_cache_memory_bytes | num_gpu_blocks_override | watermark
    | enable_prefix_caching | prefix_caching_hash_algo | prefix_cache_retention_interval | kv_events_config
    | disable_hybrid_kv_cache_manager
    | max_num_\w+ | enable_chunked_prefill | long_prefill_\w+ | pp_microbatch_min_tokens | scheduler_\w+
    | scheduling_policy | async_scheduling(_depth)? | stream_interval | prefill_schedule_interval
    | (enable_)?prefill_hold\w* | cache_aware_admission_\w+
    | max_logprobs | structured_outputs_config | reasoning_\w+ | speculative_config | spec_(method|model|tokens)
    | enable_lora | max_(cpu_)?loras | max_lora_rank | lora_(dtype|target_modules)
    | language_model_only | limit_mm_per_prompt | allowed_(local_media_path|media_domains) | media_io_kwargs
    | interleave_mm_strings | mm_processor_(kwargs|cache_gb) | mm_hasher_algorithm | mm_shm_cache_buffer_name
    | disable_chunked_mm_input | encoder_cache_size | skip_mm_profiling | enable_mm_processor_stats
    | disable_log_stats | enable_log_requests | aggregate_engine_logging | log_level | logging_config
    | show_hidden_metrics_for_version | otlp_traces_endpoint | collect_detailed_traces | custom_histogram_buckets
    | kv_cache_metrics(_sample)? | per_request_spec_decode_metrics | enable_logging_iteration_details
    | shutdown_timeout | watchdog_config | fail_on_environ_validation
    """,
    re.VERBOSE,
)
# These change no result. They tune CUDA's graphs and kernels, or a feature that is refused.
_WITHOUT_EFFECT = re.compile(
    r"enforce_eager|optimization_level|performance_mode|(max_)?cudagraph_\w+|disable_custom_all_reduce"
    r"|enable_flashinfer_autotune|jit_monitor_\w+|max_parallel_loading_workers|disable_nccl_for_dp_synchronization"
    r"|eplb_config"
)
# No plan depends on these.
_BESIDE_THE_MODEL = re.compile(r"\w*log(ging|s)?_\w+|served_model_name|_api_process_\w+|mm_shm_cache_buffer_name")
# `check_config` looks at their values.
_CHECKED = re.compile(r"(compilation|attention|kernel)_config|distributed_executor_backend")
_HONOURED_IN_SPECULATION = re.compile(
    r"method|model|num_speculative_tokens|prompt_lookup_(min|max)|max_model_len|(code_)?revision|subfolder|enforce_eager"
)

# For each flag, where the config keeps it and the values that work. A missing part of the config counts as None.
_Table = dict[str, tuple[str, tuple[Any, ...]]]
_SUPPORTED: _Table = {
    "--runner": ("model_config.runner_type", (None, "generate", "pooling")),
    "an encoder-decoder model": ("model_config.is_encoder_decoder", (None, False)),
    "a diffusion model": ("model_config.is_diffusion", (None, False)),
    "a model with rswa_window": ("model_config.rswa_window", (None,)),
    "--kv-cache-dtype": ("cache_config.cache_dtype", ("auto",)),
    "--attention-config's backend": ("attention_config.backend", (None,)),
    "--attention-config's backend_per_kind": ("attention_config.backend_per_kind", ({},)),
    "--attention-config's use_non_causal": ("attention_config.use_non_causal", (False,)),
    "--attention-config's hisparse_config": ("attention_config.hisparse_config", (None,)),
    "--kernel-config's moe_backend": ("kernel_config.moe_backend", ("auto",)),
    "--kernel-config's linear_backend": ("kernel_config.linear_backend", ("auto",)),
    "--distributed-executor-backend": ("parallel_config.distributed_executor_backend", (None, "uni", "mp")),
    "--speculative-config's method": ("speculative_config.method", (None, "eagle3", "mtp", "ngram")),
    "--speculative-config's parallel_drafting": ("speculative_config.parallel_drafting", (None, False)),
}
# Where vLLM makes the model, and where Torchwick loads it.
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


def _refusal(flag: str, value: Any) -> ValueError:
    shown = f" ({value})" if isinstance(value, (str, float)) or type(value) is int else ""
    return ValueError(f"{flag}{shown} is not supported on WebGPU")


def check_arguments(arguments: Any) -> None:
    """An option that we do not list must have its default."""
    from vllm.config import SpeculativeConfig

    defaults = type(arguments)(model=".")
    for name in (each.name for each in dataclasses.fields(arguments)):
        is_listed = any(each.fullmatch(name) for each in (_HONOURED, _WITHOUT_EFFECT, _CHECKED))
        if not is_listed and (value := getattr(arguments, name)) not in (None, getattr(defaults, name)):
            raise _refusal(f"--{name.replace('_', '-')}", value)
    for name, value in (arguments.speculative_config or {}).items():
        if not _HONOURED_IN_SPECULATION.fullmatch(name) and value != getattr(SpeculativeConfig, name, None):
            raise _refusal(f"--speculative-config's {name}", value)


def _part(whole: Any, name: str) -> Any:
    return whole.get(name) if isinstance(whole, dict) else whole and getattr(whole, name)


def check_config(config: Any) -> None:
    """Some settings come from the checkpoint, or work only with others."""
    from vllm.config.utils import is_runtime_default

    table = _SUPPORTED | (_SUPPORTED_BY_LOADED if "source" in config.additional_config else _SUPPORTED_BY_OWN)
    table |= _SUPPORTED_BY_RANKS if config.parallel_config.world_size_across_dp > 1 else {}
    for flag, (path, supported) in table.items():
        if (value := functools.reduce(_part, path.split("."), config)) not in supported:
            raise _refusal(flag, value)
    if not is_runtime_default(mode := config.compilation_config.mode) and mode:
        raise _refusal("--compilation-config's mode", int(mode))
    if config.speculative_config and config.parallel_config.pipeline_parallel_size > 1:
        raise _refusal("--speculative-config with --pipeline-parallel-size", None)


def choose_scheduling(arguments: Any) -> None:
    """A step can be queued before the last one's tokens are read, unless other processes need them first."""
    ranks = arguments.tensor_parallel_size * arguments.pipeline_parallel_size * arguments.data_parallel_size
    if ranks > 1 or arguments.distributed_executor_backend not in (None, "uni"):
        if arguments.async_scheduling:
            raise _refusal("--async-scheduling with worker processes", None)
        arguments.async_scheduling = False
    elif arguments.async_scheduling is not False and not arguments.speculative_config:
        # One step is on the GPU, one is being encoded, and one is being scheduled.
        arguments.async_scheduling_depth = max(arguments.async_scheduling_depth, 3)


def check_request(params: Any) -> None:
    from vllm.exceptions import VLLMValidationError

    for name in _UNSUPPORTED_IN_REQUESTS:
        if getattr(params, name, None) is not None:
            raise VLLMValidationError(f"{name} is not supported on WebGPU", parameter=name)


def note_arguments(arguments: Any) -> None:
    """For the key of the cache of plans, before any of them is made to name a temporary folder."""
    given = {each.name: getattr(arguments, each.name) for each in dataclasses.fields(arguments)}
    described = repr({name: value for name, value in given.items() if not _BESIDE_THE_MODEL.fullmatch(name)})
    arguments.additional_config = {
        "arguments": hashlib.sha256(described.encode()).hexdigest()
    } | arguments.additional_config
