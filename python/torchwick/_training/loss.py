"""The cross-entropy of an output layer, a few rows at a time. Its gradients are taken while their logits exist."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchwick._extension import native

# Each chunk reads all of the layer's weights, so smaller ones would cost time.
_MOST_LOGITS = 2**27
_FEWEST_CHUNKS = 4
_ROWS_OF_A_TILE = 128

# Takes rows of hidden states, the weight and the bias.
Project = Callable[..., Tensor]


def _rows_at_once(rows: int, vocabulary: int) -> int:
    share, most = math.ceil(rows / _FEWEST_CHUNKS), max(_MOST_LOGITS // vocabulary, 1)
    return max(share, 1) if share <= most else (most - most % _ROWS_OF_A_TILE or most)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, project: Project, targets: Tensor, ignored: int, hidden: Tensor, *layer: Any) -> Tensor:
        step = _rows_at_once(len(hidden), len(layer[0]))
        layer = tuple(each if each is None else each.detach().requires_grad_(each.requires_grad) for each in layer)
        learned = [each for each, learns in zip(layer, ctx.needs_input_grad[4:], strict=True) if learns]
        to_layer = [torch.zeros_like(each, dtype=torch.float32) for each in learned]
        learns, losses, to_hidden = any(ctx.needs_input_grad), [], []
        for rows, own_targets in zip(hidden.detach().split(step), targets.split(step), strict=True):
            with torch.set_grad_enabled(learns):
                logits = project(rows.requires_grad_(learns), *layer)
            loss, to_logits = native.cross_entropy(logits.detach(), own_targets, ignored, learns)
            losses.append(loss)
            edge = torch.autograd.graph.get_gradient_edge(logits) if learns else None
            del logits
            if edge is not None:
                to_rows, *to_learned = torch.autograd.grad([edge], [rows, *learned], [to_logits])
                to_hidden.append(to_rows)
                for total, part in zip(to_layer, to_learned, strict=True):
                    total += part
            del to_logits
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
