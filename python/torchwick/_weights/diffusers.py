"""Takes over the weights that diffusers keeps small, and would expand in each step: GGUF's blocks, and FP8."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from torchwick._weights import quantized

_CASTING_HOOKS = ("layerwise_casting", "peft_autocast_disable")
_FP8_BLOCKS = "FP8/32"


def _is_gguf(weight: Tensor) -> bool:
    return type(weight).__name__ == "GGUFParameter"


def _is_float8(weight: Tensor) -> bool:
    return weight.is_floating_point() and weight.itemsize == 1


def is_packed(weight: Tensor) -> bool:
    return _is_gguf(weight) or _is_float8(weight)


def shape_of(weight: Any) -> tuple[int, ...]:
    return tuple(weight.quant_shape if _is_gguf(weight) else weight.shape)


def block_type_of(weight: Any) -> str | None:
    """None for a packed weight that no kernel reads, and that becomes floats."""
    if _is_gguf(weight):
        return weight.quant_type.name if weight.quant_type.name in quantized.FORMATS else None
    is_matrix = weight.dim() == 2 and weight.shape[1] % quantized.FORMATS[_FP8_BLOCKS].elements == 0
    return _FP8_BLOCKS if weight.dtype == torch.float8_e4m3fn and is_matrix else None


def unpacked(weight: Any, dtype: torch.dtype, in_host: bool) -> Tensor:
    """The same numbers, as a weight of the device."""
    block_type = block_type_of(weight)
    if block_type is None:
        decoding = sys.modules.get(type(weight).__module__) if _is_gguf(weight) else None
        values = decoding.dequantize_gguf_tensor(weight) if decoding else weight.detach()
        return quantized.place(values, None, dtype, in_host)
    stored = torch.Tensor._make_subclass(Tensor, weight).cpu().contiguous().view(torch.uint8)
    if block_type == _FP8_BLOCKS:
        levels = stored.view(-1, quantized.FORMATS[block_type].elements)
        scales = torch.ones(len(levels), 1, dtype=torch.float32, device="cpu").view(torch.uint8)
        stored = torch.cat([scales, levels], 1)
    return quantized.from_blocks(stored.flatten(), block_type, shape_of(weight), dtype, in_host)


def compute_dtype(model: nn.Module) -> torch.dtype | None:
    """That which diffusers would widen the model's packed weights to."""
    for module in model.modules():
        registry = getattr(module, "_diffusers_hook", None)
        owner = (registry and registry.get_hook(_CASTING_HOOKS[0])) or module
        if isinstance(dtype := vars(owner).get("compute_dtype"), torch.dtype):
            return dtype
    return None


def stop_expanding(model: Any) -> None:
    """Once its weights have been unpacked."""
    for module in model.modules():
        if type(module).__name__ == "GGUFLinear":
            module.__class__ = nn.Linear
            if module.bias is not None:
                module.bias.data = module.bias.data.to(module.weight.dtype)
        registry: Any = getattr(module, "_diffusers_hook", None)
        for name in _CASTING_HOOKS if registry else ():
            if hook := registry.get_hook(name):
                # Its own class refuses to be removed, because the weights would stay rounded.
                hook.__class__ = type(hook).__base__
                registry.remove_hook(name, recurse=False)


def check_not_offloaded(model: nn.Module) -> None:
    for module in model.modules():
        hook, registry = getattr(module, "_hf_hook", None), getattr(module, "_diffusers_hook", None)
        by_accelerate = type(hook).__name__ == "CpuOffload" or getattr(hook, "offload", False)
        if by_accelerate or (registry and registry.get_hook("group_offloading")):
            raise ValueError("optimize places the weights itself; use its max_memory in place of offloading")
