"""One rank: its adapter, its part of the model, and its cache."""

import time
from datetime import timedelta
from typing import Any

import torch
from _torchwick_startup.memory import readable
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    ensure_model_parallel_initialized,
    get_pp_group,
    get_world_group,
    init_distributed_environment,
)
from vllm.logger import init_logger
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from torchwick import _device
from torchwick._vllm.models import loading
from torchwick._vllm.models.lora import Adapters
from torchwick._vllm.plugin import cache_groups
from torchwick._vllm.runner import cache_size, pooling, ranks, session
from torchwick._vllm.runner.cache import Cache
from torchwick._vllm.runner.generation import Runner
from torchwick._vllm.runner.images import Images
from torchwick._vllm.runner.kept_plans import KeptPlans
from torchwick._vllm.runner.logprobs import Logprobs
from torchwick._vllm.runner.requests import Requests
from torchwick._vllm.server import lifetime
from torchwick._weights.quantized import stored_bytes


def _least_of_all_ranks(sequences: int) -> int:
    """Ranks exchange rows by their order, which depends on how many there are."""
    least = torch.tensor(sequences, device="cpu")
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
        self._models = [each for each in models if each]
        self._cache = Cache(config, [each.shapes for each in self._models])
        row_bytes, most = [*self._cache.row_bytes.values()], self.scheduler_config.max_num_seqs
        fitting = cache_size.sequences(config, row_bytes, lambda count: self._config_for(count).state_rows)
        self._sequences = _least_of_all_ranks(fitting)
        if self._sequences < most:
            init_logger("vllm.torchwick").info(
                "The recurrent states have room for %d requests at once", self._sequences
            )
        is_pooling = self.model_config.runner_type == "pooling"
        self._pooler = pooling.pooler_of(config, self.get_model()) if is_pooling else None
        self._tasks = pooling.tasks_of(self._pooler) if is_pooling else ("generate",)

    def _config_for(self, sequences: int) -> Any:
        return session.config_for(self.vllm_config, self._models, sequences)

    def get_model(self) -> Any:
        return self._models[0].module

    def get_supported_tasks(self) -> tuple[str, ...]:
        return self._tasks

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return self._cache.layer_configs(self._sequences)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        """vLLM needs one to count bytes by."""
        return ["LBHNC"]

    def _most_blocks(self, groups: list[Any]) -> int:
        """A buffer of keys must fit one binding, and so must one of values."""
        half = max(cache_groups.page_bytes(groups), default=2) // 2
        return cache_size.most_binding_bytes() // max(half, self._cache.largest_page)

    def determine_available_memory(self) -> int:
        if self.cache_config.kv_cache_memory_bytes:
            return int(self.cache_config.kv_cache_memory_bytes)
        groups, own = cache_groups.groups_of(self.get_kv_cache_layer_configs()), self._config_for(self._sequences)
        block_bytes = max(sum(cache_groups.page_bytes(groups)), 1)
        other_bytes = sum(self._cache.row_bytes.values()) * own.state_rows + session.sampler_bytes(own)
        return cache_size.cache_bytes(self.vllm_config, groups, block_bytes, self._most_blocks(groups), other_bytes)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        config, groups, blocks = self.vllm_config, kv_cache_config.kv_cache_groups, kv_cache_config.num_blocks
        if blocks > (most := self._most_blocks(groups)):
            size = self.cache_config.block_size
            raise ValueError(
                f"a cache of {blocks * size:,} tokens is more than the {most * size:,} that "
                f'"{_device.get_device_name()}" can bind for this model; lower --kv-cache-memory-bytes'
            )
        own = self._config_for(self._sequences)
        own.tables = sum(not cache_groups.holds_snapshots(group) for group in groups)
        self._states = self._cache.allocate(groups, blocks, own.state_rows, self.device)
        self._kept = KeptPlans(config, own, self._models, self._states)
        plans = self._plans = session.plans_for(
            own, self._models, self._states, self.model_config.dtype, self._kept.modules
        )
        self._images = Images(self.get_model(), plans) if self.model_config.is_multimodal_model else None
        self._logprobs = Logprobs(plans, ranks.Stage(self._models[0])) if own.samples else None
        self._session = plans.session(
            see_scores=self._logprobs and self._logprobs.see_scores,
            run_picture=self._images and self._images.run_picture,
            agree=ranks.largest_among_replicas,
        )
        requests = Requests(config, own, self._session, self._models[0].suppressed, self._images, self._adapters)
        self._runner: Any = (
            Runner(config, self._session, requests, self._logprobs)
            if self._pooler is None
            else pooling.PoolingRunner(self._session, requests, plans.variables.hidden, self._pooler)
        )

    @torch.no_grad()
    def compile_or_warm_up_model(self) -> Any:
        start = time.perf_counter()
        # Those of a saved module are built on all cores at once.
        self._plans.build_shaders()
        self._session.warm_up()
        if self._logprobs is not None:
            self._logprobs.warm_up()
            self._plans.build_shaders()
        self._kept.keep(self._plans)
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
        """For a replica without requests, whose experts the others need."""
        self._session.forward([], [], [])

    def describe_memory(self) -> str:
        caches = sum(stored_bytes(each) for state in self._states for each in state.cache_tensors().values())
        whole, name = _device.memory_allocated(), _device.get_device_name()
        return f"Memory: {readable(whole)} of {name}, with {readable(caches)} for the KV cache"

    def probe_forward(self) -> None:
        """For `/health_generate`. It raises if the device has been lost."""
        torch.ones(1, device=self.device).cpu()

    def take_draft_token_ids(self) -> Any:
        return self._runner.take_drafts()

    def reset_encoder_cache(self) -> None:
        if self._images is not None:
            self._images.encoded.clear()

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
