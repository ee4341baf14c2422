"""A model's MTP head: one more layer, which was trained to predict the token after the next.

Here it is a model of the same class with that one layer. It borrows the embedding and the output layer.
"""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor, nn

from torchwick._extension import native
from torchwick._weights import quantizing
from torchwick._weights.pretrained import find_file, refusing

_BORROWED = ("model.embed_tokens.", "lm_head.")
# How the names of a head's tensors start in a checkpoint: Qwen's, and those of DeepSeek and GLM.
_LAYOUTS = (
    {
        "model.layers.0.": "mtp.layers.0.",
        "model.norm.": "mtp.norm.",
        "joiner.enorm.": "mtp.pre_fc_norm_embedding.",
        "joiner.hnorm.": "mtp.pre_fc_norm_hidden.",
        "joiner.eh_proj.": "mtp.fc.",
    },
    {
        "model.layers.0.": "model.layers.{layers}.",
        "model.norm.": "model.layers.{layers}.shared_head.norm.",
        "joiner.": "model.layers.{layers}.",
    },
)


class Joiner(nn.Module):
    """Makes the layer's input from a token's embedding and the hidden state before it."""

    def __init__(self, norm: nn.Module, features: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.enorm, self.hnorm = copy.deepcopy(norm), copy.deepcopy(norm)
        self.eh_proj = nn.Linear(2 * features, features, bias=False, dtype=dtype)

    def forward(self, embeddings: Tensor, hidden: Tensor) -> Any:
        return self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(hidden.to(embeddings.dtype))], dim=-1))


def empty_head(model: Any) -> Any:
    config = copy.deepcopy(model.config.get_text_config())
    if getattr(config, "num_mtp_layers", None):
        config = config.get_mtp_config()
    config.num_hidden_layers = 1
    if getattr(config, "layer_types", None):
        config.layer_types = ["full_attention"]
    with torch.device("meta"):
        head: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=model.dtype)
        head.joiner = Joiner(head.model.norm, config.hidden_size, model.dtype)
    return head.eval()


def own_shapes(head: Any) -> dict[str, list[int]]:
    return {name: list(each.shape) for name, each in head.state_dict().items() if not name.startswith(_BORROWED)}


def borrow(head: Any, model: Any) -> None:
    head.model.embed_tokens, head.lm_head = model.get_input_embeddings(), model.get_output_embeddings()
    head.model.rotary_emb = model.get_decoder().rotary_emb


def fits(head: Any, model: Any) -> bool:
    """The model may have been moved or cast since."""
    weight = head.joiner.eh_proj.weight
    return bool(weight.device == model.device and weight.dtype == model.dtype)


def block_types(head: Any, model: Any) -> dict[str, str]:
    """A model that we quantised gets a head in the same format."""
    formats = {native.block_format(each) for each in model.get_decoder().layers[-1].parameters()}
    block_type = next((each for each in ("Q4_0", "Q8_0") if each in formats), None)
    return quantizing.block_types(head, block_type) if block_type else {}


def fill(head: Any, model: Any, values_of: Callable[[str], Tensor]) -> Any:
    types, tensors = block_types(head, model), {}
    for name, shape in own_shapes(head).items():
        values, dtype = values_of(name), head.state_dict()[name].dtype
        if list(values.shape) != shape:
            raise ValueError(f"its head's {name} has shape {list(values.shape)}, not {shape}")
        if name in types:
            tensors[name] = quantizing.quantize(head, name, types[name], values, dtype)
        else:
            tensors[name] = values.to(model.device, dtype)
    head.requires_grad_(False).load_state_dict(tensors, strict=False, assign=True)
    borrow(head, model)
    return head


def _files_by_tensor(source: Path | str) -> dict[str, str]:
    if index := find_file(source, transformers.utils.SAFE_WEIGHTS_INDEX_NAME):
        return dict(json.loads(Path(index).read_bytes())["weight_map"])
    if whole := find_file(source, transformers.utils.SAFE_WEIGHTS_NAME):
        with safetensors.safe_open(whole, "pt") as file:
            return dict.fromkeys(file.keys(), transformers.utils.SAFE_WEIGHTS_NAME)
    return {}


def _stored_name(name: str, layout: dict[str, str], model: Any) -> str:
    start = next(each for each in layout if name.startswith(each))
    return layout[start].format(layers=model.config.get_text_config().num_hidden_layers) + name.removeprefix(start)


def load_head(source: Path | str, model: Any) -> Any:
    """None if the checkpoint has none. transformers skips these tensors when it loads the model."""
    with refusing(source, "its MTP head is damaged, or not as its config says"):
        files = _files_by_tensor(source)
        layouts = [each for each in _LAYOUTS if _stored_name("joiner.eh_proj.weight", each, model) in files]
        if not layouts:
            return None
        head = empty_head(model)

        def read(name: str) -> Tensor:
            if name not in files:
                raise ValueError(f"it lacks its head's tensor {name}")
            with safetensors.safe_open(find_file(source, files[name]) or files[name], "pt") as file:
                tensor: Tensor = file.get_tensor(name)
                return tensor

        def values_of(name: str) -> Tensor:
            stored = _stored_name(name, layouts[0], model)
            module, _, last = stored.rpartition(".")
            if stored in files or not module.endswith(".experts"):
                return read(stored)
            parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
            experts = range(len(head.get_parameter(name)))
            return torch.stack([torch.cat([read(f"{module}.{n}.{part}.weight") for part in parts]) for n in experts])

        return fill(head, model, values_of)
