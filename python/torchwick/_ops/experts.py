"""What the ops of a mixture of experts need from Python: shapes, and backward passes."""

from typing import Any

import torch
from torch import Tensor

_ops = torch.ops.torchwick
_Gradients = tuple[Tensor | None, ...]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.numbers = [each for each in inputs if not isinstance(each, Tensor)]
    ctx.save_for_backward(*(each for each in inputs if isinstance(each, Tensor)))


def _swiglu_backward(ctx: Any, gradient: Tensor) -> _Gradients:
    if any(ctx.needs_input_grad[3:5]):
        raise RuntimeError("torchwick::experts takes frozen weights; those that learn need enter_experts")
    to_hidden, to_shares = _ops.frozen_experts_backward(gradient, *ctx.saved_tensors, *ctx.numbers)
    return to_hidden, None, to_shares, None, None, None, None


# Entering and leaving are each other's transposes.
def _enter_backward(ctx: Any, gradient: Tensor) -> _Gradients:
    hidden, chosen, up = ctx.saved_tensors
    to_hidden = to_up = None
    if ctx.needs_input_grad[0]:
        to_hidden = _ops.leave_experts(gradient, chosen, gradient.new_ones(chosen.shape), up.mT)
    if ctx.needs_input_grad[2]:
        to_up = _ops.expert_outer_products(hidden, gradient, chosen, len(up)).mT.to(up.dtype)
    return to_hidden, None, to_up


def _leave_backward(ctx: Any, gradient: Tensor) -> _Gradients:
    active, chosen, shares, down = ctx.saved_tensors
    to_pairs, share = _ops.enter_experts(gradient, chosen, down.mT), shares.reshape(-1, 1)
    to_shares = (to_pairs.float() * active).sum(1).view(shares.shape).to(shares.dtype)
    to_down = None
    if ctx.needs_input_grad[3]:
        weighed = (active * share).to(active.dtype)
        to_down = _ops.expert_outer_products(gradient, weighed, chosen, len(down)).to(down.dtype)
    return (to_pairs * share).to(active.dtype), None, to_shares, to_down


def _swiglu_gradient_shapes(gradient: Tensor, hidden: Tensor, chosen: Tensor, shares: Tensor, *_: Any) -> Any:
    return hidden.new_empty(hidden.shape), shares.new_empty(shares.shape)


def _outer_shape(of_tokens: Tensor, of_pairs: Tensor, chosen: Tensor, count: int) -> Tensor:
    return of_tokens.new_empty(count, of_tokens.shape[1], of_pairs.shape[1], dtype=torch.float32)


def register() -> None:
    shapes: dict[str, Any] = {
        "experts": lambda hidden, *_: hidden.new_empty(hidden.shape),
        "enter_experts": lambda hidden, chosen, up: hidden.new_empty(chosen.numel(), up.shape[1]),
        "leave_experts": lambda active, chosen, shares, down: active.new_empty(chosen.shape[0], down.shape[1]),
        "frozen_experts_backward": _swiglu_gradient_shapes,
        "expert_outer_products": _outer_shape,
    }
    for name, shape in shapes.items():
        torch.library.register_fake(f"torchwick::{name}", shape)
    backwards = {"experts": _swiglu_backward, "enter_experts": _enter_backward, "leave_experts": _leave_backward}
    for name, backward in backwards.items():
        torch.library.register_autograd(f"torchwick::{name}", backward, setup_context=_save)
