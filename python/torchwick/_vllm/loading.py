"""Loads a rank's model, and the head that drafts for it."""

from typing import Any

from torchwick._vllm.loaded_models import LoadedModel, MtpHead
from torchwick._vllm.own_models import OwnModel
from torchwick._vllm.served import Served
from torchwick._vllm.sources import Source
from torchwick._weights import fitting, random_weights
from torchwick._weights.checkpoint import Checkpoint


def _load_as_torchwick_does(config: Any, source: Source, needs_head: bool) -> tuple[Served, Served | None]:
    dtype, quantize, room = config.model_config.dtype, source.quantize, fitting.room_for(source.max_memory)
    if config.load_config.load_format == "dummy":
        model = random_weights.random_model(config.model_config.hf_config_path, dtype, quantize, room)
        head = random_weights.random_head(model) if needs_head else None
    else:
        checkpoint = Checkpoint(source.name)
        model = checkpoint.model(dtype, quantize, config.model_config.is_multimodal_model, room)
        head = checkpoint.head(model) if needs_head else None
    if hasattr(model, "get_base_model"):
        raise ValueError(f"{source.name} is a learned prompt, which is not supported by vLLM on WebGPU")
    if needs_head and head is None:
        raise ValueError(f"--speculative-config's method mtp needs an MTP head, and {source.name} has none")
    length = config.model_config.max_model_len
    return LoadedModel(model, length), head and MtpHead(head, length)


def load(config: Any) -> tuple[Served, Served | None]:
    method = config.speculative_config and config.speculative_config.method
    if source := Source.of(config):
        return _load_as_torchwick_does(config, source, needs_head=method == "mtp")
    model = OwnModel(config)
    return model, model.load_head() if method == "eagle3" else None
