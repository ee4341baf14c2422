"""The kinds of state that cannot be cut back to an earlier token. Each is one f32 tensor, with a row for each text."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchwick._decoding.step import Step


@dataclass(frozen=True)
class ConvolutionShape:
    channels: int
    steps: int
    # Of the inputs.
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return 4 * self.channels * self.steps

    def make(self, rows: int, device: torch.device) -> "Convolution":
        return Convolution(self, torch.zeros(rows, self.channels, self.steps, dtype=torch.float32, device=device))


@dataclass(eq=False)
class Convolution:
    """The latest inputs of a convolution along time, as (rows, channels, steps). f32 gives each a word of its own."""

    shape: ConvolutionShape
    stored: Tensor

    @property
    def tensor(self) -> Tensor:
        return self.stored

    def write(self, values: Tensor) -> None:
        self.stored.copy_(values)

    def extend(self, step: Step, inputs: Tensor) -> Tensor:
        """Returns a chunk's inputs with the earlier ones ahead of them, and keeps those up to its last token."""
        new = inputs.mT if step.has_drafts else inputs.mT.where(step.is_real[..., None], 0)
        joined = torch.cat([self.stored.mT.to(inputs.dtype), new], dim=1)
        if step.has_drafts:
            step.commits.append(functools.partial(self._keep, joined))
        else:
            self._keep(joined, step.counts if inputs.shape[2] > 1 else step.is_real.int())
        return joined.mT

    def _keep(self, joined: Tensor, counts: Tensor) -> None:
        steps = counts[..., None] + torch.arange(self.shape.steps, device=joined.device)
        self.stored.copy_(joined.mT.gather(2, steps.expand_as(self.stored)))


@dataclass(frozen=True)
class TokensShape(ConvolutionShape):
    # What lies before the start of a text.
    filler: int

    def make(self, rows: int, device: torch.device) -> "Tokens":
        return Tokens(self, super().make(rows, device).stored)


class Tokens(Convolution):
    """A text's latest tokens, as (rows, steps), for n-grams. Each is stored less the filler, so zeros start a text."""

    shape: TokensShape

    def _encoded(self, tokens: Tensor) -> Tensor:
        return (tokens - self.shape.filler).float()[:, None]

    def _decoded(self, stored: Tensor) -> Tensor:
        return stored[:, 0].to(self.shape.dtype) + self.shape.filler

    @property
    def tensor(self) -> Tensor:
        return self._decoded(self.stored)

    def write(self, values: Tensor) -> None:
        super().write(self._encoded(values))

    def extend(self, step: Step, inputs: Tensor) -> Tensor:
        return self._decoded(super().extend(step, self._encoded(inputs)))


@dataclass(frozen=True)
class RecurrentShape:
    # Of one row, as the model sees it.
    sizes: tuple[int, ...]
    # Whether the model sees each matrix the other way round than the kernel does.
    is_transposed: bool

    @property
    def row_bytes(self) -> int:
        return 4 * math.prod(self.sizes)

    def make(self, rows: int, device: torch.device) -> "Recurrent":
        *heads, height, width = self.sizes
        matrix = (width, height) if self.is_transposed else (height, width)
        return Recurrent(self, torch.zeros(rows, *heads, *matrix, dtype=torch.float32, device=device))


@dataclass(eq=False)
class Recurrent:
    """The matrices of linear attention, or an indexer's tail."""

    shape: RecurrentShape
    stored: Tensor

    @property
    def tensor(self) -> Tensor:
        """As the model sees it."""
        return self.stored.mT if self.shape.is_transposed else self.stored

    def write(self, values: Tensor) -> None:
        self.tensor.copy_(values)

    def update(self, step: Step, new: Tensor) -> Tensor:
        """`new` is what the step's latest recurrence gave, as the model sees it."""
        if not step.has_drafts:
            return self.tensor.copy_(new)
        recurrence = step.recurrences[-1]
        step.commits.append(lambda counts: self.stored.copy_(recurrence.stopped_after(counts)))
        return new
