"""Fills a transformers model from a GGUF file's tensors, once all of them are known to fit it."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
import transformers

from torchwick._weights import heads, quantized, quantizing
from torchwick._weights.gguf.config import ROPE_FACTORS, model_config, sampling_settings
from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.layouts import Source, head_sources_of, sources_of
from torchwick._weights.gguf.modules import RegroupingLinear, fit_layers_to_blocks

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _check_tensors(file: GgufFile, sources: dict[str, Source]) -> None:
    for source in sources.values():
        for name, shape in source.shapes.items():
            if name not in file.tensors:
                raise file.refusal(f"tensor {name} is missing")
            found, kind = file.tensors[name].shape.tolist()[::-1], file.tensors[name].tensor_type.name
            # A matrix of one row may be stored as a vector.
            if shape not in (found, [1, *found]):
                raise file.refusal(f"tensor {name} has shape {found}, and the header asks for {shape}")
            if (source.convert or source.keeps_f32) and kind not in _FLOATS:
                raise file.refusal(f"tensor {name} is quantised, as {kind}, and must hold floats")
        if len({file.tensors[name].tensor_type for name in source.shapes}) > 1:
            raise file.refusal(
                f"tensors {' and '.join(source.shapes)} have different block types, which is not supported"
            )


def _check_for_other_tensors(file: GgufFile, model: Any, sources: dict[str, Source]) -> None:
    blocks = file.value(f"{file.value('general.architecture', str)}.block_count", int)
    drafting = tuple(f"blk.{number}." for number in range(model.config.num_hidden_layers, blocks))
    known = {ROPE_FACTORS, *(name for source in sources.values() for name in source.shapes)}
    if unknown := sorted(name for name in file.tensors.keys() - known if not name.startswith(drafting)):
        raise file.refusal(
            f"tensor {unknown[0]} has no place in a {type(model).__name__}, so this variant is not supported"
        )


def _bytes_of(file: GgufFile, name: str) -> torch.Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(file.tensors[name].data).unsqueeze(-1).view(torch.uint8)


def _fill(
    file: GgufFile, model: Any, sources: Iterable[tuple[str, Source]], dtype: torch.dtype, wanted: dict[str, str]
) -> None:
    """`wanted` has the block types of the floats that are to be quantised."""
    for name, source in sources:
        path, _, last = name.rpartition(".")
        kind, shape = file.tensors[next(iter(source.shapes))].tensor_type.name, model.get_parameter(name).shape
        stored = [_bytes_of(file, each) for each in source.shapes]
        keeps_order = isinstance(model.get_submodule(path), RegroupingLinear)
        data = (stored[0] if keeps_order else source.arrange(*stored)).reshape(-1)
        if kind not in _FLOATS:
            tensor = quantized.from_blocks(data, kind, shape, dtype)
        elif name in wanted:
            tensor = quantized.quantize(data.view(_FLOATS[kind]).view(shape), wanted[name], dtype)
        else:
            values = data.view(_FLOATS[kind]).view(shape)
            values = source.convert(values.float()) if source.convert else values
            tensor = values.to("webgpu", torch.float32 if source.keeps_f32 else dtype)
        trains = kind in _FLOATS and name not in wanted
        setattr(model.get_submodule(path), last, torch.nn.Parameter(tensor, requires_grad=trains))


def load_model(file: GgufFile, dtype: torch.dtype | None, block_type: str | None) -> Any:
    config = model_config(file)
    kinds = {tensor.tensor_type.name for tensor in file.tensors.values()}
    if block_type and not kinds <= _FLOATS.keys():
        raise ValueError(f"{file.path} is already quantised")
    dtype = dtype or (
        _FLOATS[max(kinds, key=("F32", "F16", "BF16").index)] if kinds <= _FLOATS.keys() else torch.bfloat16
    )
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    fit_layers_to_blocks(file, model)
    sources = sources_of(file, config, {name: list(each.shape) for name, each in model.named_parameters()})
    _check_tensors(file, sources)
    _check_for_other_tensors(file, model, sources)
    model.generation_config.update(**sampling_settings(file, {}))
    wanted = quantizing.block_types(model, block_type) if block_type else {}

    _fill(file, model, transformers.utils.logging.tqdm(sources.items(), desc="Loading weights"), dtype, wanted)
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to("webgpu")
    return model.eval()


def load_head(file: GgufFile, model: Any) -> Any:
    """None if the file has none."""
    if f"blk.{model.config.num_hidden_layers}.nextn.eh_proj.weight" not in file.tensors:
        return None
    head = heads.empty_head(model)
    sources = head_sources_of(file, model.config, heads.own_shapes(head))
    _check_tensors(file, sources)
    _fill(file, head, sources.items(), model.dtype, heads.block_types(head, model))
    heads.borrow(head, model)
    return head
