"""Loads a rank's model, and the head that drafts for it."""

from typing import Any, NamedTuple

from torchwick._vllm.models import sharding
from torchwick._vllm.models.loaded_models import LoadedModel, MtpHead
from torchwick._vllm.models.lora import Adapters
from torchwick._vllm.models.own_models import OwnModel
from torchwick._vllm.models.served import Served
from torchwick._vllm.plugin.sources import Source
from torchwick._weights import fitting, random_weights
from torchwick._weights.checkpoint import Checkpoint


class Models(NamedTuple):
    target: Served
    head: Served | None
    adapters: Adapters | None = None


def _load_as_torchwick_does(config: Any, source: Source, needs_head: bool) -> Models:
    part = sharding.OwnPart() if config.parallel_config.world_size > 1 else None
    dtype, quantize = config.model_config.dtype, source.quantize
    budget = fitting.budget_for(0)._replace(places=part.places) if part else fitting.budget_for(source.max_memory)
    is_dummy, checkpoint = config.load_config.load_format == "dummy", Checkpoint(source.name)
    if is_dummy:
        model = random_weights.random_model(config.model_config.hf_config_path, dtype, quantize, budget)
    else:
        model = checkpoint.model(dtype, quantize, config.model_config.is_multimodal_model, budget)
    if hasattr(model, "get_base_model"):
        raise ValueError(
            f"{source.name} is a learned prompt, an activated LoRA or another adapter that needs PEFT's own "
            "generate(), which is not supported by vLLM on WebGPU"
        )
    if part:
        part.finish(model)
    head = None
    if needs_head and (head := random_weights.random_head(model) if is_dummy else checkpoint.head(model)) is None:
        raise ValueError(f"--speculative-config's method mtp needs an MTP head, and {source.name} has none")
    if part and head is not None:
        # Each rank has all of a head.
        sharding.move_to_gpu(head.model.layers)
        sharding.move_to_gpu(head.joiner)
    length, adapters = config.model_config.max_model_len, config.lora_config and Adapters(model, config.lora_config)
    return Models(LoadedModel(model, length, adapters), head and MtpHead(head, length), adapters)


def load(config: Any) -> Models:
    method = config.speculative_config and config.speculative_config.method
    if source := Source.of(config):
        return _load_as_torchwick_does(config, source, needs_head=method == "mtp")
    model = OwnModel(config)
    return Models(model, model.load_head() if method == "eagle3" else None)
