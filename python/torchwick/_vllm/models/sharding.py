"""Cuts a transformers model down to one rank's part, a weight at a time as it is loaded.

Attention, delta-rule layers and MLPs are cut by heads or columns, and experts are shared out whole. Each of those then
gives a part of a sum. What is not recognised is run by every rank.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.utils import get_pp_indices

from torchwick import _device
from torchwick._extension import native
from torchwick._weights import empty, fitting, heads, quantized

_CUTS, _PARTS = "_torchwick_cuts", "_torchwick_parts"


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


def _parts_of(weight: Tensor, parts: Sequence[slice], dim: int) -> Tensor:
    """On the GPU."""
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
    return kept.mT if is_turned else kept


def _cut(module: nn.Module, name: str, parts: Sequence[slice], dim: int = 0) -> None:
    """A module without weights only notes its cuts. One with a placeholder takes the part that was cut on arrival."""
    if (weight := getattr(module, name, None)) is None:
        return
    if weight.is_meta:
        vars(module).setdefault(_CUTS, {})[name] = parts, dim
        return
    kept = vars(module).get(_PARTS, {}).pop(name, None)
    setattr(module, name, nn.Parameter(_parts_of(weight, parts, dim) if kept is None else kept, requires_grad=False))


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
    if not getattr(layer.out_proj, "keeps_file_order", False):
        _cut_inputs(layer.out_proj, values)
    elif not layer.out_proj.weight.is_meta:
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


def move_to_gpu(module: nn.Module) -> None:
    for weight in filter(native.is_in_host_memory, module.parameters()):
        is_turned = not weight.is_contiguous()
        stored, block_type = weight.data.mT if is_turned else weight.data, native.block_format(weight)
        moved = quantized.place(stored, block_type, weight.dtype, in_host=False) if block_type else stored.clone()
        weight.data = moved.mT if is_turned else moved


def _placeholder(like: Tensor, _: fitting.Read | None = None) -> Tensor:
    """Has a weight's shape, and the memory of one element."""
    return torch.zeros((), dtype=like.dtype, device="webgpu").expand(like.shape)


def _own_layers(layers: nn.ModuleList) -> range:
    stages = get_pp_group()
    return range(*get_pp_indices(len(layers), stages.rank_in_group, stages.world_size))


def _check_can_be_cut(model: Any) -> None:
    parts = list(model.modules())
    # Such layers hand each other more than one hidden state.
    if heads.mixer_of(model) is not None or any(hasattr(each, "indexer") for each in parts):
        raise ValueError("a model with sparse attention or several residual streams runs on one rank on WebGPU")
    has_latent, would_be_cut = (
        any(hasattr(each, "kv_b_proj") for each in parts),
        any(_has_linear(each, "q_proj") for each in parts),
    )
    if has_latent and would_be_cut and get_tp_group().world_size > 1:
        raise ValueError("--tensor-parallel-size cannot cut this model's latent attention on WebGPU")


class OwnPart:
    """`places` is for the loader, and `finish` for the model that it gives.

    A loader that does not ask leaves all weights in host memory, and `finish` cuts them there. So does a table of
    embeddings stay, of which a token reads only its row.
    """

    def __init__(self) -> None:
        self._parts: dict[str, Tensor] = {}

    def _cut_on_arrival(self, name: str, parts: Sequence[slice], dim: int, read: fitting.Read) -> Tensor:
        whole = read()
        self._parts[name] = _parts_of(whole, parts, dim)
        return _placeholder(whole)

    def _layer_places(self, path: str, layer: nn.Module, is_own: bool) -> dict[str, fitting.Place]:
        device = _device.current_device()
        here, in_host = (functools.partial(fitting.Place, device, each) for each in (False, True))
        tensors = {f"{path}.{name}": tensor for name, tensor in empty.tensors_in(layer).items()}
        if not is_own:
            return {name: here(functools.partial(_placeholder, tensor)) for name, tensor in tensors.items()}
        places = dict.fromkeys(tensors, here())
        if get_tp_group().world_size > 1:
            _cut_across_ranks(trial := copy.deepcopy(layer))
            for inner, module in trial.named_modules(prefix=path):
                for last, cut in vars(module).get(_CUTS, {}).items():
                    name = f"{inner}.{last}"
                    places[name] = in_host(functools.partial(self._cut_on_arrival, name, *cut))
        return places

    def places(self, model: Any) -> dict[str, fitting.Place]:
        _check_can_be_cut(model)
        layers, paths = model.get_decoder().layers, {module: path for path, module in model.named_modules()}
        places = dict.fromkeys(empty.tensors_in(model), fitting.Place(_device.current_device(), True))
        for number, layer in enumerate(layers):
            places |= self._layer_places(paths[layer], layer, number in _own_layers(layers))
        return places

    def finish(self, model: Any) -> None:
        _check_can_be_cut(model)
        while self._parts:
            name, part = self._parts.popitem()
            path, _, last = name.rpartition(".")
            vars(model.get_submodule(path)).setdefault(_PARTS, {})[last] = part
        layers = model.get_decoder().layers
        for number, layer in enumerate(layers):
            if number not in _own_layers(layers):
                layers[number] = Elsewhere()
            elif get_tp_group().world_size > 1:
                _cut_across_ranks(layer)
        move_to_gpu(layers)
        if get_pp_group().is_last_rank:
            move_to_gpu(model.get_output_embeddings())
