"""Fills a transformers model from a GGUF file's tensors, once all of them are known to fit it."""

import warnings
from typing import Any

import gguf
import torch
import transformers

from torchwick._weights import quantized, quantizing
from torchwick._weights.gguf.config import ROPE_FACTORS, model_config, sampling_settings
from torchwick._weights.gguf.file import GgufFile

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_Parts = list[gguf.ReaderTensor]


def _match(file: GgufFile, model: Any) -> dict[str, _Parts]:
    """For each parameter, the tensors that make it up: gate and up, or else just one."""
    architectures = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(architectures[file.value("general.architecture", str)], len(model.model.layers))
    matched = {}
    for name, parameter in model.named_parameters():
        shape = list(parameter.shape)
        stored = [
            names.get_name(name if name.endswith((".weight", ".bias")) else f"{name}.weight", (".weight", ".bias"))
        ]
        if name.endswith("experts.gate_up_proj"):
            stored = [f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight" for part in ("gate", "up")]
            shape[1] //= 2
        for each in stored:
            if each not in file.tensors:
                raise file.refusal(f"tensor {each} is missing")
            if (found := file.tensors[each].shape.tolist()[::-1]) != shape:
                raise file.refusal(f"tensor {each} has shape {found}, and the header asks for {shape}")
        parts = matched[name] = [file.tensors[str(each)] for each in stored]
        if parts[0].tensor_type != parts[-1].tensor_type:
            raise file.refusal(
                f"tensors {parts[0].name} and {parts[-1].name} have different block types, which is not supported"
            )
    known = {ROPE_FACTORS, *(part.name for parts in matched.values() for part in parts)}
    if unknown := sorted(file.tensors.keys() - known):
        raise file.refusal(
            f"tensor {unknown[0]} has no place in a {type(model).__name__}, so this variant is not supported"
        )
    return matched


def _bytes_of(name: str, parts: _Parts, config: Any) -> torch.Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        pieces = [torch.from_numpy(part.data).unsqueeze(-1).view(torch.uint8) for part in parts]
    if len(pieces) > 1:
        return torch.cat(pieces, dim=1)
    if config.model_type == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
        # llama.cpp's RoPE turns neighbouring features together, and transformers' turns a head's two halves.
        return torch.unflatten(pieces[0], 0, (-1, config.head_dim // 2, 2)).transpose(1, 2)
    return pieces[0]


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
    matched = _match(file, model)
    model.generation_config.update(**sampling_settings(file, {}))
    wanted = quantizing.block_types(model, block_type) if block_type else {}

    for name, parts in transformers.utils.logging.tqdm(matched.items(), desc="Loading weights"):
        kind, shape = parts[0].tensor_type.name, model.get_parameter(name).shape
        data = _bytes_of(name, parts, config).reshape(-1)
        if kind not in _FLOATS:
            tensor = quantized.from_blocks(data, kind, shape, dtype)
        elif name in wanted:
            tensor = quantized.quantize(data.view(_FLOATS[kind]).view(shape), wanted[name], dtype)
        else:
            tensor = data.view(_FLOATS[kind]).view(shape).to("webgpu", dtype)
        path, _, last = name.rpartition(".")
        trains = kind in _FLOATS and name not in wanted
        setattr(model.get_submodule(path), last, torch.nn.Parameter(tensor, requires_grad=trains))
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to("webgpu")
    return model.eval()
