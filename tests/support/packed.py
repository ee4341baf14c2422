"""Quantised safetensors checkpoints."""

import json

import safetensors.torch
import torch
import transformers
from torchwick._extension import native

from tests.support.checkpoints_on_disk import saved
from tests.support.families import text_model

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 1}


def repacked(folder, model, settings, pack):
    """`pack` gives the tensors that stand for a layer's matrix, by the ends of their names."""
    file, tensors = saved(folder, model) / "model.safetensors", {}
    for name, values in safetensors.torch.load_file(file).items():
        is_packed = name.endswith("_proj.weight") and "visual" not in name and "in_proj" not in name
        parts = {name.removesuffix("weight") + end: each for end, each in pack(values).items()} if is_packed else None
        tensors |= parts or {name: values}
    safetensors.torch.save_file({name: each.clone().contiguous() for name, each in tensors.items()}, file)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def formats_of(model):
    return {native.block_format(each) for each in model.parameters()} - {None}


def as_fp8(tile):
    def pack(values):
        scales = (0.5 + torch.rand(-(-len(values) // tile), -(-values.shape[1] // tile))) / 400
        whole = scales.repeat_interleave(tile, 0).repeat_interleave(tile, 1)[: len(values), : values.shape[1]]
        return {"weight": (values / whole).clamp(-448, 448).to(torch.float8_e4m3fn), "weight_scale_inv": scales}

    return pack


def saved_in_mxfp4(folder):
    """Returns what transformers expands it to."""
    file = saved(folder, text_model("gpt-oss")) / "model.safetensors"
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(file).items()}
    for name in [each for each in tensors if each.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    safetensors.torch.save_file(tensors, file)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    expanded = transformers.Mxfp4Config(dequantize=True)
    return transformers.GptOssForCausalLM.from_pretrained(folder, quantization_config=expanded).float()
