"""Runs the experts of transformers' mixtures as indexed matmuls."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.activations import SiLUActivation

from torchwick._extension import native
from torchwick._hf.targets import runs_on_device


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def _is_swiglu(module: Any, default_gate: Callable[..., Tensor]) -> bool:
    plain = module.has_gate and not (module.has_bias or module.is_transposed or _has_norm(module))
    gated = plain and type(module)._apply_gate is default_gate
    return bool(gated and isinstance(module.act_fn, (torch.nn.SiLU, SiLUActivation)))


def _weights(module: Any) -> tuple[Tensor, Tensor]:
    """Each as (experts, outputs, inputs)."""
    up, down = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    return (up.mT, down.mT) if module.is_transposed else (up, down)


def _suits_two_matmuls(module: Any, hidden: Tensor) -> bool:
    """They have no backward pass, and `torch.compile` cannot see them."""
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in (hidden, *module.parameters()))
    return not (torch.compiler.is_compiling() or learns) and all(each.is_contiguous() for each in _weights(module))


def _as_two_matmuls(module: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """The model's own activation runs between them."""
    up, down = _weights(module)
    # The number after the last expert's marks one that another rank holds.
    held = chosen.clamp(max=len(up) - 1)

    def summed_by_token(of_pairs: Tensor) -> Tensor:
        return (of_pairs * shares.masked_fill(held != chosen, 0)[..., None]).sum(1)

    rows = native.enter_experts(hidden, chosen, up)
    if module.has_bias:
        rows = rows + (module.gate_up_proj_bias if module.has_gate else module.up_proj_bias)[held.flatten()]
    active = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    if _has_norm(module):
        rows = native.enter_experts(active.to(down.dtype), chosen.reshape(-1, 1), down)
        rows = module.post_expert_norm(rows + module.down_proj_bias[held.flatten()] if module.has_bias else rows)
        return summed_by_token(rows.unflatten(0, chosen.shape))
    output: Tensor = native.leave_experts(active.to(down.dtype), chosen, shares, down)
    return output + summed_by_token(module.down_proj_bias[held]) if module.has_bias else output


def ours_or(usual: Callable[..., Tensor], default_gate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An implementation of transformers' experts that leaves to `usual` those which ours cannot run."""

    @functools.wraps(usual)
    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        if runs_on_device(hidden_states):
            # Under autocast, the tokens may have another dtype than the weights.
            inputs = hidden_states.to(self.down_proj.dtype), top_k_index, top_k_weights
            if _is_swiglu(self, default_gate):
                experts = self.gate_up_proj, self.down_proj, 0, self.down_proj.shape[0] + 1
                return torch.ops.torchwick.experts(*inputs, *experts).to(hidden_states.dtype)
            if len(hidden_states) and _suits_two_matmuls(self, hidden_states):
                step = native.most_expert_tokens(top_k_index.shape[1], max(_weights(self)[0].shape[1:]))
                pieces = zip(*(each.split(step) for each in inputs), strict=True)
                outputs = [_as_two_matmuls(self, *piece) for piece in pieces]
                return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).to(hidden_states.dtype)
        return usual(self, hidden_states, top_k_index, top_k_weights)

    return forward
