"""Models for `bench --random`, from a config alone."""

from typing import Any

import torch
import transformers

import torchwick
from torchwick._weights import empty, fitting, heads, pretrained, quantizing


def _random_values(name: str, like: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(like, device="webgpu").normal_(float("norm" in name), 0.02)


def random_model(source: str, dtype: torch.dtype | None, quantize: str | None, max_memory: int | None = None) -> Any:
    """Filled a tensor at a time, so that a quantised model never needs the room of the plain one."""
    config = transformers.AutoConfig.from_pretrained(source)
    model = empty.empty_model(
        pretrained.loader_for(config.model_type, vision=False), config, dtype or config.dtype, "cpu"
    )
    types = quantizing.block_types(model, quantize.upper()) if quantize else {}
    in_host = fitting.for_the_host(model, fitting.sizes_of(model, types), max_memory)
    for name, like in empty.tensors_in(model).items():
        values = (
            _random_values(name, like) if isinstance(like, torch.nn.Parameter) else torch.ones_like(like, device="cpu")
        )
        empty.put(model, name, quantizing.place(model, name, types.get(name), values, in_host=name in in_host))
    model.tie_weights()
    # No weights are to be read from there.
    model.config.name_or_path = ""
    return torchwick.optimize(model.requires_grad_(False))


def config_has_head(model: Any) -> bool:
    config = model.config.get_text_config()
    return any(getattr(config, name, None) for name in ("mtp_num_hidden_layers", "num_mtp_layers"))


def random_head(model: Any) -> Any:
    head = heads.empty_head(model)
    places = empty.tensors_in(head)
    return heads.fill(head, model, lambda name: _random_values(name, places[name]))
