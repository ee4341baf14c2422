"""Layers that keep a file's blocks as they are, where those cannot be put in one tensor in transformers' order.

They compute, save and load as the layers that they replace. `torch.save` of a model stores these classes' names.
"""

import copy
from typing import Any

import gguf
import torch
from torch import Tensor, nn

from torchwick._weights import quantized
from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.layouts import by_head_of_keys, regrouped


class StandIn(nn.Module):
    """Any of these layers."""


class InFileOrder(StandIn):
    keeps_file_order = True

    def as_linear(self) -> nn.Linear:
        """Its weights are rounded again, to 8 bits, which loses next to nothing of them."""
        weight = self.state_dict()["weight"]
        linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        is_quantized = weight.device.type == "webgpu" and weight.shape[1] % 32 == 0
        linear.weight = nn.Parameter(
            quantized.quantize(weight, "Q8_0") if is_quantized else weight, requires_grad=False
        )
        return linear


class RegroupingLinear(InFileOrder, nn.Linear):
    """Its weight has the file's order of heads, because a block spans several."""

    regroups_its_inputs = True

    def __init__(self, inputs: int, outputs: int, key_heads: int, sharing: int) -> None:
        super().__init__(inputs, outputs, bias=False, device="meta")
        self.key_heads, self.sharing = key_heads, sharing

    def forward(self, heads: Tensor) -> Tensor:
        return super().forward(regrouped(heads, -1, self.key_heads, self.sharing))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = regrouped(self.weight.detach(), -1, self.sharing, self.key_heads)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if (name := f"{prefix}weight") in state_dict:
            state_dict[name] = regrouped(state_dict[name], -1, self.key_heads, self.sharing)
        super()._load_from_state_dict(state_dict, prefix, *args)


class SplitProjection(InFileOrder):
    """Qwen3-Next's projection as the file's two matrices, which have different block types."""

    def __init__(self, config: Any, whole: nn.Linear) -> None:
        super().__init__()
        self.config, values = config, config.linear_num_value_heads * config.linear_value_head_dim
        self.qkv = nn.Parameter(torch.empty(whole.out_features - values, whole.in_features, device="meta"))
        self.gate = nn.Parameter(torch.empty(values, whole.in_features, device="meta"))

    def forward(self, hidden: Tensor) -> Tensor:
        return by_head_of_keys(self.config, hidden @ self.qkv.T, hidden @ self.gate.T, dim=-1)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = by_head_of_keys(self.config, self.qkv.detach(), self.gate.detach())

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if (whole := state_dict.pop(f"{prefix}weight", None)) is not None:
            rows = by_head_of_keys(self.config, *torch.arange(len(whole)).split(len(self.qkv))).argsort()
            state_dict[f"{prefix}qkv"], state_dict[f"{prefix}gate"] = whole[rows].split(len(self.qkv))
        super()._load_from_state_dict(state_dict, prefix, *args)


class SplitExperts(StandIn):
    """Experts whose gates have another block type than their ups."""

    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Parameter(half.clone()) for half in whole.gate_up_proj.chunk(2, dim=1))
        self.down_proj, self.act_fn = whole.down_proj, whole.act_fn

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        if hidden.device.type != "webgpu":
            return self._one_by_one(hidden, chosen, shares)
        ops, rows = torch.ops.torchwick, hidden.to(self.down_proj.dtype)
        gates, ups = (ops.enter_experts(rows, chosen, each) for each in (self.gate_proj, self.up_proj))
        output: Tensor = ops.leave_experts(self.act_fn(gates) * ups, chosen, shares, self.down_proj)
        return output.to(hidden.dtype)

    def _one_by_one(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        output = torch.zeros_like(hidden)
        for expert in chosen.unique().tolist():
            tokens, places = torch.where(chosen == expert)
            given = hidden[tokens]
            active = self.act_fn(given @ self.gate_proj[expert].T) * (given @ self.up_proj[expert].T)
            weighed = active @ self.down_proj[expert].T * shares[tokens, places, None]
            output = output.index_add(0, tokens, weighed.to(output.dtype))
        return output

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}gate_up_proj"] = torch.cat([self.gate_proj.detach(), self.up_proj.detach()], dim=1)
        destination[f"{prefix}down_proj"] = self.down_proj.detach()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if (whole := state_dict.pop(f"{prefix}gate_up_proj", None)) is not None:
            state_dict[f"{prefix}gate_proj"], state_dict[f"{prefix}up_proj"] = whole.chunk(2, dim=1)
        super()._load_from_state_dict(state_dict, prefix, *args)


