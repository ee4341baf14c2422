"""Which of a model's weights are quantised, to which block type, and along which dimension."""

from typing import Any

import torch
from torch import nn

from torchwick._extension import native
from torchwick._weights import quantized
from torchwick._weights.structure import adapter_parameters, blocks_in, can_generate, is_causal_lm

# Where a row is no whole number of long blocks. llama.cpp chooses the same.
_FOR_SHORT_ROWS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}
_SMALL_TABLE = 2**22


def block_type_named(quantize: str | None) -> str | None:
    if quantize is not None and str(quantize).lower() not in ("q8_0", "q6_k", "q4_k", "q4_0"):
        raise ValueError(f"quantize takes 'q4_k', 'q6_k', 'q8_0' or 'q4_0', not {quantize!r}")
    return quantize and quantize.upper()


def _is_experts(name: str, parameter: torch.Tensor) -> bool:
    return name.endswith((".gate_up_proj", ".up_proj", ".down_proj")) and parameter.dim() == 3


def is_transposed(model: Any, name: str) -> bool:
    """Whether a parameter has its inputs before its outputs."""
    path, _, last = name.rpartition(".")
    module = model.get_submodule(path)
    return getattr(module, "is_transposed", False) is True and _is_experts(name, getattr(module, last))


def place(
    model: Any,
    name: str,
    block_type: str | None,
    values: torch.Tensor,
    dtype: torch.dtype | None = None,
    in_host: bool = False,
) -> torch.Tensor:
    """Makes a model's weight on the device. Its memory, and so any block, runs along the inputs."""
    if is_transposed(model, name):
        turned = values.mT if native.block_format(values) else values.mT.contiguous()
        return quantized.place(turned, block_type, dtype or values.dtype, in_host).mT
    return quantized.place(values, block_type, dtype or values.dtype, in_host)


def is_router(path: str) -> bool:
    return path.removesuffix(".base_layer").endswith(("gate", "router", "router.proj"))


def block_type_for(asked: str, path: str, inputs: int, is_output_layer: bool) -> str | None:
    """For a matrix of the module at `path`. Routers stay whole and the output layer keeps 8 bits: they suffer most."""
    if is_router(path) or inputs == 0 or inputs % 32:
        return None
    if is_output_layer:
        return "Q8_0"
    return _FOR_SHORT_ROWS[asked] if inputs % quantized.FORMATS[asked].elements else asked


def _output_layers(model: Any) -> list[Any]:
    if not can_generate(model):
        return []
    heads = [model.get_output_embeddings()]
    if getattr(model.config, "tie_word_embeddings", False):
        heads.append(model.get_input_embeddings())
    return [getattr(head, "base_layer", head) for head in heads]


def _is_spared(model: Any, module: nn.Module) -> bool:
    """A small table, such as that of T5's position biases, would save nothing and lose much."""
    return not is_causal_lm(model) and isinstance(module, nn.Embedding) and module.weight.numel() < _SMALL_TABLE


def block_types(model: Any, block_type: str) -> dict[str, str]:
    """By parameter name. In a model that does not generate, all layers outside its blocks count as output layers."""
    heads, adapters = _output_layers(model), adapter_parameters(model)
    if not can_generate(model) and (blocks := blocks_in(model)):
        heads = list(set(model.modules()).difference(*(block.modules() for block in blocks)))
    chosen = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path, _, last = name.rpartition(".")
        module = model.get_submodule(path)
        matrix = last == "weight" and isinstance(module, (nn.Linear, nn.Embedding)) and not _is_spared(model, module)
        experts = _is_experts(name, parameter)
        if (matrix or experts) and parameter.numel() > 0 and parameter.dim() > 1 and parameter not in adapters:
            inputs = parameter.shape[-2 if experts and is_transposed(model, name) else -1]
            if own := block_type_for(block_type, path, inputs, module in heads):
                chosen[name] = own
    return chosen


def wanted_types(model: Any, block_type: str | None) -> dict[nn.Parameter, str]:
    """By parameter, which stays the same when PEFT wraps its layer."""
    types = block_types(model, block_type) if block_type else {}
    return {model.get_parameter(name): each for name, each in types.items()}
