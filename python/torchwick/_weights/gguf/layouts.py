"""Where a GGUF file keeps each parameter of a transformers model, and how llama.cpp's converter has changed it."""

import re
from collections.abc import Callable, Container, Mapping
from typing import Any

import gguf
import torch
from torch import Tensor

from torchwick._extension import core
from torchwick._weights.gguf import ngrams
from torchwick._weights.gguf.architectures import Architecture
from torchwick._weights.gguf.rope import head_of
from torchwick._weights.gguf.tensor_rules import Source, Wanted, alone_or_merged, rows_of

# A router adds one of these to its scores before it chooses.
_ROUTERS_BIASES = ("e_score_correction_bias", "expert_bias")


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


def _delta_rule_source(present: Container[str], config: Any, block: str, part: str, shape: list[int]) -> Source:
    key_heads, values = config.linear_num_key_heads, config.linear_num_value_heads * config.linear_value_head_dim
    sharing = 1 if config.model_type == "qwen3_next" else config.linear_num_value_heads // key_heads

    def rows(stored: Tensor) -> Tensor:
        return regrouped(stored, 0, sharing, key_heads)

    def last_rows(stored: Tensor) -> Tensor:
        return torch.cat([stored[:-values], rows(stored[-values:])])

    def columns(stored: Tensor) -> Tensor:
        return regrouped(stored.flatten(1), 1, sharing, key_heads) if sharing > 1 else stored

    def projection(alone: str, merged: str, first: int, total: int, arrange: Callable[[Tensor], Tensor]) -> Source:
        own = alone_or_merged(present, f"{block}.{alone}.weight", f"{block}.{merged}.weight", shape, first, total)
        return Source(own.shapes, lambda stored: arrange(own.arrange(stored)))

    convolved, value_heads = 2 * key_heads * config.linear_key_head_dim + values, config.linear_num_value_heads
    if part == "in_proj_qkvz" and f"{block}.ssm_in.weight" not in present:
        shapes = {
            f"{block}.attn_qkv.weight": [shape[0] - values, shape[1]],
            f"{block}.attn_gate.weight": [values, shape[1]],
        }
        return Source(shapes, lambda *stored: by_head_of_keys(config, *stored))
    return {
        "in_proj_qkv": projection("attn_qkv", "attn_qkv_gate", 0, convolved + values, last_rows),
        "in_proj_z": projection("attn_gate", "attn_qkv_gate", convolved, convolved + values, rows),
        "in_proj_a": projection("ssm_alpha", "ssm_beta_alpha", value_heads, 2 * value_heads, rows),
        "in_proj_b": projection("ssm_beta", "ssm_beta_alpha", 0, 2 * value_heads, rows),
        "in_proj_qkvz": Source({f"{block}.ssm_in.weight": shape}),
        "in_proj_ba": Source({f"{block}.ssm_ba.weight": shape}),
        "conv1d": Source({f"{block}.ssm_conv1d.weight": [shape[0], shape[-1]]}, last_rows),
        "dt_bias": Source({f"{block}.ssm_dt.bias": shape}, rows, keeps_f32=True),
        "A_log": Source(
            {f"{block}.ssm_a": shape},
            rows,
            change=core.Change.LOG_OF_NEGATIVE,
            keeps_f32=True,
        ),
        "norm": Source({f"{block}.ssm_norm.weight": shape}),
        "out_proj": Source(
            {f"{block}.ssm_out.weight": shape}, columns, config.linear_num_value_heads if sharing > 1 else 1
        ),
        # Those of the layers in modules.py.
        "in_proj_qkvz.qkv": Source({f"{block}.attn_qkv.weight": shape}),
        "in_proj_qkvz.gate": Source({f"{block}.attn_gate.weight": shape}),
    }[part]