class PartedEmbedding(StandIn):
    """A table with more weights than one quantised tensor holds, such as Gemma 4's for all its layers."""

    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.num_embeddings, self.rows_of_a_part = whole.num_embeddings, quantized.MOST_ELEMENTS // whole.embedding_dim
        self.parts = nn.ModuleList()
        for rows in whole.weight.split(self.rows_of_a_part):
            part = copy.deepcopy(whole)
            part.weight, part.num_embeddings, part.padding_idx = nn.Parameter(rows), len(rows), None
            self.parts.append(part)
        self.register_state_dict_post_hook(PartedEmbedding._join)  # type: ignore[no-untyped-call]

    def forward(self, tokens: Tensor) -> Any:
        rows = None
        for number, part in enumerate(self.parts):
            places = tokens - number * self.rows_of_a_part
            own = part(places.clamp(0, len(part.get_parameter("weight")) - 1))
            rows = own if rows is None else own.where(places[..., None] >= 0, rows)
        return rows

    def _join(self, state_dict: Any, prefix: str, _: Any) -> None:
        parts = [state_dict.pop(f"{prefix}parts.{number}.weight") for number in range(len(self.parts))]
        state_dict[f"{prefix}weight"] = torch.cat([part.cpu() for part in parts])

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if (whole := state_dict.pop(f"{prefix}weight", None)) is not None:
            state_dict.update(
                {f"{prefix}parts.{n}.weight": rows for n, rows in enumerate(whole.split(self.rows_of_a_part))}
            )
        super()._load_from_state_dict(state_dict, prefix, *args)


def _fit_delta_rule(types: dict[str, Any], config: Any, delta: Any) -> None:
    sharing = config.linear_num_value_heads // config.linear_num_key_heads
    if config.model_type == "qwen3_next":
        if types.get("attn_qkv") != types.get("attn_gate"):
            delta.in_proj_qkvz = SplitProjection(config, delta.in_proj_qkvz)
    elif sharing > 1 and config.linear_value_head_dim % gguf.GGML_QUANT_SIZES[types["ssm_out"]][0]:
        delta.out_proj = RegroupingLinear(delta.value_dim, config.hidden_size, config.linear_num_key_heads, sharing)


def fit_layers_to_blocks(file: GgufFile, model: Any, first_block: int) -> None:
    for number, layer in enumerate(model.model.layers, first_block):
        names = "attn_qkv", "attn_gate", "ssm_out", "ffn_gate_exps", "ffn_up_exps"
        types = {name: each.tensor_type for name in names if (each := file.tensors.get(f"blk.{number}.{name}.weight"))}
        if hasattr(layer, "linear_attn") and "ssm_out" in types:
            _fit_delta_rule(types, model.config, layer.linear_attn)
        for path, module in list(layer.named_modules()) if types.get(names[3]) != types.get(names[4]) else ():
            if path.endswith("experts") and hasattr(module, "gate_up_proj") and hasattr(module, "act_fn"):
                layer.set_submodule(path, SplitExperts(module))
    table = getattr(model.model, "embed_tokens_per_layer", None)
    if table is not None and table.weight.numel() > quantized.MOST_ELEMENTS:
        model.model.embed_tokens_per_layer = PartedEmbedding(table)
