"""How a parameter comes from a GGUF file's tensors, and the rules that an architecture's row can give for that."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchwick._extension import core

_LONGEST_BLOCK = 256
# From a file's values, and back. The first gives the very bits that csrc/weights does.
_CHANGES: dict[core.Change, tuple[Callable[[Tensor], Tensor] | None, ...]] = {
    core.Change.NONE: (None, None),
    core.Change.MINUS_ONE: (lambda weights: weights - 1, lambda weights: weights + 1),
    core.Change.LOG_OF_NEGATIVE: (
        lambda rates: rates.cpu().double().neg().log().to(rates),
        lambda logarithms: logarithms.exp().neg(),
    ),
}


@dataclass
class Source:
    # The shape of each tensor in the file, by its name.
    shapes: dict[str, list[int]]
    # Puts the tensors' bytes in the parameter's order. It moves whole rows, or this many equal parts of each.
    arrange: Callable[..., Tensor] = lambda stored: stored
    row_parts: int = 1
    # If so, `arrange` moves single weights, and so gets floats.
    expands: bool = False
    # The parameter has its inputs before its outputs, and `arrange` gives them the other way round.
    is_transposed: bool = False
    # For small parameters, whose values are changed too.
    change: core.Change = core.Change.NONE
    keeps_f32: bool = False

    @property
    def convert(self) -> Callable[[Tensor], Tensor] | None:
        return _CHANGES[self.change][0]

    @property
    def revert(self) -> Callable[[Tensor], Tensor] | None:
        return _CHANGES[self.change][1]

    def order_in_file(self) -> tuple[Tensor, list[int]]:
        """Numbers the pieces that `arrange` moves. Returns those of the parameter, and how many each tensor has."""
        grids = [shape if self.expands else [*(shape[:-1] or shape), self.row_parts] for shape in self.shapes.values()]
        counts = [math.prod(grid) for grid in grids]
        numbers = torch.arange(sum(counts), device="cpu").split(counts)
        return self.arrange(*(each.view(grid) for each, grid in zip(numbers, grids, strict=True))).flatten(), counts


class Wanted(NamedTuple):
    """A parameter whose source is sought."""

    config: Any
    # The names of the file's tensors, which choose among its variants. It is empty for a new file.
    present: Container[str]
    # How the names of its layer's tensors start, such as "blk.3.". It is empty outside the layers.
    block: str
    # Its own name in its module, such as "weight".
    last: str
    shape: list[int]


Rule = Callable[[Wanted], Source]


def rows_of(stored: str, shape: list[int], first: int, total: int) -> Source:
    return Source({stored: [total, *shape[1:]]}, lambda rows: rows[first : first + shape[0]])


def alone_or_merged(
    present: Container[str], alone: str, merged: str, shape: list[int], first: int, total: int
) -> Source:
    """Newer converters merge the two projections of one input into one tensor."""
    return rows_of(merged, shape, first, total) if merged in present else Source({alone: shape})


def end_to_end(shapes: dict[str, list[int]]) -> Source:
    """For a parameter that has the rows of these tensors, one after another."""
    return Source(shapes, lambda *stored: torch.cat([each.flatten() for each in stored]))


def named(stem: str, change: core.Change = core.Change.NONE) -> Rule:
    """For a module's weight and its bias."""
    return lambda wanted: Source({f"{wanted.block}{stem}.{wanted.last}": wanted.shape}, change=change)


def whole_name(name: str) -> Rule:
    return lambda wanted: Source({wanted.block + name: wanted.shape})


def exact(name: str, *, as_column: bool = False, change: core.Change = core.Change.NONE) -> Rule:
    """For a small parameter that stays in f32."""
    return lambda wanted: Source({wanted.block + name: wanted.shape + [1] * as_column}, change=change, keeps_f32=True)


def convolution(*stems: str, shape: Callable[[int, int], list[int]] = lambda channels, taps: [channels, taps]) -> Rule:
    """Over each channel alone. Several tensors have equal shares of the channels."""

    def source(wanted: Wanted) -> Source:
        channels = wanted.shape[0] // len(stems)
        own = shape(channels, wanted.shape[-1]) if wanted.last == "weight" else [channels]
        return end_to_end({f"{wanted.block}{stem}.{wanted.last}": own for stem in stems})

    return source


def halves(first: str, second: str) -> Rule:
    """For a matrix whose rows the file has in two tensors of one size."""

    def source(wanted: Wanted) -> Source:
        half = [wanted.shape[0] // 2, *wanted.shape[1:]]
        return end_to_end({f"{wanted.block}{stem}.{wanted.last}": half for stem in (first, second)})

    return source


def mamba_2(module: str, groups: str) -> dict[str, Rule]:
    """`groups` is the config's name for the number of groups of heads, which are normalised apart."""

    def norm(wanted: Wanted) -> Source:
        count = getattr(wanted.config, groups)
        return Source({f"{wanted.block}ssm_norm.weight": [count, wanted.shape[0] // count]})

    rules = {
        "in_proj": named("ssm_in"),
        "conv1d": convolution("ssm_conv1d"),
        "dt_bias": exact("ssm_dt.bias"),
        "A_log": exact("ssm_a", as_column=True, change=core.Change.LOG_OF_NEGATIVE),
        "D": exact("ssm_d", as_column=True),
        "norm": norm,
        "out_proj": named("ssm_out"),
    }
    return {f"{module}.{name}": rule for name, rule in rules.items()}


def beside_experts(shared: Rule, alone: Rule) -> Rule:
    """For an MLP that is a shared expert only if the model has others."""
    return lambda wanted: (shared if wanted.config.num_local_experts else alone)(wanted)


def shifted_norm(stem: str) -> Rule:
    return named(stem, core.Change.MINUS_ONE)


def stream_mixer(module: str, stem: str) -> dict[str, Rule]:
    """It mixes several residual streams into a block's input, and shares the block's output out among them."""

    def projection(name: str, is_first: bool) -> Rule:
        def source(wanted: Wanted) -> Source:
            rank, start = wanted.config.hc_lowrank, f"{wanted.block}{stem}"
            names = f"{start}_{name}.weight", f"{start}_down_inject.weight"
            first, total = 0 if is_first else rank, rank + wanted.config.hc_count
            return alone_or_merged(wanted.present, *names, wanted.shape, first, total)

        return source

    return {
        f"{module}.hc_norm": shifted_norm(f"{stem}_norm"),
        f"{module}.input_mix_weight_down": projection("down", is_first=True),
        f"{module}.block_inject_weight": projection("inject", is_first=False),
        f"{module}.input_mix_weight_up": named(f"{stem}_up"),
    }


def indexers_projection(wanted: Wanted) -> Source:
    """Its last head is the one of keys."""
    (rows, inputs), keys = wanted.shape, wanted.config.indexer_head_dim
    shapes = {"q_proj": [rows - keys, inputs], "k_proj": [keys, inputs]}
    return end_to_end({f"{wanted.block}indexer.{name}.weight": shape for name, shape in shapes.items()})


def half_of_the_inputs(stem: str, half: int) -> Rule:
    """For one of two matrices whose results are added. The file has them side by side."""

    def source(wanted: Wanted) -> Source:
        outputs, inputs = wanted.shape
        shapes = {f"{wanted.block}{stem}.weight": [outputs, 2 * inputs]}
        return Source(shapes, lambda stored: stored.chunk(2, dim=1)[half], 2, expands=inputs % _LONGEST_BLOCK > 0)

    return source
