"""Where a GGUF file keeps each parameter of a transformers model, and how llama.cpp's converter has changed it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gguf
import torch
from torch import Tensor

from torchwick._weights.gguf.file import GgufFile


@dataclass
class Source:
    # The shape of each tensor in the file, by its name.
    shapes: dict[str, list[int]]
    # Puts the tensors' bytes in the parameter's order. It moves only whole blocks.
    arrange: Callable[..., Tensor] = lambda stored: stored
    # For small parameters, whose values are changed too.
    convert: Callable[[Tensor], Tensor] | None = None
    keeps_f32: bool = False


def regrouped(heads: Tensor, dim: int, outer: int, inner: int) -> Tensor:
    """Swaps the two numbers that name a head along `dim`.

    transformers keeps together the heads of values that share a head of keys. A Qwen3.5 file takes one of each in turn.
    """
    dim %= heads.dim()
    return torch.unflatten(heads, dim, (outer, inner, -1)).transpose(dim, dim + 1).flatten(dim, dim + 2)


def by_head_of_keys(config: Any, queries_keys_values: Tensor, gates: Tensor, dim: int = 0) -> Tensor:
    """Qwen3-Next has one projection, with all that belongs to a head of keys together."""
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    parts = [*queries_keys_values.split([keys, keys, gates.shape[dim]], dim), gates]
    dim %= gates.dim()
    return torch.cat([part.unflatten(dim, (config.linear_num_key_heads, -1)) for part in parts], dim + 1).flatten(
        dim, dim + 1
    )


def _delta_rule_source(file: GgufFile, config: Any, name: str, shape: list[int]) -> Source:
    block, part = f"blk.{name.split('.')[2]}", name.partition(".linear_attn.")[2].removesuffix(".weight")
    key_heads, values = config.linear_num_key_heads, config.linear_num_value_heads * config.linear_value_head_dim
    sharing = 1 if config.model_type == "qwen3_next" else config.linear_num_value_heads // key_heads

    def rows(stored: Tensor) -> Tensor:
        return regrouped(stored, 0, sharing, key_heads)

    def last_rows(stored: Tensor) -> Tensor:
        return torch.cat([stored[:-values], rows(stored[-values:])])

    def columns(stored: Tensor) -> Tensor:
        return regrouped(stored.flatten(1), 1, sharing, key_heads) if sharing > 1 else stored

    if part == "in_proj_qkvz" and f"{block}.ssm_in.weight" not in file.tensors:
        shapes = {
            f"{block}.attn_qkv.weight": [shape[0] - values, shape[1]],
            f"{block}.attn_gate.weight": [values, shape[1]],
        }
        return Source(shapes, lambda *stored: by_head_of_keys(config, *stored))
    return {
        "in_proj_qkv": Source({f"{block}.attn_qkv.weight": shape}, last_rows),
        "in_proj_z": Source({f"{block}.attn_gate.weight": shape}, rows),
        "in_proj_a": Source({f"{block}.ssm_alpha.weight": shape}, rows),
        "in_proj_b": Source({f"{block}.ssm_beta.weight": shape}, rows),
        "in_proj_qkvz": Source({f"{block}.ssm_in.weight": shape}),
        "in_proj_ba": Source({f"{block}.ssm_ba.weight": shape}),
        "conv1d": Source({f"{block}.ssm_conv1d.weight": [shape[0], shape[-1]]}, last_rows),
        "dt_bias": Source({f"{block}.ssm_dt.bias": shape}, rows, keeps_f32=True),
        "A_log": Source({f"{block}.ssm_a": shape}, rows, lambda rates: rates.neg().log(), keeps_f32=True),
        "norm": Source({f"{block}.ssm_norm.weight": shape}),
        "out_proj": Source({f"{block}.ssm_out.weight": shape}, columns),
        # Those of the layers in modules.py.
        "in_proj_qkvz.qkv": Source({f"{block}.attn_qkv.weight": shape}),
        "in_proj_qkvz.gate": Source({f"{block}.attn_gate.weight": shape}),
    }[part]


def _conversion(config: Any, name: str) -> Callable[[Tensor], Tensor] | None:
    """Hybrid models add 1 to a norm's weights as they run, and the converter has done it for them."""
    is_shifted = name.endswith("norm.weight") and hasattr(config, "linear_num_key_heads")
    return (lambda weights: weights - 1) if is_shifted else None


def _names(file: GgufFile) -> Any:
    architecture = file.value("general.architecture", str)
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(numbers[architecture], file.value(f"{architecture}.block_count", int))


def sources_of(file: GgufFile, config: Any, shapes: dict[str, list[int]]) -> dict[str, Source]:
    """By the names of the parameters that have these `shapes`."""
    names = _names(file)

    def source_of(name: str, shape: list[int]) -> Source:
        if ".linear_attn." in name:
            return _delta_rule_source(file, config, name, shape)
        if name.endswith("experts.gate_up_proj"):
            block = f"blk.{name.split('.')[2]}"
            if f"{block}.ffn_gate_up_exps.weight" in file.tensors:
                return Source({f"{block}.ffn_gate_up_exps.weight": shape})
            halves = {f"{block}.ffn_{part}_exps.weight": [shape[0], shape[1] // 2, shape[2]] for part in ("gate", "up")}
            return Source(halves, lambda *stored: torch.cat(stored, dim=1))

        stored = names.get_name(name if name.endswith((".weight", ".bias")) else f"{name}.weight", (".weight", ".bias"))
        source = Source({str(stored): shape}, convert=_conversion(config, name))
        if config.model_type == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            # llama.cpp's RoPE turns neighbouring features together, and transformers' turns a head's two halves.
            source.arrange = lambda rows: rows.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2)
        return source

    return {name: source_of(name, shape) for name, shape in shapes.items()}


def head_sources_of(file: GgufFile, config: Any, shapes: dict[str, list[int]]) -> dict[str, Source]:
    """A head is the block after the model's last, with a few more tensors."""
    number, sources = config.num_hidden_layers, {}
    in_block = {name: name.replace(".0.", f".{number}.", 1) for name in shapes if name.startswith("model.layers.")}
    of_block = sources_of(file, config, {renamed: shapes[name] for name, renamed in in_block.items()})
    for name, shape in shapes.items():
        part = name.removeprefix("joiner.").replace("model.norm", "shared_head_norm")
        own = Source({f"blk.{number}.nextn.{part}": shape}, convert=_conversion(config, name))
        sources[name] = of_block[in_block[name]] if name in in_block else own
    return sources
