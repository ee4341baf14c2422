"""Qwen3-MoE for vLLM."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.models import qwen3_moe
from vllm.sequence import IntermediateTensors


def _added_once(output: Tensor | tuple[Tensor | None, ...]) -> Tensor:
    """Experts return either their whole output, or the shared and the routed parts of it."""
    if not isinstance(output, tuple):
        output = None, output
    if len(output) != 2:
        raise ValueError(f"experts must return a tensor or a (shared, fused) pair, not a tuple of {len(output)}")
    shared, fused = output
    if fused is None:
        raise ValueError("the experts returned no fused output")
    return fused if shared is None else shared + fused


class _SparseBlock(qwen3_moe.Qwen3MoeSparseMoeBlock):
    def forward(self, hidden_states: Tensor) -> Tensor:
        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        count = len(tokens)
        if self.is_sequence_parallel:
            ranks = get_tp_group()
            padded = torch.nn.functional.pad(tokens, (0, 0, 0, -count % ranks.world_size))
            tokens = padded.chunk(ranks.world_size)[ranks.rank_in_group]
        # The experts hold the router.
        output = _added_once(self.experts(hidden_states=tokens, router_logits=tokens))
        if self.is_sequence_parallel:
            output = ranks.all_gather(output, 0)[:count]
        return output.reshape(hidden_states.shape)


def upgrade_qwen3_moe_blocks_inplace(model: torch.nn.Module) -> int:
    """Makes a vLLM model's sparse blocks ours, with the weights that they have. Returns how many it changed."""
    blocks = [module for module in model.modules() if type(module) is qwen3_moe.Qwen3MoeSparseMoeBlock]
    for block in blocks:
        block.__class__ = _SparseBlock
    return len(blocks)


class Qwen3MoeForCausalLM(qwen3_moe.Qwen3MoeForCausalLM):
    """vLLM's class with upgraded blocks, and a first layer that has a residual like every other."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        upgrade_qwen3_moe_blocks_inplace(self)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        model, stages = self.model, get_pp_group()
        if stages.is_first_rank:
            hidden = model.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
            residual = torch.zeros_like(hidden)
        else:
            hidden, residual = intermediate_tensors["hidden_states"], intermediate_tensors["residual"]

        auxiliary = []
        for number in range(model.start_layer, model.end_layer + 1):
            if number in model.aux_hidden_state_layers:
                auxiliary.append(hidden + residual)
            if number < model.end_layer:
                hidden, residual = model.layers[number](positions, hidden, residual)
        if not stages.is_last_rank:
            return IntermediateTensors({"hidden_states": hidden, "residual": residual})
        hidden, _ = model.norm(hidden, residual)
        return (hidden, auxiliary) if auxiliary else hidden
