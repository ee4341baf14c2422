"""One rank: its adapter, its part of the model, and its cache."""

import time
from datetime import timedelta
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    ensure_model_parallel_initialized,
    get_pp_group,
    get_world_group,
    init_distributed_environment,
)
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from torchwick import _device
from torchwick._decoding.plans import Plans
from torchwick._vllm.models import loading
from torchwick._vllm.models.lora import Adapters
from torchwick._vllm.plugin import sources
from torchwick._vllm.runner import cache_size, penalties, pooling, recurrent
from torchwick._vllm.runner.cache import Cache
from torchwick._vllm.runner.generation import Runner
from torchwick._vllm.runner.reader import Reader
from torchwick._vllm.server import lifetime


def _least_of_all_ranks(seats: int) -> int:
    """Ranks exchange rows by their order, which depends on how many seats there are."""
    least = torch.tensor(seats, device="cpu")
    torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, get_world_group().cpu_group)
    return int(least)


class Worker(WorkerBase):
    def init_device(self) -> None:
        # After a fork, torch makes its thread pool anew on first use, and the loader's threads would race to do that.
        torch.set_num_threads(torch.get_num_threads())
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
        if parallel.node_rank_within_dp > 0:
            lifetime.end_with_the_first_node(get_world_group().cpu_group.get_group_store())

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        config = self.vllm_config
        with set_current_vllm_config(config), torch.no_grad():
            *models, self._adapters = loading.load(config)
        is_quantized = sources.quantizes_cache(config)
        self._models = [
            (each, Cache(each.shapes, self.cache_config.block_size, is_quantized)) for each in models if each
        ]
        self._row_bytes = [recurrent.row_bytes(shape) for shape in self._models[0][1].other_shapes.values()]
        self._seats = _least_of_all_ranks(cache_size.seats(config, self._row_bytes))
        is_pooling = self.model_config.runner_type == "pooling"
        self._pooler = pooling.pooler_of(config, self.get_model()) if is_pooling else None
        self._tasks = pooling.tasks_of(self._pooler) if is_pooling else ("generate",)

    def get_model(self) -> Any:
        return self._models[0][0].module

    def get_supported_tasks(self) -> tuple[str, ...]:
        return self._tasks

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        by_model = [cache.specs(is_draft=number > 0) for number, (_, cache) in enumerate(self._models)]
        return {name: spec for specs in by_model for name, spec in specs.items()}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        """vLLM needs one to count bytes by."""
        return ["LBHNC"]

    def recurrent_seats(self) -> int | None:
        """How many requests there are recurrent states for, if this rank has any."""
        return self._seats if self._row_bytes else None

    def _most_blocks(self) -> int:
        """A layer's keys must fit one binding, and so must its values."""
        largest: int = max(
            (each.spec.page_size_bytes for each in self.get_kv_cache_layer_configs().values()), default=2
        )
        return cache_size.most_binding_bytes() // (largest // 2)

    def determine_available_memory(self) -> int:
        if self.cache_config.kv_cache_memory_bytes:
            return int(self.cache_config.kv_cache_memory_bytes)
        block_bytes: int = sum(each.spec.page_size_bytes for each in self.get_kv_cache_layer_configs().values())
        other_bytes = sum(self._row_bytes) * recurrent.rows_for(self._seats)
        if self._pooler is None:
            other_bytes += penalties.bytes_for(self._seats, self.model_config.get_vocab_size())
        return cache_size.cache_bytes(self.vllm_config, max(block_bytes, 1), self._most_blocks(), other_bytes)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        blocks, block_size = kv_cache_config.num_blocks, self.cache_config.block_size
        if blocks > self._most_blocks():
            raise ValueError(
                f"a cache of {blocks * block_size:,} tokens is more than the {self._most_blocks() * block_size:,} that "
                f'"{_device.get_device_name()}" can bind for this model; lower --kv-cache-memory-bytes'
            )
        plans, ((model, cache), *heads) = Plans(), self._models
        for _, each in self._models:
            each.allocate(blocks, self._seats, plans)
        self._reader = Reader(self.vllm_config, plans, self._seats, model, cache, self._adapters)
        self._runner: Any = (
            Runner(self.vllm_config, self._reader, model, *heads)
            if self._pooler is None
            else pooling.PoolingRunner(self._reader, self._pooler)
        )

    @torch.no_grad()
    def compile_or_warm_up_model(self) -> Any:
        start = time.perf_counter()
        with self._reader.plans.only_recording():
            self._reader.warm_up()
            if self._pooler is None:
                self._runner.warm_up()
        return CompilationTimes(language_model=time.perf_counter() - start, encoder=0.0)

    @torch.no_grad()
    def execute_model(self, scheduler_output: Any) -> Any:
        output = self._runner.execute(scheduler_output)
        return output if scheduler_output.total_num_scheduled_tokens else EMPTY_MODEL_RUNNER_OUTPUT

    @torch.no_grad()
    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._runner.sample(grammar_output) if get_pp_group().is_last_rank else None

    @torch.no_grad()
    def execute_dummy_batch(self) -> None:
        self._reader.forward.keep_in_step()

    def take_draft_token_ids(self) -> Any:
        return self._runner.take_drafts()

    def reset_encoder_cache(self) -> None:
        if self._reader.images is not None:
            self._reader.images.encoded.clear()

    def _enabled_adapters(self) -> Adapters:
        if self._adapters is None:
            raise ValueError("an adapter needs --enable-lora")
        return self._adapters

    def add_lora(self, lora_request: Any) -> bool:
        return self._enabled_adapters().add(lora_request)

    def remove_lora(self, lora_id: int) -> bool:
        return self._enabled_adapters().remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        """All stay on the host until they are removed."""
        return lora_id in self.list_loras()

    def list_loras(self) -> set[int]:
        return set(self._enabled_adapters().added)
