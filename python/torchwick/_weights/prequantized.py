"""Loads a safetensors checkpoint whose weights are quantised, and keeps them so."""

import collections
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from torchwick._weights import empty, quantized, quantizing
from torchwick._weights.files import find_file
from torchwick._weights.packed import Packing, Weight
from torchwick._weights.shards import Shards

# Some checkpoints have a matrix for each expert. These are the names of those that follow their gate.
_UP = re.compile(r"\.(up_proj|w3)\.")


def _by_parameter(model: Any, names: set[str]) -> dict[str, list[str]]:
    """transformers knows which of a checkpoint's tensors make each parameter. They are joined in this order."""
    mapping, known = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
    found = collections.defaultdict(list)
    for name in sorted(names, key=lambda name: loading.dot_natural_key(_UP.sub(".~.", name))):
        found[loading.rename_source_key(name, renamings, converters, model.base_model_prefix, known)[0]].append(name)
    return found


def _tensor_for(name: str, like: Tensor, parts: list[Weight], is_transposed: bool) -> Tensor:
    block_types = {part.block_type for part in parts}
    if len(block_types) > 1:
        raise ValueError(f"the parts of {name} are not all quantised in one way, which is not supported")
    (block_type,) = block_types
    is_transposed = is_transposed and block_type is not None
    shape = list((like.mT if is_transposed else like).shape)
    whole = parts[0] if len(parts) == 1 else Weight(torch.cat([part.rows for part in parts]), block_type)
    if whole.shape not in (shape, [like.numel() // shape[-1], shape[-1]] if len(parts) > 1 else None):
        raise ValueError(f"{name} has shape {whole.shape}, and its config asks for {shape}")
    if block_type is None:
        return whole.rows.view(shape).to("webgpu", like.dtype)
    tensor = quantized.from_blocks(whole.rows, block_type, shape, like.dtype)
    return tensor.mT if is_transposed else tensor


def load_model(source: Path | str, loader: Any, packing: Packing, dtype: torch.dtype | None) -> Any:
    config = transformers.AutoConfig.from_pretrained(source)
    del config.quantization_config
    own_dtype = config.dtype if config.dtype in (torch.float32, torch.float16) else torch.bfloat16
    model, shards = empty.empty_model(loader, config, dtype or own_dtype, "cpu"), Shards(source)
    packed = {packing.weight_of(name) for name in shards.files} - {None}
    sources = _by_parameter(model, {packing.weight_of(name) or name for name in shards.files})
    wanted = empty.tensors_in(model)
    if missing := sorted(wanted.keys() - sources.keys()):
        raise ValueError(f"it lacks {len(missing)} of the model's tensors, such as {missing[0]}")

    def read(name: str) -> Weight:
        if name in packed:
            return packing.unpack(name, shards.read)
        values = shards.read(name)
        assert values is not None
        if values.itemsize == 1 and values.is_floating_point():
            raise ValueError(f"{name} has 8-bit floats without their scales")
        return Weight(values, None)

    for name in transformers.utils.logging.tqdm(wanted, desc="Loading weights"):
        parts = [read(each) for each in sources[name]]
        empty.put(model, name, _tensor_for(name, wanted[name], parts, quantizing.is_transposed(model, name)))
    model.tie_weights()
    if find_file(source, transformers.utils.GENERATION_CONFIG_NAME):
        model.generation_config = transformers.GenerationConfig.from_pretrained(source)
    return model.to("webgpu")
