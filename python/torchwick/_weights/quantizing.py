"""Quantises an ordinary model: which of its weights, and how to reach each while a checkpoint loads."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torchwick._extension import native
from torchwick._weights import quantized

_METHOD = "torchwick"
# Where a row is no whole number of long blocks. llama.cpp chooses the same.
_FOR_SHORT_ROWS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}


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


def block_types(model: Any, block_type: str) -> dict[str, str]:
    """By parameter name. Routers stay whole and the output layer keeps 8 bits: they suffer most from rounding."""
    heads = [model.get_output_embeddings()]
    if getattr(model.config, "tie_word_embeddings", False):
        heads.append(model.get_input_embeddings())
    # PEFT wraps a layer. What it adds beside the original is to be trained.
    heads = [getattr(head, "base_layer", head) for head in heads]
    wrappers = [module for module in model.modules() if hasattr(module, "adapter_layer_names")]
    adapters = {
        parameter
        for wrapper in wrappers
        for name, parameter in wrapper.named_parameters()
        if not name.startswith(("base_layer.", "original_module."))
    }
    chosen = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path, _, last = name.rpartition(".")
        module = model.get_submodule(path)
        matrix = last == "weight" and isinstance(module, (torch.nn.Linear, torch.nn.Embedding))
        experts = _is_experts(name, parameter)
        inputs = -2 if experts and is_transposed(model, name) else -1
        whole_blocks = parameter.numel() > 0 and parameter.dim() > 1 and parameter.shape[inputs] % 32 == 0
        is_router = path.removesuffix(".base_layer").endswith(("gate", "router", "router.proj"))
        if (matrix or experts) and whole_blocks and not is_router and parameter not in adapters:
            is_short = parameter.shape[inputs] % quantized.FORMATS[block_type].elements != 0
            chosen[name] = "Q8_0" if module in heads else _FOR_SHORT_ROWS[block_type] if is_short else block_type
    return chosen


@register_quantization_config(_METHOD)
class WhileLoading(QuantizationConfigMixin):
    def __init__(self, block_type: str) -> None:
        self.quant_method: Any = _METHOD
        self.block_type = block_type


class _Quantize(ConversionOps):
    def __init__(self, quantizers: dict[str, Callable[[torch.Tensor], torch.Tensor]]) -> None:
        self._quantizers = quantizers

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        converted = {}
        for name, value in input_dict.items():
            tensor = value[0] if isinstance(value, list) else value
            if name in self._quantizers:
                tensor = torch.nn.Parameter(self._quantizers[name](tensor), requires_grad=False)
            converted[name] = tensor
        return converted


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    """Leaves no trace in the model, which then saves as an ordinary checkpoint."""

    quantization_config: WhileLoading

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        types = block_types(model, self.quantization_config.block_type)
        self._quantizers: Any = {name: functools.partial(place, model, name, kind) for name, kind in types.items()}
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._quantizers

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self._quantizers)

    def postprocess_model(self, model: Any, **_: Any) -> None:
        HfQuantizer.remove_quantization_config(self, model)
        for name, parameter in model.named_parameters():
            # transformers checks no shape when there is a quantizer.
            if parameter.shape != self._shapes.get(name, parameter.shape):
                raise ValueError(f"{name} has shape {list(parameter.shape)}, not {list(self._shapes[name])}")

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True
