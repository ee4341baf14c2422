"""vLLM's mixture layers, on the `torchwick::experts` op."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_dp_group, get_ep_group, get_tp_group
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

_PLAIN = {
    "use_grouped_topk": False,
    "custom_routing_function": None,
    "scoring_func": "softmax",
    "routed_scaling_factor": 1.0,
    "e_score_correction_bias": None,
    "apply_router_weight_on_input": False,
    "swiglu_limit": None,
}


class Experts(MoERunner):
    """Returns the shared and the routed experts' outputs, added and reduced over the ranks."""

    def __init__(self, *, shared_experts: torch.nn.Module | None = None, **arguments: Any) -> None:
        super().__init__(shared_experts=shared_experts, **arguments)
        routed, config = self.routed_experts, self.moe_config
        unusual = [name for name, plain in _PLAIN.items() if getattr(routed, name) not in (plain,)]
        own = ("routed_input_transform", "routed_output_transform", "shared_expert_gate")
        unusual += [name for name in own if getattr(self, name) is not None]
        unusual += ["routed_scaling_factor"] * (self.routed_scaling_factor != 1) + ["biases"] * config.has_bias
        unusual += [config.activation.value] * (config.activation.value != "silu")
        if unusual:
            raise ValueError(f"experts with {unusual[0]} are not supported on WebGPU")
        # A bound method, since the block already holds the module and its weights.
        self._shared = shared_experts and shared_experts.__call__
        each, spare = divmod(config.num_experts, config.ep_size)
        self._first = config.ep_rank * each + min(config.ep_rank, spare)

    def _routed(self, hidden: Tensor, scores: Tensor) -> Tensor:
        """Ranks that hold different tokens pool them, since each holds only a part of the experts."""
        routed, config = self.routed_experts, self.moe_config
        pool = get_ep_group() if config.is_sequence_parallel else get_dp_group()
        hidden, scores = pool.all_gather(hidden, 0), pool.all_gather(scores, 0)
        weights, chosen = scores.softmax(-1, dtype=torch.float32).topk(config.experts_per_token)
        if routed.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        held = routed.w13_weight, routed.w2_weight, self._first, config.num_experts
        own: Tensor = pool.reduce_scatter(torch.ops.torchwick.experts(hidden, chosen, weights, *held), 0)
        return own

    def forward(self, hidden_states: Tensor, router_logits: Tensor, **_: Any) -> Tensor:
        ranks = get_tp_group()
        output = self._routed(hidden_states, router_logits if self.gate is None else self.gate(hidden_states)[0])
        if self.moe_config.is_sequence_parallel:
            # The shared expert is cut across the ranks, so each needs the others' tokens.
            if self._shared:
                output = output + ranks.reduce_scatter(self._shared(ranks.all_gather(hidden_states, 0)), 0)
            return output
        if self._shared:
            output = output + self._shared(hidden_states)
        return output if self.moe_config.skip_final_all_reduce else ranks.all_reduce(output)
