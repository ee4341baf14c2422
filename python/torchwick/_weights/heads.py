"""A model's MTP head: one more layer, which was trained to predict the token after the next.

Here it is a model of the same class with that one layer. It borrows the embedding and the output layer.
"""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from torchwick import _device
from torchwick._extension import core, native
from torchwick._weights import empty, fitting, quantizing, schemes
from torchwick._weights.files import refusing
from torchwick._weights.packed import Packing
from torchwick._weights.shards import Shards
from torchwick._weights.stored import Stored, weights_in

_BORROWED = ("model.embed_tokens.", "lm_head.")
# How the names of a head's tensors start in a checkpoint: Qwen's, and those of DeepSeek and GLM.
_LAYOUTS = (
    {
        "model.layers.0.": "mtp.layers.0.",
        "model.norm.": "mtp.norm.",
        "joiner.enorm.": "mtp.pre_fc_norm_embedding.",
        "joiner.hnorm.": "mtp.pre_fc_norm_hidden.",
        "joiner.eh_proj.": "mtp.fc.",
        "joiner.e_proj.": "mtp.fc_embedding.",
        "joiner.h_proj.": "mtp.fc_hidden.",
        "model.hyper_connection_mixer.": "mtp.hyper_connection_mixer.",
    },
    {
        "model.layers.0.": "model.layers.{layers}.",
        "model.norm.": "model.layers.{layers}.shared_head.norm.",
        **{f"joiner.{part}.": f"model.layers.{{layers}}.{part}." for part in ("enorm", "hnorm", "eh_proj")},
    },
)


class Joiner(nn.Module):
    """Makes the layer's input from a token's embedding and the hidden state before it."""

    def __init__(self, norm: nn.Module, features: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.features, self.enorm, self.hnorm = features, copy.deepcopy(norm), copy.deepcopy(norm)
        self.eh_proj = nn.Linear(2 * features, features, bias=False, dtype=dtype)

    def forward(self, embeddings: Tensor, hidden: Tensor) -> Any:
        return self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(hidden.to(embeddings.dtype))], dim=-1))


