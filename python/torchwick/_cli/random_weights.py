"""Models for `bench --random`, from a config alone."""

from typing import Any

import torch
import transformers

import torchwick
from torchwick._weights import heads, pretrained, quantizing


def _random_values(name: str, like: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(like, device="webgpu").normal_(float("norm" in name), 0.02)


def random_model(source: str, dtype: torch.dtype | None, quantize: str | None) -> Any:
    """Filled a tensor at a time, so that a quantised model never needs the room of the plain one."""
    config = transformers.AutoConfig.from_pretrained(source)
    with torch.device("meta"):
        model = pretrained.loader_for(config.model_type, vision=False).from_config(config, dtype=dtype or config.dtype)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        model._init_weights(module)
    types = quantizing.block_types(model, quantize.upper()) if quantize else {}
    for name, parameter in list(model.named_parameters()):
        values = _random_values(name, parameter)
        path, _, last = name.rpartition(".")
        stored = quantizing.quantize(model, name, types[name], values) if name in types else values
        setattr(model.get_submodule(path), last, torch.nn.Parameter(stored, requires_grad=False))
    model.tie_weights()
    # No weights are to be read from there.
    model.config.name_or_path = ""
    return torchwick.optimize(model.eval())


def config_has_head(model: Any) -> bool:
    config = model.config.get_text_config()
    return any(getattr(config, name, None) for name in ("mtp_num_hidden_layers", "num_mtp_layers"))


def random_head(model: Any) -> Any:
    head = heads.empty_head(model)
    empty = head.state_dict()
    return heads.fill(head, model, lambda name: _random_values(name, empty[name]))
