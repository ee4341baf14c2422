"""The cross-entropy of an output layer, a few rows at a time. Its gradients are taken while their logits exist."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchwick._extension import native

# Each chunk reads all of the layer's weights, so smaller ones would cost time.
_MOST_LOGITS = 2**26
_FEWEST_CHUNKS = 8

# Takes rows of hidden states, the weight and the bias.
Project = Callable[..., Tensor]


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, project: Project, targets: Tensor, ignored: int, hidden: Tensor, *layer: Any) -> Tensor:
        step = max(min(math.ceil(len(hidden) / _FEWEST_CHUNKS), _MOST_LOGITS // len(layer[0])), 1)
        layer = tuple(each if each is None else each.detach().requires_grad_(each.requires_grad) for each in layer)
        learned = [each for each, learns in zip(layer, ctx.needs_input_grad[4:], strict=True) if learns]
        to_layer = [torch.zeros_like(each, dtype=torch.float32) for each in learned]
        learns, losses, to_hidden = any(ctx.needs_input_grad), [], []
        for rows, own_targets in zip(hidden.detach().split(step), targets.split(step), strict=True):
            with torch.set_grad_enabled(learns):
                logits = project(rows.requires_grad_(learns), *layer)
            loss, to_logits = native.cross_entropy(logits.detach(), own_targets, ignored, learns)
            losses.append(loss)
            if learns:
                to_rows, *to_learned = torch.autograd.grad(logits, [rows, *learned], to_logits)
                to_hidden.append(to_rows)
                for total, part in zip(to_layer, to_learned, strict=True):
                    total += part
            del logits, to_logits
        if learns:
            ctx.save_for_backward(torch.cat(to_hidden), *to_layer)
        return torch.cat(losses).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        to_hidden, *to_layer = (each * gradient for each in ctx.saved_tensors)
        return None, None, None, to_hidden, *(to_layer.pop(0) if each else None for each in ctx.needs_input_grad[4:])


def summed_loss(project: Project, targets: Tensor, ignored: int, *inputs: Tensor | None) -> Tensor:
    """`inputs` are those of `project`. Rows whose target is `ignored` add nothing."""
    given = inputs if torch.is_grad_enabled() else (each if each is None else each.detach() for each in inputs)
    total: Tensor = _SummedLoss.apply(project, targets, ignored, *given)
    return total
