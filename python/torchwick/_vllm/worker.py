"""One rank: its adapter, its part of the model, and its cache."""

import time
from datetime import timedelta
from typing import Any

import torch
from vllm.config import get_layers_from_vllm_config, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, get_pp_group, init_distributed_environment
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import get_model
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from torchwick import _device
from torchwick._vllm.cache_size import cache_bytes
from torchwick._vllm.runner import Runner


class Worker(WorkerBase):
    def init_device(self) -> None:
        parallel = self.parallel_config
        number = (parallel.data_parallel_rank_local or 0) * parallel.local_world_size + self.local_rank
        _device.set_device(number % max(_device.device_count(), 1))
        self.device = torch.device("webgpu", _device.current_device())
        seconds = parallel.distributed_timeout_seconds
        timeout = None if seconds is None else timedelta(seconds=seconds)
        init_distributed_environment(
            parallel.world_size, self.rank, self.distributed_init_method, self.local_rank, "gloo", timeout
        )
        ensure_model_parallel_initialized(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with set_current_vllm_config(self.vllm_config), torch.no_grad():
            self._model, self._draft = get_model(vllm_config=self.vllm_config), None
            if self.speculative_config is not None:
                set_eagle3_aux_hidden_state_layers(self._model, self.speculative_config)
                self._draft = load_eagle_model(self._model, self.vllm_config)
                for layer in self._draft.modules():
                    if isinstance(layer, AttentionLayerBase):
                        layer.is_draft_layer = True

    def get_model(self) -> Any:
        return self._model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_spec(self) -> Any:
        return get_kv_cache_spec(self.vllm_config)

    def _most_blocks(self) -> int:
        """A layer's keys must fit one binding, and so must its values."""
        largest: int = max(spec.page_size_bytes for spec in self.get_kv_cache_spec().values())
        return min(_device.get_device_properties().max_binding_bytes, 2**31) // (largest // 2)

    def determine_available_memory(self) -> int:
        if self.cache_config.kv_cache_memory_bytes:
            return int(self.cache_config.kv_cache_memory_bytes)
        block_bytes: int = sum(spec.page_size_bytes for spec in self.get_kv_cache_spec().values())
        return cache_bytes(self.vllm_config, block_bytes, self._most_blocks())

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        blocks, block_size = kv_cache_config.num_blocks, self.cache_config.block_size
        if len(kv_cache_config.kv_cache_groups) > 1:
            raise ValueError("--no-disable-hybrid-kv-cache-manager is not supported on WebGPU")
        if blocks > self._most_blocks():
            raise ValueError(
                f"a cache of {blocks * block_size:,} tokens is more than the {self._most_blocks() * block_size:,} that "
                f'"{_device.get_device_name()}" can bind for this model; lower --kv-cache-memory-bytes'
            )
        for layer in get_layers_from_vllm_config(self.vllm_config, AttentionLayerBase).values():
            shape = blocks, layer.num_kv_heads, block_size, layer.head_size
            layer.kv_cache = [torch.zeros(shape, dtype=layer.dtype, device=self.device) for _ in range(2)]
        self._runner = Runner(self.vllm_config, self._model, self._draft)

    @torch.no_grad()
    def compile_or_warm_up_model(self) -> Any:
        start = time.perf_counter()
        self._runner.warm_up()
        return CompilationTimes(language_model=time.perf_counter() - start, encoder=0.0)

    @torch.no_grad()
    def execute_model(self, scheduler_output: Any) -> Any:
        self._runner.execute(scheduler_output)
        return None if scheduler_output.total_num_scheduled_tokens else EMPTY_MODEL_RUNNER_OUTPUT

    @torch.no_grad()
    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._runner.sample(grammar_output) if get_pp_group().is_last_rank else None

    @torch.no_grad()
    def execute_dummy_batch(self) -> None:
        self._runner.keep_in_step()

    def take_draft_token_ids(self) -> Any:
        return self._runner.take_drafts()

    def reset_encoder_cache(self) -> None:
        """There is no encoder."""
