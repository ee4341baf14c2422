"""Describes the device to vLLM. This also runs in processes that fork the workers, so it opens no adapter."""

import os
from typing import Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from torchwick import _device
from torchwick._vllm.plugin import options


class WebGpuPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "webgpu"
    dispatch_key = "PrivateUse1"
    simple_compile_backend = "webgpu"
    dist_backend = "gloo"
    supported_quantization = ["q8_0", "q4_0"]  # noqa: RUF012 - vLLM appends to it.

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's compiled kernels are for other devices."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "WebGPU"

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def inference_mode(cls) -> Any:
        return torch.no_grad()

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        _device.set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        _device.manual_seed_all(seed)

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        """Every adapter has all of vLLM's."""

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        if attn_selector_config.use_mla:
            raise ValueError(
                "vLLM's own latent attention (MLA) is not supported on WebGPU; use --model-impl transformers"
            )
        is_encoder = attn_selector_config.attn_type == "encoder_only"
        return f"torchwick._vllm.models.attention.{'EncoderBackend' if is_encoder else 'Backend'}"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def get_kv_cache_config_builder_cls(cls, vllm_config: Any) -> str:
        return "torchwick._vllm.plugin.cache_groups.Builder"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "torchwick._vllm.runner.communicator.GlooCommunicator"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config.compilation import CompilationMode

        options.check_config(vllm_config)
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.cache_config.enable_extensible_kv_cache = False
        # This is `--max-model-len -1`: the context shrinks to what the cache holds, with a notice.
        if vllm_config.model_config is not None and vllm_config.model_config.original_max_model_len is None:
            vllm_config.model_config.original_max_model_len = -1

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "torchwick._vllm.runner.worker.Worker"
        if _device.is_initialized():
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        options.check_request(params)
