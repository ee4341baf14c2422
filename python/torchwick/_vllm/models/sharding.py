"""Cuts a transformers model down to one rank's part. Its weights start in host memory, and that part moves to the GPU.

Attention, delta-rule layers and MLPs are cut by heads or columns, and experts are shared out whole. Each of those then
gives a part of a sum. What is not recognised is run by every rank.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.utils import get_pp_indices

from torchwick._extension import native
from torchwick._weights import quantized


class Elsewhere(nn.Module):
    """Stands for a layer of another stage. The last before this stage's layers gives what that stage sent."""

    def __init__(self) -> None:
        super().__init__()
        self.given: Tensor | None = None
        self.taken: Tensor

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        self.taken = hidden_states
        return hidden_states if self.given is None else self.given.view_as(hidden_states)


def _own(size: int, unit: int = 1) -> slice:
    """This rank's share of `size` elements, in whole units. Too few units are each held by several ranks."""
    ranks, count = get_tp_group(), size // unit
    if count % ranks.world_size and ranks.world_size % count:
        raise ValueError(
            f"--tensor-parallel-size {ranks.world_size} does not divide a layer's {count} heads or columns"
        )
    first = ranks.rank_in_group * count // ranks.world_size
    return slice(first * unit, (first + max(count // ranks.world_size, 1)) * unit)


def _cut(module: nn.Module, name: str, parts: Sequence[slice], dim: int = 0) -> None:
    if (weight := getattr(module, name, None)) is None:
        return
    # Some experts have their outputs last in their shape, and not in memory.
    is_turned = not weight.is_contiguous()
    stored, block_type = weight.detach().mT if is_turned else weight.detach(), native.block_format(weight)
    if block_type is None:
        kept = torch.cat([stored.cpu().narrow(dim, each.start, each.stop - each.start) for each in parts], dim)
        kept = kept.to("webgpu")
    else:
        elements = quantized.FORMATS[block_type].elements
        step = elements if dim == stored.dim() - 1 else 1
        if any(each.start % step or each.stop % step for each in parts):
            raise ValueError(
                f"--tensor-parallel-size would cut a layer of {stored.shape[dim]} inside {block_type}'s blocks"
            )
        blocks = quantized.to_blocks(stored).unflatten(0, (*stored.shape[:-1], -1))
        pieces = [blocks.narrow(dim, each.start // step, (each.stop - each.start) // step) for each in parts]
        blocks = torch.cat(pieces, dim)
        kept = quantized.from_blocks(
            blocks, block_type, (*blocks.shape[:-2], blocks.shape[-2] * elements), weight.dtype
        )
    setattr(module, name, nn.Parameter(kept.mT if is_turned else kept, requires_grad=False))


def _cut_outputs(layer: nn.Module, *parts: slice) -> None:
    for name in ("weight", "bias"):
        _cut(layer, name, parts)


def _sum_over_ranks(module: nn.Module) -> None:
    module.register_forward_hook(lambda _module, _inputs, output: get_tp_group().all_reduce(output))


def _cut_inputs(layer: Any, part: slice) -> None:
    _cut(layer, "weight", [part], dim=1)
    if get_tp_group().rank_in_group:
        layer.bias = None
    _sum_over_ranks(layer)


def _cut_attention(layer: Any) -> None:
    """The queries' rows may hold a gate for each head too."""
    heads = layer.o_proj.in_features // layer.head_dim
    if heads % get_tp_group().world_size:
        raise ValueError(f"--tensor-parallel-size does not divide a layer's {heads} heads")
    _cut_outputs(layer.q_proj, _own(layer.q_proj.out_features))
    _cut(layer, "sinks", [_own(heads)])
    for projection in filter(None, (getattr(layer, name, None) for name in ("k_proj", "v_proj"))):
        _cut_outputs(projection, _own(projection.out_features, layer.head_dim))
    _cut_inputs(layer.o_proj, _own(layer.o_proj.in_features))


def _cut_delta_rule(layer: Any) -> None:
    ranks = get_tp_group().world_size
    if layer.num_k_heads % ranks:
        raise ValueError(f"--tensor-parallel-size {ranks} does not divide a layer's {layer.num_k_heads} heads")
    keys, values, heads = _own(layer.key_dim), _own(layer.value_dim), _own(layer.num_v_heads)
    starts = ((0, keys), (layer.key_dim, keys), (2 * layer.key_dim, values))
    for mixed in (layer.in_proj_qkv, layer.conv1d):
        _cut_outputs(mixed, *(slice(start + part.start, start + part.stop) for start, part in starts))
    for projection, part in ((layer.in_proj_z, values), (layer.in_proj_a, heads), (layer.in_proj_b, heads)):
        _cut_outputs(projection, part)
    for name in ("dt_bias", "A_log"):
        _cut(layer, name, [heads])
    # A GGUF file's blocks may span heads that go to different ranks.
    if getattr(layer.out_proj, "keeps_file_order", False):
        layer.out_proj = layer.out_proj.as_linear()
    _cut_inputs(layer.out_proj, values)
    for name in ("num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim"):
        setattr(layer, name, getattr(layer, name) // ranks)


def _cut_mlp(layer: Any) -> None:
    own = _own(layer.down_proj.in_features)
    _cut_outputs(layer.gate_proj, own)
    _cut_outputs(layer.up_proj, own)
    _cut_inputs(layer.down_proj, own)


def _share_out_experts(experts: Any) -> None:
    ranks, count = get_tp_group(), len(experts.down_proj)
    first, end = (count * rank // ranks.world_size for rank in (ranks.rank_in_group, ranks.rank_in_group + 1))
    for name, _ in list(experts.named_parameters(recurse=False)):
        _cut(experts, name, [slice(first, end)])

    def choose_among_own(_: Any, inputs: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The number after the last expert's marks one that another rank holds."""
        hidden, chosen, shares = inputs
        return hidden, (chosen - first).where((chosen >= first) & (chosen < end), end - first), shares

    experts.register_forward_pre_hook(choose_among_own)
    _sum_over_ranks(experts)


def _has_linear(module: nn.Module, *names: str) -> bool:
    return all(isinstance(getattr(module, name, None), nn.Linear) for name in names)


def _cut_across_ranks(module: Any) -> None:
    if _has_linear(module, "q_proj", "o_proj"):
        _cut_attention(module)
    elif _has_linear(module, "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"):
        _cut_delta_rule(module)
    elif _has_linear(module, "gate_proj", "up_proj", "down_proj"):
        _cut_mlp(module)
    elif isinstance(getattr(getattr(module, "experts", None), "down_proj", None), Tensor):
        # A shared expert is small, and cutting it would cost another collective.
        _share_out_experts(module.experts)
        for name in ("self_attn", "linear_attn"):
            if hasattr(module, name):
                _cut_across_ranks(getattr(module, name))
    else:
        for child in module.children():
            _cut_across_ranks(child)


def _move_to_gpu(module: nn.Module) -> None:
    for weight in filter(native.is_in_host_memory, module.parameters()):
        is_turned = not weight.is_contiguous()
        stored, block_type = weight.data.mT if is_turned else weight.data, native.block_format(weight)
        moved = quantized.place(stored, block_type, weight.dtype, in_host=False) if block_type else stored.clone()
        weight.data = moved.mT if is_turned else moved


def keep_own_part(model: Any, head: Any) -> None:
    """A table of embeddings stays in host memory, where a token reads only its row. Each rank has all of a head."""
    stages, layers = get_pp_group(), model.get_decoder().layers
    own = range(*get_pp_indices(len(layers), stages.rank_in_group, stages.world_size))
    for number, layer in enumerate(layers):
        if number not in own:
            layers[number] = Elsewhere()
        elif get_tp_group().world_size > 1:
            _cut_across_ranks(layer)
    _move_to_gpu(layers)
    if stages.is_last_rank:
        _move_to_gpu(model.get_output_embeddings())
    if head is not None:
        _move_to_gpu(head.model.layers)
        _move_to_gpu(head.joiner)
