"""Runs the experts of transformers' mixtures as indexed matmuls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.activations import SiLUActivation

from torchwick._hf.targets import runs_on_device

# transformers' implementations that ours stands in for.
REPLACED = ("grouped_mm", "batched_mm", "auto")
_ops = torch.ops.torchwick


class LowRank(NamedTuple):
    """An adapter, which adds `scale * left @ right` to the stack of weights with this name."""

    name: str
    left: Tensor
    right: Tensor
    scale: float


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def _is_frozen_swiglu(module: Any, default_gate: Callable[..., Tensor]) -> bool:
    plain = module.has_gate and not (module.has_bias or module.is_transposed or _has_norm(module))
    gated = plain and type(module)._apply_gate is default_gate
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters())
    return bool(gated and isinstance(module.act_fn, (torch.nn.SiLU, SiLUActivation)) and not learns)


def _terms(module: Any, name: str, adapters: Sequence[LowRank]) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """A stack, and each of its adapters' two, in the order of their use. All are (experts, outputs, inputs)."""
    stack, factors = getattr(module, name), [(x.right, x.left * x.scale) for x in adapters if x.name == name]
    if module.is_transposed:
        stack, factors = stack.mT, [(left.mT, right.mT) for right, left in factors]
    return stack, [(first.contiguous(), second.contiguous()) for first, second in factors]


def _enter(module: Any, name: str, adapters: Sequence[LowRank], rows: Tensor, chosen: Tensor) -> Any:
    stack, factors = _terms(module, name, adapters)
    total = _ops.enter_experts(rows, chosen, stack)
    for first, second in factors:
        total = total + _ops.enter_experts(_ops.enter_experts(rows, chosen, first), chosen.reshape(-1, 1), second)
    return total


def _leave(module: Any, adapters: Sequence[LowRank], rows: Tensor, chosen: Tensor, shares: Tensor) -> Any:
    stack, factors = _terms(module, "down_proj", adapters)
    total = _ops.leave_experts(rows, chosen, shares, stack)
    for first, second in factors:
        total = total + _ops.leave_experts(
            _ops.enter_experts(rows, chosen.reshape(-1, 1), first), chosen, shares, second
        )
    return total


def _as_two_matmuls(module: Any, adapters: Sequence[LowRank], hidden: Tensor, chosen: Tensor, shares: Tensor) -> Any:
    """The model's own activation runs between them."""
    # The number after the last expert's marks one that another rank holds.
    held = chosen.clamp(max=len(module.down_proj) - 1)

    def summed_by_token(of_pairs: Tensor) -> Tensor:
        return (of_pairs * shares.masked_fill(held != chosen, 0)[..., None]).sum(1)

    def biased(rows: Tensor, name: str) -> Any:
        return rows + getattr(module, f"{name}_bias")[held.flatten()] if module.has_bias else rows

    up = "gate_up_proj" if module.has_gate else "up_proj"
    rows = biased(_enter(module, up, adapters, hidden, chosen), up)
    active = (module._apply_gate(rows) if module.has_gate else module.act_fn(rows)).to(hidden.dtype)
    if _has_norm(module):
        rows = biased(_enter(module, "down_proj", adapters, active, chosen.reshape(-1, 1)), "down_proj")
        return summed_by_token(module._apply_post_expert_norm(rows, held.flatten()).unflatten(0, chosen.shape))
    output = _leave(module, adapters, active, chosen, shares)
    return output + summed_by_token(module.down_proj_bias[held]) if module.has_bias else output


def _suits_ours(module: Any, hidden: Tensor) -> bool:
    stacks = module.down_proj, module.gate_up_proj if module.has_gate else module.up_proj
    return runs_on_device(hidden) and all(each.is_contiguous() or each.mT.is_contiguous() for each in stacks)


def takes_adapter(module: Any, name: str, hidden: Tensor) -> bool:
    """Whether a call of the module reaches our implementation, which takes `adapters` for the stack with this name."""
    is_ours = hasattr(module, "has_gate") and module.config._experts_implementation in REPLACED
    return is_ours and name in ("gate_up_proj", "up_proj", "down_proj") and _suits_ours(module, hidden)


def ours_or(usual: Callable[..., Tensor], default_gate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An implementation of transformers' experts that leaves to `usual` those which ours cannot run."""

    @functools.wraps(usual)
    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: Sequence[LowRank] = ()
    ) -> Any:
        if not _suits_ours(self, hidden_states):
            return usual(self, hidden_states, top_k_index, top_k_weights)
        # Under autocast, the tokens may have another dtype than the weights.
        inputs = hidden_states.to(self.down_proj.dtype), top_k_index, top_k_weights
        if adapters or not _is_frozen_swiglu(self, default_gate):
            return _as_two_matmuls(self, adapters, *inputs).to(hidden_states.dtype)
        experts = self.gate_up_proj, self.down_proj, 0, self.down_proj.shape[0] + 1
        return _ops.experts(*inputs, *experts).to(hidden_states.dtype)

    return forward
