"""The cross-entropy of an output layer, a few rows at a time. Its gradients are taken while their logits exist."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchwick._extension import native

# Each chunk reads all of the layer's weights, so smaller ones would cost time.
_MOST_LOGITS = 2**27
_FEWEST_CHUNKS = 4
_ROWS_OF_A_TILE = 128
_NO_TARGET = -100

# Takes rows of hidden states, the weight and the bias.
Project = Callable[..., Tensor]


class _Chunk(NamedTuple):
    losses: Tensor
    # Of the losses' sum: for the rows, and for what else learns.
    gradients: Sequence[Tensor]
    entropies: Tensor | None
    best: Tensor | None


def _rows_at_once(rows: int, vocabulary: int) -> int:
    share, most = math.ceil(rows / _FEWEST_CHUNKS), max(_MOST_LOGITS // vocabulary, 1)
    return max(share, 1) if share <= most else (most - most % _ROWS_OF_A_TILE or most)


def _chunks(
    project: Project, targets: Tensor, ignored: int, inputs: Sequence[Any], learns: bool, has_metrics: bool = False
) -> Iterator[_Chunk]:
    hidden = inputs[0].detach()
    layer: list[Any] = [
        each if each is None else each.detach().requires_grad_(each.requires_grad) for each in inputs[1:]
    ]
    learned = [each for each in layer if each is not None and each.requires_grad]
    step = _rows_at_once(len(hidden), len(layer[0]))
    for rows, own_targets in zip(hidden.split(step), targets.split(step), strict=True):
        with torch.set_grad_enabled(learns):
            logits = project(rows.requires_grad_(learns), *layer)
        losses, to_logits, entropies = native.cross_entropy(logits.detach(), own_targets, ignored, learns, has_metrics)
        best = logits.argmax(1) if has_metrics else None
        edges = [torch.autograd.graph.get_gradient_edge(logits)] if learns else []
        del logits
        gradients = torch.autograd.grad(edges, [rows, *learned], [to_logits]) if learns else ()
        del to_logits
        yield _Chunk(losses, gradients, entropies, best)


def _as_autograd_sees(inputs: Sequence[Any]) -> list[Any]:
    return [each if each is None or torch.is_grad_enabled() else each.detach() for each in inputs]


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, project: Project, targets: Tensor, ignored: int, *inputs: Any) -> Tensor:
        learned = [each for each, learns in zip(inputs[1:], ctx.needs_input_grad[4:], strict=True) if learns]
        to_layer = [torch.zeros_like(each, dtype=torch.float32) for each in learned]
        learns, losses, to_hidden = any(ctx.needs_input_grad), [], list[Tensor]()
        for chunk in _chunks(project, targets, ignored, inputs, learns):
            losses.append(chunk.losses)
            to_hidden += chunk.gradients[:1]
            for total, part in zip(to_layer, chunk.gradients[1:], strict=True):
                total += part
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
    total: Tensor = _SummedLoss.apply(project, targets, ignored, *_as_autograd_sees(inputs))
    return total


class _TokenScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, project: Project, targets: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
        learns = any(ctx.needs_input_grad)
        losses, gradients, entropies, best = zip(
            *_chunks(project, targets, _NO_TARGET, inputs, learns, True), strict=True
        )
        if learns:
            ctx.project = project
            ctx.save_for_backward(torch.cat([each[0] for each in gradients]), *inputs)
        ctx.set_materialize_grads(False)
        return -torch.cat(losses), torch.cat(entropies), torch.cat(best) == targets

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_scores: Tensor | None, to_entropies: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
        of_losses, hidden, *layer = ctx.saved_tensors
        to_hidden = torch.zeros_like(hidden) if to_scores is None else of_losses * -to_scores[:, None]
        if to_entropies is not None:
            # Few losses use it, so its logits are computed again. Autograd holds several copies of them.
            step, parts = _rows_at_once(len(hidden), 8 * len(layer[0])), []
            for rows, weights in zip(hidden.detach().split(step), to_entropies.split(step), strict=True):
                with torch.enable_grad():
                    scores = ctx.project(rows.requires_grad_(), *layer).float().log_softmax(1)
                    parts += torch.autograd.grad(-(scores.exp() * scores).sum(1), rows, weights)
            to_hidden = to_hidden + torch.cat(parts)
        return None, None, to_hidden, None, None


def token_scores(project: Project, targets: Tensor, *inputs: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """For a frozen layer: each target's log-probability, each row's entropy, and whether its target is its best."""
    scores: tuple[Tensor, Tensor, Tensor] = _TokenScores.apply(project, targets, *_as_autograd_sees(inputs))
    return scores