class StreamJoiner(nn.Module):
    """The same for a model with several residual streams. It adds the embedding to each, and they stay apart."""

    def __init__(self, norm: Any, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.features, self.hnorm = len(norm.weight), copy.deepcopy(norm)
        self.enorm = type(norm)(width, eps=norm.eps).to(dtype)
        self.e_proj, self.h_proj = (nn.Linear(width, width, bias=False, dtype=dtype) for _ in range(2))

    def forward(self, embeddings: Tensor, hidden: Tensor) -> Any:
        streams = self.hnorm(hidden.to(embeddings.dtype)).unflatten(-1, (-1, embeddings.shape[-1]))
        return (self.h_proj(streams) + self.e_proj(self.enorm(embeddings))[..., None, :]).flatten(-2)


def mixer_of(model: Any) -> Any:
    """What joins its residual streams after the last layer, if it has several."""
    return getattr(model.get_decoder(), "hyper_connection_mixer", None)


def inputs_for(head: Any, tokens: Tensor, features: Tensor | None) -> Tensor:
    """Without `features`, only their shape is right."""
    embeddings = head.get_input_embeddings()(tokens)
    if features is None:
        features = embeddings.repeat(1, 1, head.joiner.features // embeddings.shape[-1])
    inputs: Tensor = head.joiner(embeddings, features)
    return inputs


def empty_head(model: Any) -> Any:
    config = copy.deepcopy(model.config.get_text_config())
    if getattr(config, "num_mtp_layers", None):
        config = config.get_mtp_config()
    config.num_hidden_layers = 1
    if getattr(config, "layer_types", None):
        config.layer_types = ["full_attention"]
    if getattr(config, "ple_layer_ids", None):
        config.ple_layer_ids = []
    with torch.device("meta"):
        head: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=model.dtype)
        if (mixer := mixer_of(head)) is None:
            head.joiner = Joiner(head.model.norm, config.hidden_size, model.dtype)
        else:
            head.joiner = StreamJoiner(mixer.hc_norm, config.hidden_size, model.dtype)
            # Its `forward` repeats its input this many times, and that has all the streams already.
            head.config.hc_count = 1
    return head.eval()


def own_shapes(head: Any) -> dict[str, list[int]]:
    return {name: shape for name, shape in empty.shapes_in(head).items() if not name.startswith(_BORROWED)}


def borrow(head: Any, model: Any) -> None:
    head.model.embed_tokens, head.lm_head = model.get_input_embeddings(), model.get_output_embeddings()
    head.model.rotary_emb = model.get_decoder().rotary_emb


def fits(head: Any, model: Any) -> bool:
    """The model may have been moved or cast since."""
    weight = next(each for each in head.joiner.parameters() if each.dim() > 1)
    return bool(weight.device == model.device and weight.dtype == model.dtype)


def block_types(head: Any, model: Any) -> dict[str, str]:
    """A quantised model gets a head in the same format, or else in 8 bits."""
    formats = {native.block_format(each) for each in model.get_decoder().layers[-1].parameters()}
    block_type = next((each for each in ("Q4_K", "Q4_0", "Q6_K") if each in formats), "Q8_0")
    return quantizing.block_types(head, block_type) if formats != {None} else {}


def _own_names(stored: Iterable[str], layout: dict[str, str], model: Any) -> dict[str, str]:
    """For those of a checkpoint's names that the layout covers."""
    layers = model.config.get_text_config().num_hidden_layers
    starts = {start.format(layers=layers): own for own, start in layout.items()}
    names = {}
    for name in stored:
        if start := max(filter(name.startswith, starts), key=len, default=None):
            names[name] = starts[start] + name.removeprefix(start)
    return names


def _fill(head: Any, stored: Stored, model: Any) -> None:
    tensors, own, wanted = empty.tensors_in(head), own_shapes(head), block_types(head, model)
    if missing := sorted(own.keys() - stored.sources.keys()):
        raise ValueError(f"its MTP head lacks {len(missing)} tensors, such as {missing[0]}")
    sizes = fitting.sizes_of(head, wanted | stored.block_types())
    places = fitting.places_for(head, {name: sizes[name] for name in own}, fitting.budget_beside(model))
    for name, place in transformers.utils.logging.tqdm(places.items(), desc="Loading the head"):
        is_exact = any(each in name for each in head._keep_in_fp32_modules_strict or ())
        dtype = torch.float32 if is_exact else tensors[name].dtype
        with _device.device(place.device):
            empty.put(head, name, stored.tensor(name, wanted.get(name), dtype, place.in_host))


def _stored_names(shards: Shards, packing: Packing | None, model: Any) -> dict[str, str] | None:
    stored = weights_in(shards, packing)
    by_layout = (_own_names(stored, layout, model) for layout in _LAYOUTS)
    return next((each for each in by_layout if any(name.startswith("joiner.") for name in each.values())), None)


def has_head(source: Path, model: Any) -> bool:
    return _stored_names(*schemes.shards_in(source), model) is not None


def has_tensors_of_head(source: Path) -> bool:
    """Even in a layout that we do not read, such as Nemotron's."""
    return any(name.startswith("mtp.") for name in weights_in(*schemes.shards_in(source)))


def load_head(source: Path, model: Any) -> Any:
    """None if the checkpoint has none. transformers skips these tensors when it loads the model."""
    with refusing(source, "its MTP head is damaged, or not as its config says"):
        shards, packing = schemes.shards_in(source)
        if (names := _stored_names(shards, packing, model)) is None:
            return None
        head = empty_head(model)
        _fill(head, Stored(head, shards, packing, names), model)
        borrow(head, model)
        return head


def locate(source: Path, model: Any, head: Any) -> dict[str, core.Source | None]:
    shards, packing = schemes.shards_in(source)
    return Stored(head, shards, packing, _stored_names(shards, packing, model)).locate()