def _gate_and_up_source(present: Container[str], block: str, shape: list[int]) -> Source:
    if f"{block}.ffn_gate_up_exps.weight" in present:
        return Source({f"{block}.ffn_gate_up_exps.weight": shape})
    halves = {f"{block}.ffn_{part}_exps.weight": [shape[0], shape[1] // 2, shape[2]] for part in ("gate", "up")}
    return Source(halves, lambda *stored: torch.cat(stored, dim=1))


def _gpt_oss_source(block: str, part: str, shape: list[int]) -> Source:
    """Its gates and ups take turns."""
    if part == "down_proj":
        return Source({f"{block}.ffn_down_exps.weight": [shape[0], shape[2], shape[1]]}, is_transposed=True)
    is_bias = len(shape) == 2
    half = [shape[0], shape[-1] // 2, *shape[1:-1]]
    halves = {f"{block}.ffn_{each}_exps.{'bias' if is_bias else 'weight'}": half for each in ("gate", "up")}
    return Source(
        halves, lambda *stored: torch.stack(stored, dim=2), half[1] if is_bias else 1, is_transposed=not is_bias
    )


def _latent_source(config: Any, block: str) -> Source:
    """llama.cpp multiplies queries by the keys' half of this matrix, and so stores that half turned."""
    heads, rank = config.num_attention_heads, config.kv_lora_rank
    halves = {
        f"{block}.attn_k_b.weight": [heads, rank, config.qk_nope_head_dim],
        f"{block}.attn_v_b.weight": [heads, config.v_head_dim, rank],
    }
    return Source(halves, lambda keys, values: torch.cat([keys.mT, values], dim=1), expands=True)


class Layout:
    """`present` has the names of a file's tensors, which choose among its variants. It is empty for a new file."""

    def __init__(self, architecture: Architecture, config: Any, present: Container[str]) -> None:
        self._architecture, self._config, self._present = architecture, config, present
        numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(
            numbers[architecture.named_as or architecture.name], config.num_hidden_layers + 1
        )

    def sources(self, shapes: Mapping[str, list[int]], modules: Mapping[str, Any]) -> dict[str, Source]:
        """For the parameters that have these `shapes`. `modules` may hold some of those in modules.py."""
        sources = {}
        for name, shape in shapes.items():
            if ngrams.key_of(name):
                continue
            path = name.rpartition(".")[0]
            whole, _, number = path.rpartition(".parts.")
            if table := modules.get(whole) if whole else None:
                stored = self._stored_name(f"{whole}.weight")
                sources[name] = rows_of(stored, shape, int(number) * table.rows_of_a_part, table.num_embeddings)
            elif getattr(modules.get(path), "regroups_its_inputs", False):
                sources[name] = Source(self._source(name, shape).shapes)
            else:
                sources[name] = self._source(name, shape)
        return sources

    def head_sources(self, shapes: Mapping[str, list[int]]) -> dict[str, Source]:
        """A head is the block after the model's last, with a few more tensors."""
        number, sources = self._config.num_hidden_layers, {}
        for name, shape in shapes.items():
            if name.startswith("model.layers."):
                sources[name] = self._source(name.replace(".0.", f".{number}.", 1), shape)
            elif rule := self._architecture.head_rules.get(name.rpartition(".")[0]):
                sources[name] = rule(Wanted(self._config, self._present, f"blk.{number}.nextn.", "weight", shape))
            else:
                part = name.removeprefix("joiner.").replace("model.norm", "shared_head_norm")
                sources[name] = self._plain_source(f"blk.{number}.nextn.{part}", name, shape)
        return sources

    def _stored_name(self, name: str) -> str:
        suffixes = ".weight", ".bias"
        if name == "lm_head.weight":
            # The package's table lacks it for architectures whose released models are all tied.
            return "output.weight"
        if name.endswith(suffixes):
            return str(self._names.get_name(name, suffixes) or name)
        return f"{self._names.get_name(name) or name}.weight"

    def _source(self, name: str, shape: list[int]) -> Source:
        in_layer = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
        number, part = in_layer.groups() if in_layer else ("", name)
        block, (module, _, last) = f"blk.{number}", part.rpartition(".")
        if rule := self._architecture.rules.get(part) or self._architecture.rules.get(module):
            return rule(Wanted(self._config, self._present, f"{block}." if in_layer else "", last, shape))
        if last in _ROUTERS_BIASES:
            return Source({f"{block}.exp_probs_b.bias": shape}, keeps_f32=True)
        if part.startswith("linear_attn."):
            part = part.removeprefix("linear_attn.").removesuffix(".weight")
            return _delta_rule_source(self._present, self._config, block, part, shape)
        if module.endswith("experts") and self._config.model_type == "gpt_oss":
            return _gpt_oss_source(block, last, shape)
        if module.endswith("experts") and len(shape) == 3:
            alone = Source({f"{block}.ffn_{last.removesuffix('_proj')}_exps.weight": shape})
            return _gate_and_up_source(self._present, block, shape) if last == "gate_up_proj" else alone
        if module.endswith("kv_b_proj") and f"{block}.attn_kv_b.weight" not in self._present:
            return _latent_source(self._config, block)
        if re.fullmatch(r"(self_attn|mixer)\.[qkv]_proj", module):
            return self._projection_source(int(number), module[-6], last, shape)
        return self._plain_source(self._stored_name(name), name, shape)

    def _projection_source(self, number: int, kind: str, last: str, shape: list[int]) -> Source:
        source, fused = Source({f"blk.{number}.attn_{kind}.{last}": shape}), f"blk.{number}.attn_qkv.{last}"
        if fused in self._present:
            config = self._config.per_layer_config[number] if self._architecture.name == "gemma4" else self._config
            heads = config.num_attention_heads * (2 if hasattr(config, "linear_num_key_heads") else 1)
            counts = {"q": heads, "k": config.num_key_value_heads, "v": config.num_key_value_heads}
            head, before = shape[0] // counts[kind], sum(list(counts.values())[: "qkv".index(kind)])
            source = rows_of(fused, shape, before * head, sum(counts.values()) * head)
        if self._architecture.turns_neighbours and kind != "v":
            pick, half = source.arrange, head_of(self._config) // 2
            source.arrange = lambda rows: pick(rows).unflatten(0, (-1, half, 2)).transpose(1, 2)
        return source

    def _plain_source(self, stored: str, name: str, shape: list[int]) -> Source:
        # A convolution over each channel alone is stored without its dimension of 1.
        source = Source({stored: [shape[0], shape[2]] if ".conv." in name and len(shape) == 3 else shape})
        if self._architecture.shifts_norms and name.endswith("norm.weight"):
            source.change = core.Change.MINUS_ONE
        return source
