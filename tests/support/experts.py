"""Tiny mixtures, and the experts op beside a loop over experts."""

import torch
from torch.nn.functional import linear, silu

from tests.support.helpers import tiny_model

QWEN = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
MIXTURES = {
    "qwen3": ("Qwen3Moe", QWEN | {"norm_topk_prob": True}),
    "qwen3-dense-layer": ("Qwen3Moe", QWEN | {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    "qwen2-sparse-step": ("Qwen2Moe", QWEN | {"shared_expert_intermediate_size": 48, "decoder_sparse_step": 2}),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "granite": ("GraniteMoe", {"num_local_experts": 6, "num_experts_per_tok": 2, "residual_multiplier": 0.7}),
}


def mixture(name, dtype=torch.float32, **overrides):
    family, settings = MIXTURES[name]
    return tiny_model(family, dtype, **(settings | overrides))


def problem(tokens, count=6, per_token=2, width=32, inner=24, dtype=torch.float32):
    weights, chosen = torch.rand(tokens, count).topk(per_token)
    gate_up, down = torch.randn(count, 2 * inner, width) / width**0.5, torch.randn(count, width, inner) / inner**0.5
    return [torch.randn(tokens, width).to(dtype), chosen, weights.to(dtype), gate_up.to(dtype), down.to(dtype)]


def by_loop(hidden, chosen, weights, gate_up, down):
    total = torch.zeros(hidden.shape)
    for expert in chosen.unique().tolist():
        gate, up = linear(hidden.float(), gate_up[expert].float()).chunk(2, -1)
        total = total + linear(silu(gate) * up, down[expert].float()) * (weights * (chosen == expert)).sum(-1, True)
    return total.to(hidden.dtype)


def by_op(*tensors, first=0, total=None):
    return torch.ops.torchwick.experts(*tensors, first, total or len(tensors[-1]))
