"""What the `torchwick::experts` op needs from Python: shapes, and a backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu


def _backward(gradient: Tensor, inputs: list[Tensor], chosen: Tensor, first: int) -> list[Tensor]:
    """For experts that learn, one at a time."""
    hidden, weights, gate_up, down = inputs
    tokens, to_tokens = hidden.flatten(0, -2), gradient.flatten(0, -2)
    to_pairs, to_weights = tokens.new_zeros(chosen.numel(), tokens.shape[1]), weights.new_zeros(chosen.numel())
    to_gate_up, to_down = (each.new_zeros(each.shape) for each in (gate_up, down))
    choices = chosen.flatten().cpu() - first
    for expert in choices[(choices >= 0) & (choices < len(down))].unique().tolist():
        pairs = (choices == expert).nonzero()[:, 0].to(hidden.device)
        rows, share = pairs // chosen.shape[-1], weights.flatten()[pairs, None].to(hidden.dtype)
        given, to_output = tokens[rows], to_tokens[rows]
        gate, up = linear(given, gate_up[expert]).chunk(2, dim=1)
        active, to_active = silu(gate) * up, to_output @ down[expert]
        to_weights[pairs] = (to_active * active).sum(1).to(weights.dtype)
        to_both = share * torch.cat([torch.ops.aten.silu_backward(to_active * up, gate), to_active * silu(gate)], dim=1)
        to_pairs[pairs] = to_both @ gate_up[expert]
        to_gate_up[expert], to_down[expert] = to_both.T @ given, to_output.T @ (share * active)
    to_hidden = to_pairs.unflatten(0, (-1, chosen.shape[-1])).sum(1)
    return [to_hidden.view(hidden.shape), to_weights.view(weights.shape), to_gate_up, to_down]


def _frozen_backward_shapes(gradient: Tensor, hidden: Tensor, chosen: Tensor, weights: Tensor, *_: Any) -> Any:
    return hidden.new_empty(hidden.shape), weights.new_empty(weights.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.first, ctx.total = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    hidden, chosen, weights, gate_up, down = tensors = ctx.saved_tensors
    if any(ctx.needs_input_grad[3:5]):
        gradients = torch.ops.torchwick.experts_backward(gradient, [hidden, weights, gate_up, down], chosen, ctx.first)
    else:
        gradients = *torch.ops.torchwick.frozen_experts_backward(gradient, *tensors, ctx.first, ctx.total), None, None
    return gradients[0], None, *gradients[1:], None, None


def register() -> None:
    backward = "torchwick::experts_backward"
    torch.library.define(backward, torch.library.infer_schema(_backward, mutates_args=()))
    torch.library.impl(backward, "PrivateUse1", _backward)
    torch.library.register_fake(backward, lambda _, inputs, *__: [each.new_empty(each.shape) for each in inputs])
    torch.library.register_fake("torchwick::frozen_experts_backward", _frozen_backward_shapes)
    torch.library.register_fake("torchwick::experts", lambda hidden, *_: hidden.new_empty(hidden.shape))
    torch.library.register_autograd("torchwick::experts", _differentiate, setup_context=_save)
