"""Loads a safetensors checkpoint a tensor at a time, so that weights can stay quantised, or go into host memory."""

import collections
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from torchwick import _device
from torchwick._weights import empty, fitting, quantized, quantizing, spreading
from torchwick._weights.files import find_file
from torchwick._weights.packed import Packing, Weight
from torchwick._weights.shards import Shards

# Some checkpoints have a matrix for each expert. These are the names of those that follow their gate.
_UP = re.compile(r"\.(up_proj|w3)\.")
_JOINS = (loading.MergeModulelist, loading.Concatenate)


class NotStreamableError(ValueError):
    """Only transformers' own loader knows how to make this model's parameters."""


def _by_parameter(model: Any, names: Mapping[str, str]) -> dict[str, list[str]]:
    """transformers knows which of a checkpoint's tensors make each parameter. They are joined in this order.

    `names` has what each tensor would be called in a checkpoint of this model alone.
    """
    mapping, known = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
    reshaping = [each for each in converters if any(type(step) not in _JOINS for step in each.operations)]
    reshaped = {pattern for each in reshaping for pattern in each.source_patterns}
    found = collections.defaultdict(list)
    for name in sorted(names, key=lambda name: loading.dot_natural_key(_UP.sub(".~.", name))):
        own = names[name]
        parameter, pattern = loading.rename_source_key(own, renamings, converters, model.base_model_prefix, known)
        if pattern in reshaped and parameter in known:
            raise NotStreamableError(f"{name} would have to be rearranged, which is not supported for its weights")
        found[parameter].append(name)
    return found


def _joined(name: str, shape: list[int], parts: list[Weight]) -> Weight:
    if len({part.block_type for part in parts}) > 1:
        raise ValueError(f"the parts of {name} are not all quantised in one way, which is not supported")
    whole = parts[0] if len(parts) == 1 else Weight(torch.cat([part.rows for part in parts]), parts[0].block_type)
    if whole.shape not in (shape, [torch.Size(shape[:-1]).numel(), *shape[-1:]] if len(parts) > 1 else None):
        raise ValueError(f"{name} has shape {whole.shape}, and its config asks for {shape}")
    return whole


def weights_in(shards: Shards, packing: Packing | None) -> set[str]:
    """The several tensors of a quantised weight go by the name of the plain one."""
    return {(packing and packing.weight_of(name)) or name for name in shards.files}


class Loader:
    """Fills in the `wanted` tensors of an empty model. `names` is as `_by_parameter` takes it."""

    def __init__(
        self, model: Any, shards: Shards, packing: Packing | None, names: Mapping[str, str], wanted: Collection[str]
    ) -> None:
        self._model, self._shards, self._packing = model, shards, packing
        self._packed = {packing.weight_of(name) for name in shards.files} if packing else set()
        self._sources = _by_parameter(model, names)
        self._empty = {name: tensor for name, tensor in empty.tensors_in(model).items() if name in wanted}
        if missing := sorted(self._empty.keys() - self._sources.keys()):
            raise NotStreamableError(f"it lacks {len(missing)} of the model's tensors, such as {missing[0]}")

    def _read(self, name: str) -> Weight:
        if self._packing and name in self._packed:
            return self._packing.unpack(name, self._shards.read)
        values = self._shards.read(name)
        assert values is not None
        if values.itemsize == 1 and values.is_floating_point():
            if values.dim() > 2:
                raise NotStreamableError(f"{name} has all its experts in one FP8 tensor")
            raise ValueError(f"{name} has 8-bit floats without their scales")
        return Weight(values, None)

    def _likely_block_types(self) -> dict[str, str]:
        """The first quantised weight stands for all."""
        names = [name for name in self._empty if self._sources[name][0] in self._packed]
        block_type = self._read(self._sources[names[0]][0]).block_type if names else None
        return dict.fromkeys(names, block_type) if block_type else {}

    def _tensor(self, name: str, wanted: str | None, in_host: bool) -> Tensor:
        """`wanted` is the block type for it, if it holds floats."""
        like, parts = self._empty[name], [self._read(each) for each in self._sources[name]]
        if parts[0].block_type is None:
            is_exact = any(each in name for each in self._model._keep_in_fp32_modules_strict or ())
            values = _joined(name, list(like.shape), parts).rows.view(like.shape)
            dtype = torch.float32 if is_exact else like.dtype
            return quantizing.place(self._model, name, wanted, values, dtype, in_host)
        is_transposed = quantizing.is_transposed(self._model, name)
        shape = list((like.mT if is_transposed else like).shape)
        rows = _joined(name, shape, parts).rows
        tensor = quantized.from_blocks(rows, parts[0].block_type, shape, like.dtype, in_host)
        return tensor.mT if is_transposed else tensor

    def fill(self, block_types: Mapping[str, str], room: fitting.Room, title: str) -> None:
        """`block_types` are for the weights that the checkpoint holds as floats."""
        sizes = fitting.sizes_of(self._model, {**block_types, **self._likely_block_types()})
        places = fitting.places_for(self._model, {name: sizes[name] for name in self._empty}, room)
        for name, place in transformers.utils.logging.tqdm(places.items(), desc=title):
            with _device.device(place.device):
                empty.put(self._model, name, self._tensor(name, block_types.get(name), place.in_host))


def load_model(
    source: Path | str, model: Any, packing: Packing | None, block_type: str | None, room: fitting.Room
) -> Any:
    """Fills an empty `model`."""
    shards = Shards(source)
    names = {name: name for name in weights_in(shards, packing)}
    loader = Loader(model, shards, packing, names, empty.tensors_in(model))
    loader.fill(quantizing.block_types(model, block_type) if block_type else {}, room, "Loading weights")
    model.tie_weights()
    if find_file(source, transformers.utils.GENERATION_CONFIG_NAME):
        model.generation_config = transformers.GenerationConfig.from_pretrained(source)
    return spreading.settle(model, room.devices)
