"""Fills a transformers model from a GGUF file's tensors, once all of them are known to fit it."""

import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from torchwick._weights import empty, heads, quantized, quantizing
from torchwick._weights.gguf import rope
from torchwick._weights.gguf.architectures import architecture_for
from torchwick._weights.gguf.config import model_config, sampling_settings
from torchwick._weights.gguf.file import FLOATS, GgufFile
from torchwick._weights.gguf.layouts import Layout, Source
from torchwick._weights.gguf.modules import fit_layers_to_blocks


@dataclass
class Loading:
    """A model without weights, and where each of those lies."""

    model: Any
    sources: dict[str, Source]


def _check_tensors(file: GgufFile, sources: dict[str, Source]) -> None:
    for source in sources.values():
        for name, shape in source.shapes.items():
            if name not in file.tensors:
                raise file.refusal(f"tensor {name} is missing")
            found, kind = file.tensors[name].shape.tolist()[::-1], file.tensors[name].tensor_type.name
            # A matrix of one row may be stored as a vector.
            if shape not in (found, [1, *found]):
                raise file.refusal(f"tensor {name} has shape {found}, and the header asks for {shape}")
            if (source.convert or source.keeps_f32) and kind not in FLOATS:
                raise file.refusal(f"tensor {name} is quantised, as {kind}, and must hold floats")
        if len({file.tensors[name].tensor_type for name in source.shapes}) > 1 and not source.expands:
            raise file.refusal(
                f"tensors {' and '.join(source.shapes)} have different block types, which is not supported"
            )


def _check_for_other_tensors(file: GgufFile, model: Any, sources: dict[str, Source]) -> None:
    config, blocks = model.config, file.value(f"{file.value('general.architecture', str)}.block_count", int)
    known = {*rope.TENSORS, *(name for source in sources.values() for name in source.shapes)}
    first_sharing = config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)
    for name in sorted(file.tensors.keys() - known):
        found = re.match(r"blk\.(\d+)\.(attn_[kv])?", name)
        # Those of a head, and the keys and values of layers that use an earlier one's.
        if not found or not (first_sharing if found[2] else config.num_hidden_layers) <= int(found[1]) < blocks:
            raise file.refusal(
                f"tensor {name} has no place in a {type(model).__name__}, so this variant is not supported"
            )


def plan_loading(file: GgufFile, dtype: torch.dtype = torch.float32) -> Loading:
    """Needs only the header, and refuses all that can be refused."""
    architecture, config = model_config(file)
    try:
        model = empty.empty_model(transformers.AutoModelForCausalLM, config, dtype, "cpu")
    except (ValueError, RuntimeError, LookupError, ArithmeticError) as error:
        raise file.refusal(f"its header describes no valid model: {error}") from None
    fit_layers_to_blocks(file, model, 0)
    sources = Layout(architecture, config, file.tensors).sources(empty.shapes_in(model), dict(model.named_modules()))
    _check_tensors(file, sources)
    _check_for_other_tensors(file, model, sources)
    model.generation_config.update(**sampling_settings(file, {}))
    return Loading(model, sources)


def _bytes_of(file: GgufFile, name: str) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(file.tensors[name].data).unsqueeze(-1).view(torch.uint8)


def _floats_of(file: GgufFile, name: str, shape: list[int]) -> Tensor:
    kind, data = file.tensors[name].tensor_type.name, _bytes_of(file, name).flatten()
    if kind in FLOATS:
        return data.view(FLOATS[kind]).view(shape).to("webgpu", torch.float32)
    return quantized.from_blocks(data, kind, shape, torch.float32)


def _tensor_from(file: GgufFile, source: Source, shape: torch.Size, dtype: torch.dtype, wanted: str | None) -> Tensor:
    """`wanted` is the block type for it, if it holds floats."""
    if source.expands:
        return source.arrange(*(_floats_of(file, *each) for each in source.shapes.items())).to(dtype).view(shape)
    kind = file.tensors[next(iter(source.shapes))].tensor_type.name
    data = source.arrange(*(_bytes_of(file, each) for each in source.shapes)).reshape(-1)
    if kind not in FLOATS:
        return quantized.from_blocks(data, kind, shape, dtype)
    values = data.view(FLOATS[kind]).view(shape)
    if wanted:
        return quantized.quantize(values, wanted, dtype)
    values = source.convert(values.float()) if source.convert else values
    return values.to("webgpu", torch.float32 if source.keeps_f32 else dtype)


def _fill(file: GgufFile, loading: Loading, dtype: torch.dtype, wanted: dict[str, str], title: str) -> None:
    places = empty.tensors_in(loading.model)
    for name, source in transformers.utils.logging.tqdm(loading.sources.items(), desc=title):
        shape = (places[name].mT if source.is_transposed else places[name]).shape
        tensor = _tensor_from(file, source, shape, dtype, wanted.get(name))
        empty.put(loading.model, name, tensor.mT if source.is_transposed else tensor)


def load_model(file: GgufFile, dtype: torch.dtype | None, block_type: str | None) -> Any:
    kinds = {tensor.tensor_type.name for tensor in file.tensors.values()}
    is_plain = kinds <= FLOATS.keys()
    dtype = dtype or (FLOATS[max(kinds, key=list(FLOATS).index, default="F32")] if is_plain else torch.bfloat16)
    loading = plan_loading(file, dtype)
    if block_type and not is_plain:
        raise ValueError(f"{file.path} is already quantised")
    model = loading.model
    _fill(file, loading, dtype, quantizing.block_types(model, block_type) if block_type else {}, "Loading weights")
    model.tie_weights()
    return model.to("webgpu")


def load_head(file: GgufFile, model: Any) -> Any:
    """None if the file has none."""
    if f"blk.{model.config.num_hidden_layers}.nextn.eh_proj.weight" not in file.tensors:
        return None
    head = heads.empty_head(model)
    fit_layers_to_blocks(file, head, model.config.num_hidden_layers)
    layout = Layout(architecture_for(model.config.model_type), model.config, file.tensors)
    loading = Loading(head, layout.head_sources(heads.own_shapes(head)))
    _check_tensors(file, loading.sources)
    _fill(file, loading, model.dtype, heads.block_types(head, model), "Loading the head")
    heads.borrow(head, model)
    return head
