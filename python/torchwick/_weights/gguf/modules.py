"""Layers that keep a file's blocks as they are, where those cannot be put in transformers' order.

They compute, save and load as the linear layers that they replace. `torch.save` of a model stores these classes' names.
"""

from typing import Any

import gguf
import torch
from torch import Tensor, nn

from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.layouts import by_head_of_keys, regrouped
from torchwick._weights.quantized import quantize


class InFileOrder(nn.Module):
    keeps_file_order = True

    def as_linear(self) -> nn.Linear:
        """Its weights are rounded again, to 8 bits, which loses next to nothing of them."""
        weight = self.state_dict()["weight"]
        linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        is_quantized = weight.device.type == "webgpu" and weight.shape[1] % 32 == 0
        linear.weight = nn.Parameter(quantize(weight, "Q8_0") if is_quantized else weight, requires_grad=False)
        return linear


class RegroupingLinear(InFileOrder, nn.Linear):
    """Its weight has the file's order of heads, because a block spans several."""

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


def fit_layers_to_blocks(file: GgufFile, model: Any) -> None:
    config = model.config
    for number, layer in enumerate(model.model.layers):
        delta = getattr(layer, "linear_attn", None)
        qkv, gate, out = (
            file.tensors.get(f"blk.{number}.{name}.weight") for name in ("attn_qkv", "attn_gate", "ssm_out")
        )
        if delta is None or qkv is None or gate is None or out is None:
            continue
        sharing = config.linear_num_value_heads // config.linear_num_key_heads
        if config.model_type == "qwen3_next":
            if qkv.tensor_type != gate.tensor_type:
                delta.in_proj_qkvz = SplitProjection(config, delta.in_proj_qkvz)
        elif sharing > 1 and config.linear_value_head_dim % gguf.GGML_QUANT_SIZES[out.tensor_type][0]:
            delta.out_proj = RegroupingLinear(delta.value_dim, config.hidden_size, config.linear_num_key_heads, sharing)
