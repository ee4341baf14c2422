"""The settings of a table of hashed n-grams. The hash's constants are keys of a header, and buffers of a model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchwick._weights import empty
from torchwick._weights.gguf.header import Header, LongNumbers, SettingGroup, Settings

TABLE = "per_layer_token_embd.weight"
_CONSTANTS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
_SIZES = {
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
}
# For each of those. Making a model takes a search for a prime for each head, and more with each.
_MOST_SIZE, _MOST_HEADS = 64, 128
_USUAL_PADDING = 128


def _numbers(header: Header, key: str, count: int, least: int, most: int) -> list[int]:
    numbers: list[int] = header.value(key, list)
    if len(numbers) != count or not all(isinstance(each, int) and least <= each <= most for each in numbers):
        raise header.refusal(f"its {key} must hold {count} numbers from {least} to {most}")
    return numbers


def _read(header: Header, settings: Settings) -> Settings:
    if not header.value("ple.layers", list, []):
        return {}
    # A header has the constants of only one.
    (layer,) = _numbers(header, "ple.layers", 1, 0, settings["num_hidden_layers"] - 1)
    own = {name: header.size(key, most=_MOST_SIZE) for name, key in _SIZES.items()}
    if not 0 < (heads := (own["ngram_size"] - 1) * own["heads_per_ngram"]) <= _MOST_HEADS:
        raise header.refusal(f"its ple.heads_per_ngram gives {heads} heads, and must give from 1 to {_MOST_HEADS}")
    if TABLE not in header.tensors:
        raise header.refusal(f"tensor {TABLE} is missing")
    rows = min(int(header.tensors[TABLE].shape[-1]), 2**31 - 1)
    _numbers(header, "ple.layer_multipliers", own["ngram_size"], 0, 2**63 - 1)
    sizes, offsets = (
        _numbers(header, "ple.head_vocab_sizes", heads, 1, rows),
        _numbers(header, "ple.head_offsets", heads, 0, rows),
    )
    if any(offset + size > rows for offset, size in zip(offsets, sizes, strict=True)):
        raise header.refusal(f"its ple.head_offsets reach past the {rows} rows of tensor {TABLE}")
    # The model starts its n-grams anew after the first of these.
    ends = [
        header.size("ple.eos_token_id", least=0, most=settings["vocab_size"] - 1),
        *(settings["eos_token_id"] or ()),
    ]
    return own | {
        "ple_layer_ids": [layer + 1],
        "ple_embed_dim": heads * header.size("embedding_length_per_layer_input"),
        "ngram_vocab_size_base": sizes[0],
        "make_ngram_vocab_size_divisible_by": _USUAL_PADDING
        if rows == sum(sizes) + -sum(sizes) % _USUAL_PADDING
        else rows,
        "eos_token_id": list(dict.fromkeys(ends)),
    }


def _write(config: Any) -> Settings:
    if not config.ple_layer_ids:
        return {}
    if len(config.ple_layer_ids) > 1 or config.ple_embed_dim != config.hidden_size:
        raise ValueError("a GGUF file needs ple_layer_ids to name one layer, and ple_embed_dim to equal hidden_size")
    ends, heads = config.eos_token_id, (config.ngram_size - 1) * config.heads_per_ngram
    return {key: getattr(config, name) for name, key in _SIZES.items()} | {
        "ple.layers": [config.ple_layer_ids[0] - 1],
        "ple.eos_token_id": ends[0] if isinstance(ends, list) else ends,
        "embedding_length_per_layer_input": config.ple_embed_dim // heads,
    }


def key_of(name: str) -> str | None:
    """The one that holds a model's tensor, if any does."""
    return _CONSTANTS.get(name.rpartition(".")[2])


def put_constants(header: Header, model: nn.Module) -> None:
    """The config would give others, unless the model has the usual seed."""
    for name in empty.tensors_in(model):
        if key := key_of(name):
            empty.put(model, name, torch.tensor(header.value(key, list), device="cpu"))


def constant_keys(tensors: Mapping[str, Tensor]) -> Settings:
    return {key: LongNumbers(tensor.tolist()) for name, tensor in tensors.items() if (key := key_of(name))}


GROUP = SettingGroup(_read, _write)
